//! Secrets at rest: `key id (4) ‖ nonce (12) ‖ AES-256-GCM`, bound to the id of what owns them.

use abide_proto::id::Digest;
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    hmac,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, from_json, to_json};

pub struct SecretKey {
    id: [u8; 4],
    cipher: RandomizedNonceKey,
    digests: hmac::Key,
}

impl SecretKey {
    /// A new key, as [`Self::parse`] reads it.
    pub fn generate() -> String {
        let mut bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random source");
        BASE64_STANDARD.encode(bytes)
    }

    /// None unless the text is 32 bytes in base64.
    pub fn parse(text: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(text.trim()).ok().filter(|bytes| bytes.len() == 32)?;
        let derive = |purpose: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &bytes), purpose.as_bytes());
        Some(Self {
            id: *derive("id").as_ref().first_chunk()?,
            cipher: RandomizedNonceKey::new(&AES_256_GCM, derive("seal").as_ref()).ok()?,
            digests: hmac::Key::new(hmac::HMAC_SHA256, derive("digest").as_ref()),
        })
    }

    pub(crate) fn seal(&self, owner: &str, value: &impl Serialize) -> Vec<u8> {
        let mut text = to_json(value).into_bytes();
        let nonce =
            self.cipher.seal_in_place_append_tag(Aad::from(owner), &mut text).expect("far below GCM's size limit");
        [&self.id[..], nonce.as_ref(), &text].concat()
    }

    pub(crate) fn open<T: DeserializeOwned>(&self, owner: &str, sealed: &[u8]) -> Result<T> {
        let damaged = || Error::Corrupt(format!("the secrets of {owner} cannot be decrypted"));
        let rest = sealed.strip_prefix(&self.id).ok_or(Error::WrongKey)?;
        let (nonce, text) = rest.split_first_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let mut text = text.to_vec();
        from_json(self.cipher.open_in_place(Nonce::from(nonce), Aad::from(owner), &mut text).map_err(|_| damaged())?)
    }

    pub(crate) fn digest(&self, bytes: &[u8]) -> Digest {
        Digest::from_hash(hmac::sign(&self.digests, bytes).as_ref())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_opens_only_with_its_key_and_for_its_owner() {
        let key = || SecretKey::parse(&SecretKey::generate()).unwrap();
        let (ours, theirs) = (key(), key());
        let sealed = ours.seal("run-1", &"hunter2");
        assert!(!sealed.windows(7).any(|bytes| bytes == b"hunter2"));
        assert_eq!(ours.open::<String>("run-1", &sealed).unwrap(), "hunter2");
        assert!(matches!(ours.open::<String>("run-2", &sealed), Err(Error::Corrupt(_))));
        assert!(matches!(theirs.open::<String>("run-1", &sealed), Err(Error::WrongKey)));
    }
}
