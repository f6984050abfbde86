//! Encrypted copies of files that may not be stored in the clear: ignored files, and files that hold secrets.
//!
//! A copy is a series of frames, `length (4) ‖ nonce (12) ‖ AES-256-GCM`, each of a compressed piece of the file. The
//! nonce is a keyed hash of the piece. So a file that has not changed gives the same blob, which is stored only once.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    os::unix::fs::PermissionsExt,
};

use abide_proto::{
    id::{Digest, HashingWriter},
    review::SnapshotFile,
};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    hmac,
};

use crate::{
    Result,
    blobs::{Batch, Blobs},
};

const PIECE_BYTES: usize = 1 << 20;

struct Cipher {
    key: LessSafeKey,
    nonce_key: hmac::Key,
}

impl Cipher {
    fn new(mark_key: &Digest) -> Self {
        let root = hmac::Key::new(hmac::HMAC_SHA256, mark_key.as_str().as_bytes());
        let key = UnboundKey::new(&AES_256_GCM, hmac::sign(&root, b"copies").as_ref()).expect("it has 32 bytes");
        let nonce_key = hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&root, b"nonces").as_ref());
        Self { key: LessSafeKey::new(key), nonce_key }
    }

    /// Returns the digest and the size of what it has read.
    fn encrypt(&self, mut from: impl Read, to: &mut impl Write) -> io::Result<(Digest, u64)> {
        let mut plain = HashingWriter::new(io::sink());
        loop {
            let mut piece = Vec::new();
            if from.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut piece)? == 0 {
                return Ok((plain.digest(), plain.size));
            }
            plain.write_all(&piece)?;
            let mut frame = zstd::bulk::compress(&piece, 1)?;
            let nonce: [u8; NONCE_LEN] =
                *hmac::sign(&self.nonce_key, &frame).as_ref().first_chunk().expect("it is a SHA-256");
            self.key
                .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut frame)
                .expect("a frame is far below GCM's size limit");
            to.write_all(&(frame.len() as u32).to_be_bytes())?;
            to.write_all(&nonce)?;
            to.write_all(&frame)?;
        }
    }

    fn decrypt(&self, mut from: impl Read, size: u64, to: &mut impl Write) -> io::Result<()> {
        let mut written = 0;
        while written < size {
            let mut length = [0; 4];
            let mut nonce = [0; NONCE_LEN];
            let mut frame = Vec::new();
            from.read_exact(&mut length)?;
            from.read_exact(&mut nonce)?;
            from.by_ref().take(u32::from_be_bytes(length).into()).read_to_end(&mut frame)?;
            let compressed = self
                .key
                .open_in_place(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut frame)
                .map_err(|_| io::Error::other("a file's copy was encrypted with another key; restore the key file"))?;
            let piece = zstd::bulk::decompress(compressed, PIECE_BYTES)?;
            to.write_all(&piece)?;
            written += piece.len() as u64;
        }
        Ok(())
    }
}

impl Blobs {
    /// The copy is in the store once the batch has been flushed.
    pub fn store_encrypted(&self, file: File, batch: &Batch<'_>) -> Result<SnapshotFile> {
        let metadata = file.metadata()?;
        let mut copy = HashingWriter::new(tempfile::spooled_tempfile(PIECE_BYTES));
        let (sha256, size) = Cipher::new(&self.mark_key).encrypt(file.take(metadata.len()), &mut copy)?;
        let blob = copy.digest();
        let blob_size = copy.size;
        let mut copy = copy.inner;
        copy.rewind()?;
        if blob_size <= PIECE_BYTES as u64 {
            let mut bytes = Vec::new();
            copy.read_to_end(&mut bytes)?;
            batch.add(blob.clone(), bytes)?;
        } else if self.wait(self.store.known_blobs(vec![blob.clone()]))?.is_empty() {
            self.wait(self.store.put_file(Box::new(copy)))?;
        }
        let mode = metadata.permissions().mode() & 0o7777;
        Ok(SnapshotFile::Encrypted { mark: self.keyed_digest(&sha256), size, mode, blob, blob_size })
    }

    /// Writes a file's content, whether that is stored in the clear or encrypted. Any other leaf has none.
    pub fn write_content(&self, leaf: &SnapshotFile, mut to: File) -> Result<File> {
        match leaf {
            SnapshotFile::File { sha256, size, .. } => Ok(self.wait(self.store.copy_blob(sha256, *size, to))?),
            SnapshotFile::Encrypted { size, blob, blob_size, .. } => {
                let mut copy = self.wait(self.store.copy_blob(blob, *blob_size, tempfile::tempfile()?))?;
                copy.rewind()?;
                Cipher::new(&self.mark_key).decrypt(copy, *size, &mut to)?;
                Ok(to)
            }
            SnapshotFile::Link { .. } | SnapshotFile::Secret { .. } => Ok(to),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_the_same_each_time_and_opens_only_with_its_key() {
        let [ours, theirs] = [b"one", b"two"].map(|key| Cipher::new(&Digest::of_bytes(key)));
        for content in [Vec::new(), b"KEY=hunter2".to_vec(), b"KEY=hunter2\n".repeat(200_000)] {
            let [copy, again] = [(); 2].map(|()| {
                let mut copy = Vec::new();
                ours.encrypt(&content[..], &mut copy).unwrap();
                copy
            });
            assert!(copy == again && memchr::memmem::find(&copy, b"hunter2").is_none());
            let mut opened = Vec::new();
            ours.decrypt(&copy[..], content.len() as u64, &mut opened).unwrap();
            assert!(opened == content);
            assert_eq!(theirs.decrypt(&copy[..], content.len() as u64, &mut Vec::new()).is_ok(), content.is_empty());
        }
    }
}
