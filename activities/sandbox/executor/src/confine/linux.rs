//! The helper process that confines a command on Linux.
//!
//! Landlock says what may be read and written, and keeps the command from other processes' memory, signals and sockets.
//! It cannot take back part of what it grants, so mounts cover what is hidden, and make `.git` and all that is not writable read-only.
//! A namespace for processes ends all of the command's descendants with it, even those that have left its process group.
//! A command without the machine's network joins the namespace of its [private one](crate::network).

use std::{
    error::Error,
    ffi::OsString,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use rustix::{
    process::{DumpableBehavior, WaitOptions, set_dumpable_behavior, wait},
    thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities},
};

use super::{Confinement, HELPER, mounts};
use crate::namespaces;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The rest of `/dev` has disks, and people's terminals.
const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// Takes the arguments after [`HELPER`]: the stage, the rules, and the command.
pub fn main(arguments: &[OsString]) -> ExitCode {
    run(arguments).unwrap_or_else(|error| {
        eprintln!("abide could not start the command under confinement: {error}");
        ExitCode::from(126)
    })
}

fn run(arguments: &[OsString]) -> Result<ExitCode> {
    let [stage, rules, program, rest @ ..] = arguments else { return Err("too few arguments".into()) };
    let mut confinement: Confinement = serde_json::from_slice(rules.as_encoded_bytes())?;
    let stage = stage.to_str().unwrap_or_default();
    if stage == "restrict" {
        restrict(&confinement)?;
        return Err(Command::new(program).args(rest).exec().into());
    }
    if stage == "init" {
        confinement.writable.extend(mounts::mount_own_devices());
        mounts::apply(&confinement)?;
        // A hidden file is covered by now. Leaving it to Landlock too would keep its folder from being listed.
        confinement.hidden.retain(|path| path.is_dir());
        let tops = hidden_repository_tops(&confinement);
        confinement.readable.extend(tops);
        restrict(&confinement)?;
        // `/proc/1/exe` would otherwise lead the command to abide's binary, on a mount that is not read-only.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        return supervise(Command::new(program).args(rest));
    }

    // The sockets can only be listed before the process leaves the machine's network.
    for socket in mounts::service_sockets() {
        if !confinement.hides(&socket) && !confinement.is_under_writable(&socket) {
            confinement.readable.retain(|path| *path != socket);
            confinement.hide(&socket);
        }
    }
    match stage.strip_prefix("join=") {
        Some(process_id) => namespaces::join_network_of(process_id)?,
        None => namespaces::gain_privileges()?,
    }
    namespaces::create_command_namespaces()?;
    let rules = serde_json::to_string(&confinement)?;
    supervise(Command::new("/proc/self/exe").args([HELPER, "init", &rules]).arg(program).args(rest))
}

/// Git finds new files by listing these. Once the mounts are in place, they hold only what the command may read.
fn hidden_repository_tops(confinement: &Confinement) -> Vec<PathBuf> {
    let repositories = confinement.readable.iter().filter(|path| path.ends_with(".git"));
    repositories.filter_map(|path| path.parent()).filter(|top| confinement.hides(top)).map(Path::to_owned).collect()
}

fn restrict(confinement: &Confinement) -> Result<()> {
    let abi = ABI::V9;
    let mut hidden: Vec<PathBuf> = confinement.hidden.iter().filter(|path| confinement.hides(path)).cloned().collect();
    hidden.push("/dev".into());
    let readable = confinement.readable.iter().map(PathBuf::as_path).chain([Path::new("/")]);
    let readable = readable.flat_map(|path| all_except(path, &hidden));
    let writable = confinement.writable.iter().map(PathBuf::as_path).chain(DEVICES.map(Path::new));
    Ruleset::default()
        // Before version 3, any file could be truncated.
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V3))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(readable, AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(writable, AccessFs::from_all(abi) & !(AccessFs::MakeBlock | AccessFs::MakeChar)))?
        .restrict_self()?;

    // A worker that runs as root keeps only its capabilities over files. The others could bypass Landlock.
    let over_files = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER | CapabilitySet::CHOWN;
    let kept = capabilities(None)?.permitted & over_files;
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

/// Landlock only grants. So what is hidden is left out by granting all of its neighbours, and those of its parents.
fn all_except(path: &Path, hidden: &[PathBuf]) -> Vec<PathBuf> {
    if hidden.iter().all(|hidden| !hidden.starts_with(path)) {
        return vec![path.to_owned()];
    }
    if hidden.iter().any(|hidden| hidden == path) {
        return Vec::new();
    }
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    // A grant follows a link, which may lead to what is hidden.
    let entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    entries.flat_map(|entry| all_except(&entry.path(), hidden)).collect()
}

/// Waits for the child, and reaps the orphans that fall to this process meanwhile.
fn supervise(command: &mut Command) -> Result<ExitCode> {
    let child = command.spawn()?.id();
    loop {
        if let Some((pid, status)) = rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))?
            && pid.as_raw_nonzero().get() as u32 == child
        {
            return Ok(ExitCode::from(
                status.exit_status().unwrap_or(128 + status.terminating_signal().unwrap_or(0)) as u8
            ));
        }
    }
}
