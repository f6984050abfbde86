//! The helper process that confines a command on Linux.
//!
//! Landlock says what may be read and written, and keeps the command from other processes' memory, signals and sockets.
//! It cannot take back part of what it grants, so `.git` is made read-only by a mount. A namespace for processes ends
//! all of the command's descendants with it, even those that have left its process group.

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
use nix::sched::{CloneFlags, unshare};
use rustix::{
    mount::{MountFlags, MountPropagationFlags, mount, mount_bind_recursive, mount_change, mount_remount},
    process::{WaitOptions, getegid, geteuid, wait},
    thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities},
};

use super::{Confinement, HELPER};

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
    match stage.to_str() {
        Some("unshare") => {
            enter_namespaces()?;
            supervise(Command::new(std::env::current_exe()?).args([HELPER, "init"]).args(&arguments[1..]))
        }
        Some("init") => {
            // These are its own, so they can be granted. None is needed, and a container may refuse them.
            let plain = MountFlags::NOSUID | MountFlags::NODEV;
            let _ = mount("proc", "/proc", "proc", plain | MountFlags::NOEXEC, None);
            confinement.writable.extend(mount("shm", "/dev/shm", "tmpfs", plain, None).map(|()| "/dev/shm".into()));
            let terminals = mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"newinstance,ptmxmode=0666");
            if terminals.and_then(|()| mount_bind_recursive("/dev/pts/ptmx", "/dev/ptmx")).is_ok() {
                confinement.writable.extend(["/dev/pts".into(), "/dev/ptmx".into()]);
            }
            confinement.read_only.iter().filter(|path| path.exists()).try_for_each(|path| make_read_only(path))?;
            restrict(&confinement)?;
            supervise(Command::new(program).args(rest))
        }
        _ => {
            restrict(&confinement)?;
            Err(Command::new(program).args(rest).exec().into())
        }
    }
}

fn enter_namespaces() -> Result<()> {
    let (flags, user, group) = (CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID, geteuid(), getegid());
    if unshare(flags).is_err() {
        unshare(flags | CloneFlags::CLONE_NEWUSER)?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.as_raw()))?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", group.as_raw()))?;
        // The next stage has to mount, and would lose the right to when it is executed.
        let held = capabilities(None)?;
        set_capabilities(None, CapabilitySets { inheritable: CapabilitySet::SYS_ADMIN, ..held })?;
        rustix::thread::configure_capability_in_ambient_set(CapabilitySet::SYS_ADMIN, true)?;
    }
    Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

fn make_read_only(path: &Path) -> Result<()> {
    mount_bind_recursive(path, path)?;
    // In a user namespace, these may not be dropped.
    let locked = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let kept = MountFlags::from_bits_truncate(rustix::fs::statvfs(path)?.f_flag.bits() as _) & locked;
    Ok(mount_remount(path, kept | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

fn restrict(confinement: &Confinement) -> Result<()> {
    let (abi, hidden) = (ABI::V9, [&confinement.hidden[..], &["/dev".into()]].concat());
    let writable = confinement.writable.iter().map(PathBuf::as_path).chain(DEVICES.map(Path::new));
    Ruleset::default()
        // Before version 3, any file could be truncated.
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V3))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(all_but(Path::new("/"), &hidden), AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(&confinement.readable, AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(writable, AccessFs::from_all(abi) & !(AccessFs::MakeBlock | AccessFs::MakeChar)))?
        .restrict_self()?;

    // A worker that runs as root keeps only its say over files. Other powers would reach around Landlock.
    let over_files = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER | CapabilitySet::CHOWN;
    let kept = capabilities(None)?.permitted & over_files;
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

/// Landlock only grants. So what is hidden is left out by granting all of its neighbours, and those of its parents.
fn all_but(path: &Path, hidden: &[PathBuf]) -> Vec<PathBuf> {
    if hidden.iter().all(|hidden| !hidden.starts_with(path)) {
        return vec![path.to_owned()];
    }
    let entries =
        fs::read_dir(path).into_iter().flatten().flatten().filter(|_| hidden.iter().all(|hidden| hidden != path));
    // A grant follows a link, which may lead to what is hidden.
    let entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
    entries.flat_map(|entry| all_but(&entry.path(), hidden)).collect()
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
