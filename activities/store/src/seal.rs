//! Secrets at rest: `key id (4) ‖ nonce (12) ‖ AES-256-GCM`, bound to the id of what owns them.

use std::sync::OnceLock;

use abide_proto::id::Digest;
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    hmac,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Error, Result, Store, from_json, to_json};

pub(crate) const DIGEST_KEY: &str = "digest_key";

/// The store's encryption keys. The first one encrypts, and each decrypts what it has encrypted.
pub struct Keys {
    all: Vec<Key>,
    digests: OnceLock<hmac::Key>,
}

struct Key {
    id: [u8; 4],
    cipher: RandomizedNonceKey,
    for_digests: Vec<u8>,
}

impl Keys {
    /// Returns a new key, in the form that [`Self::parse`] reads.
    pub fn generate() -> String {
        let mut bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut bytes).expect("the system has a random source");
        BASE64_STANDARD.encode(bytes)
    }

    /// Reads keys that are separated by commas or line breaks. Returns `None` unless each is 32 bytes in base64.
    pub fn parse(text: &str) -> Option<Self> {
        let key = |text: &str| {
            let bytes = BASE64_STANDARD.decode(text.trim()).ok().filter(|bytes| bytes.len() == 32)?;
            let derive = |purpose: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &bytes), purpose.as_bytes());
            let cipher = RandomizedNonceKey::new(&AES_256_GCM, derive("seal").as_ref()).ok()?;
            Some(Key {
                id: *derive("id").as_ref().first_chunk()?,
                cipher,
                for_digests: derive("digest").as_ref().into(),
            })
        };
        Some(Self { all: text.trim().split([',', '\n']).map(key).collect::<Option<_>>()?, digests: OnceLock::new() })
    }

    pub(crate) fn current_id(&self) -> &[u8] {
        &self.all[0].id
    }

    pub(crate) fn seal(&self, owner: &str, value: &impl Serialize) -> Vec<u8> {
        let mut text = to_json(value).into_bytes();
        let nonce = self.all[0]
            .cipher
            .seal_in_place_append_tag(Aad::from(owner), &mut text)
            .expect("far below GCM's size limit");
        [self.current_id(), nonce.as_ref(), &text].concat()
    }

    pub(crate) fn open<T: DeserializeOwned>(&self, owner: &str, sealed: &[u8]) -> Result<T> {
        let damaged = || Error::Corrupt(format!("the secrets of {owner} cannot be decrypted"));
        let (key, rest) =
            self.all.iter().find_map(|key| Some((key, sealed.strip_prefix(&key.id)?))).ok_or(Error::WrongKey)?;
        let (nonce, text) = rest.split_first_chunk::<NONCE_LEN>().ok_or_else(damaged)?;
        let mut text = text.to_vec();
        from_json(key.cipher.open_in_place(Nonce::from(nonce), Aad::from(owner), &mut text).map_err(|_| damaged())?)
    }

    pub(crate) fn digest(&self, bytes: &[u8]) -> Digest {
        Digest::from_hash(&self.derive(bytes))
    }

    /// Derives a secret for a purpose. It stays the same when the encryption key is rotated.
    pub(crate) fn derive(&self, purpose: impl AsRef<[u8]>) -> [u8; 32] {
        let tag = hmac::sign(self.digests.get().expect("the store has set it"), purpose.as_ref());
        *tag.as_ref().first_chunk().expect("it is a SHA-256")
    }
}

impl Store {
    /// Loads the key for keyed digests. These bind approvals and request ids, so that key has to outlive a rotation, and the
    /// store keeps its first one encrypted.
    ///
    /// A local store whose key is lost goes on with the new key. A worker that shares its store with others may not.
    pub(crate) async fn adopt_digest_key(&self, is_shared: bool) -> Result<()> {
        let own = &self.key.all[0].for_digests;
        let sealed = self.first_setting(DIGEST_KEY, &BASE64_STANDARD.encode(self.key.seal(DIGEST_KEY, own))).await?;
        let bytes: Vec<u8> = match self.key.open(DIGEST_KEY, &BASE64_STANDARD.decode(sealed).unwrap_or_default()) {
            Err(Error::WrongKey) if !is_shared => own.clone(),
            opened => opened?,
        };
        self.key.digests.get_or_init(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seal_opens_only_with_its_key_and_for_its_owner() {
        let old = Keys::generate();
        let new = Keys::generate();
        let [ours, theirs, both] =
            [old.clone(), new.clone(), format!("{new},{old}")].map(|text| Keys::parse(&text).unwrap());
        let sealed = ours.seal("run-1", &"hunter2");
        assert!(!sealed.windows(7).any(|bytes| bytes == b"hunter2"));
        assert_eq!(both.open::<String>("run-1", &sealed).unwrap(), "hunter2");
        assert!(matches!(ours.open::<String>("run-2", &sealed), Err(Error::Corrupt(_))));
        assert!(matches!(theirs.open::<String>("run-1", &sealed), Err(Error::WrongKey)));
        assert_eq!(theirs.open::<u8>("run-1", &both.seal("run-1", &7)).unwrap(), 7);
    }
}
