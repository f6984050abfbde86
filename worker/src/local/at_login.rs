//! Has the system run `abide up` for a home whenever its user logs in: by systemd, or on macOS by launchd.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use abide_proto::id::Digest;
use anyhow::{Context, Result, ensure};

use super::{
    home::Home,
    units::{Settings, launchd_agent, systemd_unit},
};
use crate::env;

/// What the worker needs to find its programs. None is a secret.
const KEPT: [&str; 4] = ["PATH", "ABIDE_CACHE", "ABIDE_CONFIG", "ABIDE_TEMPORAL_BIN"];
/// A worker without these would work on another store or Temporal, or not at all.
const NOT_KEPT: [&str; 5] =
    ["TEMPORAL_ADDRESS", "TEMPORAL_PROFILE", "ABIDE_DATABASE_URL", "ABIDE_BLOB_URL", "ABIDE_SECRET_KEY"];

/// Returns the file that it has written.
pub fn enable(home: &Home) -> Result<PathBuf> {
    let lost = NOT_KEPT.into_iter().find(|name| env(name).is_some());
    ensure!(
        lost.is_none(),
        "--at-login would not keep {}; for such a worker, use the unit in deploy/abide.service",
        lost.unwrap_or_default()
    );
    let program = std::env::current_exe()?.display().to_string();
    let kept = KEPT.into_iter().filter_map(|name| Some((name, made_absolute(name, env(name)?))));
    let settings: Settings = kept.chain([("ABIDE_HOME", home.path().display().to_string())]).collect();
    let mut texts = settings.iter().map(|(_, value)| value).chain([&program]);
    ensure!(
        !texts.any(|text| text.contains(char::is_control)),
        "--at-login cannot keep a path with a control character in it"
    );

    let (file, link) = unit_paths(home)?;
    let text = if link.is_some() {
        systemd_unit(&program, &settings)
    } else {
        launchd_agent(&name(home), &program, &settings)
    };
    let write = || {
        let above = link.as_ref().unwrap_or(&file).parent().expect("it is in a folder");
        fs::create_dir_all(above).and_then(|()| fs::write(&file, text))?;
        link.iter().try_for_each(|link| remove(link).and_then(|()| std::os::unix::fs::symlink(&file, link)))
    };
    write().with_context(|| format!("cannot write {}", file.display()))?;
    Ok(file)
}

/// At login the worker starts in another folder.
fn made_absolute(name: &str, value: String) -> String {
    let is_searched = name == "PATH" || (name == "ABIDE_TEMPORAL_BIN" && !value.contains('/'));
    std::path::absolute(&value).ok().filter(|_| !is_searched).map_or(value, |path| path.display().to_string())
}

pub fn disable(home: &Home) -> Result<()> {
    let (file, link) = unit_paths(home)?;
    link.iter()
        .chain([&file])
        .try_for_each(|path| remove(path).with_context(|| format!("cannot remove {}", path.display())))
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn name(home: &Home) -> String {
    format!("abide-{}", &Digest::of_bytes(home.path().as_os_str().as_encoded_bytes()).as_str()[..8])
}

/// Returns the file, and for systemd the link that `systemctl enable` would make.
fn unit_paths(home: &Home) -> Result<(PathBuf, Option<PathBuf>)> {
    let (name, missing) = (name(home), "there is no home folder; set HOME");
    if cfg!(target_os = "macos") {
        return Ok((dirs::home_dir().context(missing)?.join(format!("Library/LaunchAgents/{name}.plist")), None));
    }
    let units = dirs::config_dir().context(missing)?.join("systemd/user");
    Ok((units.join(format!("{name}.service")), Some(units.join(format!("default.target.wants/{name}.service")))))
}
