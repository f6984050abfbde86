//! From a folder or a zip to a plugin's members. Reading is a pure function of the package, and runs nothing from it.

mod agent;
mod archive;
mod components;
mod instructions;
mod manifest;
pub mod marketplace;
mod overlays;
mod pack;
mod reader;
mod servers;
mod skills;
#[cfg(test)]
mod tests;

pub use archive::{MAX_PACKED_BYTES, Package};
pub use pack::pack;
pub use reader::read;

const MAX_LISTED_REASONS: usize = 50;

/// Every reason for which a package is refused.
pub type Causes = Vec<String>;

/// A path from a folder, without `.` and `..`. None if it is absolute, or leads above the top.
pub fn resolve(folder: &str, path: &str) -> Option<String> {
    let (path, mut parts) = (path.replace('\\', "/"), folder.split_terminator('/').collect::<Vec<_>>());
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        match part {
            ".." => _ = parts.pop()?,
            name => parts.push(name),
        }
    }
    let has_drive = path.as_bytes().get(1..3) == Some(b":/");
    (!path.starts_with('/') && !has_drive).then(|| parts.join("/"))
}

/// The rest of a path below a folder. The top is the empty folder.
pub fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    if folder.is_empty() { Some(path) } else { path.strip_prefix(folder)?.strip_prefix('/') }
}

/// The folder, and the name in it.
fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// In one message, for a person.
pub fn refusal(refusal_reasons: &[String]) -> String {
    let more = (refusal_reasons.len() > MAX_LISTED_REASONS)
        .then(|| format!("and {} more", refusal_reasons.len() - MAX_LISTED_REASONS));
    refusal_reasons
        .iter()
        .take(MAX_LISTED_REASONS)
        .chain(&more)
        .fold("the plugin is refused, and nothing was changed:".into(), |all, cause| format!("{all}\n  - {cause}"))
}
