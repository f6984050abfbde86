//! The names of a run's files, and which of them are secret.

use serde::{Deserialize, Serialize};

use crate::id::Digest;

pub const MAX_ATTACHMENT_BYTES: usize = 64 << 20;

/// A file that is kept by its hash: one that was attached, or one that an agent published.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub name: String,
    pub sha256: Digest,
    pub size: u64,
}

pub const INPUTS: &str = ".abide/inputs";

/// In a path, a byte that is not UTF-8 is written as the private character at this offset, so that every name is text.
pub const ESCAPES: u32 = 0x10_FF00;

pub fn escaped_byte(c: char) -> Option<u8> {
    u32::from(c).checked_sub(ESCAPES).map(|byte| byte as u8).filter(|byte| !byte.is_ascii())
}

/// A path's bytes, as the file system has them.
pub fn path_bytes(path: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(path.len());
    for c in path.chars() {
        match escaped_byte(c) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

/// Whether it can be the name of one file or folder.
pub fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && !name.eq_ignore_ascii_case(".git")
        && name.len() <= 255
        && !name.contains(|c: char| c == '/' || c.is_control())
}

/// Whether the file's content may never be shown, published, or stored in the clear.
pub fn is_secret(path: &str) -> bool {
    let path = path.to_lowercase();
    let mut parts = path.rsplit('/').filter(|part| !matches!(*part, "" | "."));
    let name = parts.next().unwrap_or_default();
    let ends = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let is_ssh_key = ["id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"].iter().any(|key| name.starts_with(key));
    matches!(name, ".env" | ".npmrc" | ".netrc" | ".pgpass" | ".htpasswd" | "credentials")
        || (name.starts_with(".env.") && !ends(&[".example", ".sample", ".template"]))
        || (is_ssh_key && !ends(&[".pub"]))
        || ends(&[".pem", ".key", ".p12", ".pfx", ".jks", ".tfstate", ".tfstate.backup", ".tfvars", ".kdbx"])
        || parts.any(|folder| SECRET_FOLDERS.contains(&folder))
}

pub const SECRET_FOLDERS: [&str; 4] = [".ssh", ".gnupg", ".aws", ".kube"];

#[cfg(test)]
mod tests {
    #[test]
    fn secret_paths_are_known_in_any_case_and_folder() {
        for path in
            ".env a/.ENV.local ./.npmrc x/credentials id_ed25519_sk Tls.PEM prod.tfvars .Ssh/config a/.aws/b/c .env/."
                .split(' ')
        {
            assert!(super::is_secret(path), "{path}");
        }
        for path in ".env.example .env.local.Template env .envrc id_rsa.pub keys.rs credentials/mod.rs .env/bin/python"
            .split(' ')
        {
            assert!(!super::is_secret(path), "{path}");
        }
    }
}
