//! A client's key: 32 bytes in base64, in `keys/peer-NAME.key` of the home. It is made on first use.

use std::{
    fs,
    io::{self, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use abide_peers::signing::Signer;
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::identity::{Cause, IdentityError};

/// `home` is canonical, and `name` holds no slash.
pub fn load_or_create(home: &Path, name: &str) -> Result<Signer, IdentityError> {
    let folder = home.join("keys");
    let file = folder.join(format!("peer-{name}.key"));
    let load = || {
        let is_new = fs::symlink_metadata(&file).is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let known = if is_new { &folder } else { &file };
        if known.canonicalize()? != *known {
            return Err(io::Error::other("a link leads to it, and a key has to lie in the home itself"));
        } else if is_new {
            create(&folder, &file)?;
        }
        let found = fs::metadata(&file)?;
        if !found.is_file() || found.permissions().mode() & 0o077 != 0 {
            return Err(io::Error::other("it has to be a file that only you can read, with the mode 0600"));
        }
        let seed = BASE64_STANDARD.decode(fs::read(&file)?.trim_ascii()).ok().and_then(|seed| seed.try_into().ok());
        seed.map(|seed| Signer::from_seed(&seed))
            .ok_or(io::Error::other("it is damaged; restore it, or use another name"))
    };
    load().map_err(|error| storage_error(&error, format!("the key {} cannot be used: {error}", file.display())))
}

/// Creates the key atomically. If two processes create it at once, the first one wins.
fn create(folder: &Path, file: &Path) -> io::Result<()> {
    // This is checked explicitly, because root could write to a read-only folder.
    if fs::metadata(folder)?.permissions().readonly() {
        return Err(io::Error::new(ErrorKind::ReadOnlyFilesystem, "its folder is read-only"));
    }
    let mut temporary = tempfile::NamedTempFile::new_in(folder)?;
    let mut seed = [0; 32];
    aws_lc_rs::rand::fill(&mut seed).expect("the system has a random source");
    writeln!(temporary, "{}", BASE64_STANDARD.encode(seed))?;
    temporary.as_file().sync_all()?;
    match temporary.persist_noclobber(file) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
        _ => fs::File::open(folder)?.sync_all(),
    }
}

pub fn storage_error(error: &io::Error, message: String) -> IdentityError {
    match error.kind() {
        ErrorKind::ReadOnlyFilesystem => Cause::StorageReadonly,
        ErrorKind::PermissionDenied => Cause::StoragePermissionDenied,
        _ => Cause::IdentityStorageFailed,
    }
    .because(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_made_once_and_taken_only_from_its_own_place() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        let keys = folder.path().join("keys");
        let key = |name| load_or_create(&home, name).map(|signer| signer.public_key()).map_err(|error| error.cause);
        fs::create_dir(&keys).unwrap();
        assert!(key("a").is_ok() && key("a") == key("a") && key("a") != key("b"));
        assert_eq!(fs::metadata(keys.join("peer-a.key")).unwrap().permissions().mode() & 0o777, 0o600);

        std::os::unix::fs::symlink("peer-a.key", keys.join("peer-link.key")).unwrap();
        fs::write(keys.join("peer-b.key"), "short").unwrap();
        fs::set_permissions(keys.join("peer-a.key"), fs::Permissions::from_mode(0o644)).unwrap();
        assert_eq!(["link", "b", "a"].map(key), [const { Err(Cause::IdentityStorageFailed) }; 3]);
        assert_eq!(
            storage_error(&ErrorKind::PermissionDenied.into(), String::new()).cause,
            Cause::StoragePermissionDenied
        );
    }
}
