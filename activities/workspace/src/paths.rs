//! A workspace's paths, which are text with `/` between the names, and their conversion to and from the system's.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use abide_proto::workspace::{ESCAPES, path_bytes};

/// A file is written under this name in its folder, and then renamed. Scans skip it.
pub(crate) const DRAFT_FILE_NAME: &str = ".abide-draft";

/// Converts any file name to text. [`native`] reverses this.
pub fn text(name: &[u8]) -> String {
    let escape = |byte: &u8| char::from_u32(ESCAPES + u32::from(*byte)).expect("it is below the last character");
    match str::from_utf8(name) {
        Ok(plain) if memchr::memchr(0xF4, name).is_none() => plain.to_owned(),
        _ => name.iter().map(|byte| if byte.is_ascii() { char::from(*byte) } else { escape(byte) }).collect(),
    }
}

pub fn native(path: &str) -> OsString {
    OsString::from_vec(path_bytes(path))
}

/// The folders above a path, outermost first.
pub(crate) fn parent_folders(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}

pub(crate) fn join(folder: &str, name: &str) -> String {
    if folder.is_empty() { name.to_owned() } else { format!("{folder}/{name}") }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn any_name_comes_back_from_text_as_it_was() {
        for name in [&b"caf\xe9"[..], "café 😀".as_bytes(), "\u{10ffe9}".as_bytes(), b"\xff\xf4"] {
            assert_eq!(native(&text(name)).as_bytes(), name);
        }
    }
}
