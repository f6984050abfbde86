//! Creates and enters Linux namespaces. An account that lacks the privileges gets them in a user namespace.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
};

use nix::{
    libc,
    sched::{CloneFlags, setns, unshare},
};
use rustix::{
    mount::{MountPropagationFlags, mount_change},
    process::{getegid, geteuid},
    thread::{CapabilitySet, CapabilitySets, capabilities, configure_capability_in_ambient_set, set_capabilities},
};
use socket2::{Domain, Socket, Type};

/// The process must have only one thread.
pub(crate) fn gain_privileges() -> io::Result<()> {
    if capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN) {
        return Ok(());
    }
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    unshare(CloneFlags::CLONE_NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Moves the calling thread, and no other, to a network that has only a loopback.
pub(crate) fn create_network_namespace() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    bring_loopback_up()
}

/// Enters the network of another process, and the user namespace that owns it.
pub(crate) fn join_network_of(process_id: &str) -> io::Result<()> {
    let user_namespace = format!("/proc/{process_id}/ns/user");
    let network_namespace = File::open(format!("/proc/{process_id}/ns/net"))?;
    if fs::read_link(&user_namespace)? != fs::read_link("/proc/self/ns/user")? {
        setns(File::open(user_namespace)?, CloneFlags::CLONE_NEWUSER)?;
    }
    Ok(setns(network_namespace, CloneFlags::CLONE_NEWNET)?)
}

/// The next child of this process is the first of the new namespace for processes.
pub(crate) fn create_command_namespaces() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC)?;
    if !geteuid().is_root() {
        // That child has to mount, and would lose the right to when it is executed.
        let held = capabilities(None)?;
        set_capabilities(None, CapabilitySets { inheritable: CapabilitySet::SYS_ADMIN, ..held })?;
        configure_capability_in_ambient_set(CapabilitySet::SYS_ADMIN, true)?;
    }
    Ok(mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Sends what `ip link set lo up` sends: a `nlmsghdr` and an `ifinfomsg`, as rtnetlink(7) describes them.
fn bring_loopback_up() -> io::Result<()> {
    const MESSAGE_BYTES: u32 = 32;
    const LOOPBACK_INDEX: i32 = 1;
    let mut message = Vec::new();
    message.extend(MESSAGE_BYTES.to_ne_bytes());
    message.extend(libc::RTM_NEWLINK.to_ne_bytes());
    message.extend(((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes());
    // The sequence number, the sender, the address family and the device type may all be zero.
    message.extend([0; 12]);
    message.extend(LOOPBACK_INDEX.to_ne_bytes());
    // The new flags, and then the mask of those that change.
    message.extend(libc::IFF_UP.to_ne_bytes());
    message.extend(libc::IFF_UP.to_ne_bytes());

    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, None)?;
    socket.write_all(&message)?;
    // The answer is a header of 16 bytes, and then a negated error number.
    let mut answer = [0; 20];
    socket.read_exact(&mut answer)?;
    match i32::from_ne_bytes([answer[16], answer[17], answer[18], answer[19]]) {
        0 => Ok(()),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}
