//! Fetches a plugin's repository with git.

use std::{
    fs,
    path::{Path, PathBuf},
};

use abide_git::{LocalRepositories, address_without_login, fetch_as_user};
use anyhow::Result;

use crate::output::{self, DIM};

pub fn clone(url: &str, revision: Option<&str>, folder: &Path, may_be_local: bool) -> Result<PathBuf> {
    output::note(format_args!("{DIM}Fetching {}…{DIM:#}", output::line(address_without_login(url))));
    fs::create_dir_all(folder)?;
    let local = if may_be_local { LocalRepositories::Allowed } else { LocalRepositories::Refused };
    fetch_as_user(url, revision, folder, local)?;
    Ok(folder.into())
}
