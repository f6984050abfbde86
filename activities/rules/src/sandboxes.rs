//! Which worker serves a sandbox, which instance of it may connect, and when it is no longer needed.
//!
//! An instance is one process of a sandbox. A sandbox that is restarted keeps its name, and is a new instance.

use std::time::Duration;

use abide_proto::{
    id::HostId,
    store_error::{StoreError, StoreResult},
};

/// What the store knows about a sandbox's connection.
pub struct SandboxConnection {
    pub last_instance: Option<String>,
    /// The worker that the sandbox is connected to, unless that worker's lease has run out.
    pub live_host: Option<HostId>,
    /// The sandbox is being stopped or removed.
    pub is_closed: bool,
}

/// Which worker serves a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxPlacement {
    At(HostId),
    /// The sandbox is being stopped, or it is being or has been removed.
    Closed,
    /// The sandbox is connected to no live worker.
    Disconnected,
}

pub fn placement(connection: Option<&SandboxConnection>) -> SandboxPlacement {
    match connection {
        None | Some(SandboxConnection { is_closed: true, .. }) => SandboxPlacement::Closed,
        Some(SandboxConnection { live_host: Some(host), .. }) => SandboxPlacement::At(*host),
        Some(_) => SandboxPlacement::Disconnected,
    }
}

/// How an instance that may connect relates to the one that was connected last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdmittedInstance {
    /// It is the same instance, so its open workspace is still current.
    Resumed,
    New,
}

/// Refuses an instance while its sandbox is closed, or while another instance is connected.
pub fn admit_instance(connection: Option<&SandboxConnection>, instance: &str) -> StoreResult<AdmittedInstance> {
    let last_instance = connection.and_then(|connection| connection.last_instance.as_deref());
    match placement(connection) {
        SandboxPlacement::Closed => Err(StoreError::Refused("this sandbox is being stopped".into())),
        _ if last_instance == Some(instance) => Ok(AdmittedInstance::Resumed),
        SandboxPlacement::At(_) => Err(StoreError::Refused("another instance of this sandbox is at work".into())),
        SandboxPlacement::Disconnected => Ok(AdmittedInstance::New),
    }
}

/// What is done with a sandbox that is no longer needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CleanupAction {
    /// The sandbox keeps its files, and can be started again.
    Stop,
    Remove,
}

/// What decides whether a sandbox is still needed.
#[derive(Clone, Copy)]
pub struct SandboxUsage {
    pub unused_for: Duration,
    pub is_running: bool,
    /// The sandbox belongs to a session, whose later runs use it too.
    pub outlives_runs: bool,
    pub has_live_run: bool,
    pub has_running_command: bool,
}

/// How long a sandbox may go unused.
#[derive(Clone, Copy)]
pub struct CleanupLimits {
    pub stop_after: Duration,
    /// This applies to a sandbox that outlives its runs. Any other is removed once it is idle and has no live run.
    pub remove_after: Duration,
}

/// Returns None if the sandbox stays as it is.
pub fn cleanup_action(usage: SandboxUsage, limits: CleanupLimits) -> Option<CleanupAction> {
    if usage.unused_for < limits.stop_after || usage.has_running_command {
        return None;
    }
    let is_kept_for_later_runs = usage.outlives_runs && usage.unused_for <= limits.remove_after;
    if !usage.has_live_run && !is_kept_for_later_runs {
        Some(CleanupAction::Remove)
    } else if usage.is_running {
        Some(CleanupAction::Stop)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: CleanupLimits =
        CleanupLimits { stop_after: Duration::from_secs(10), remove_after: Duration::from_secs(100) };
    const IDLE: SandboxUsage = SandboxUsage {
        unused_for: LIMITS.stop_after,
        is_running: true,
        outlives_runs: true,
        has_live_run: false,
        has_running_command: false,
    };
    const EXPIRED: SandboxUsage = SandboxUsage { unused_for: Duration::from_secs(101), ..IDLE };

    fn connected() -> SandboxConnection {
        SandboxConnection {
            last_instance: Some("first".into()),
            live_host: Some(uuid::Uuid::nil().into()),
            is_closed: false,
        }
    }

    #[test]
    fn a_closed_or_unknown_sandbox_admits_no_instance() {
        let closed = SandboxConnection { is_closed: true, ..connected() };
        for connection in [None, Some(&closed)] {
            assert_eq!(placement(connection), SandboxPlacement::Closed);
            assert!(admit_instance(connection, "first").unwrap_err().to_string().contains("being stopped"));
        }
    }

    #[test]
    fn another_instance_is_admitted_only_once_the_last_one_has_no_live_worker() {
        let mut connection = connected();
        assert_eq!(placement(Some(&connection)), SandboxPlacement::At(uuid::Uuid::nil().into()));
        assert_eq!(admit_instance(Some(&connection), "first").unwrap(), AdmittedInstance::Resumed);
        assert!(admit_instance(Some(&connection), "second").unwrap_err().to_string().contains("another instance"));

        connection.live_host = None;
        assert_eq!(placement(Some(&connection)), SandboxPlacement::Disconnected);
        assert_eq!(admit_instance(Some(&connection), "first").unwrap(), AdmittedInstance::Resumed);
        assert_eq!(admit_instance(Some(&connection), "second").unwrap(), AdmittedInstance::New);
    }

    #[test]
    fn a_sandbox_stays_while_it_is_in_use_or_runs_a_command() {
        assert_eq!(cleanup_action(SandboxUsage { unused_for: Duration::from_secs(9), ..IDLE }, LIMITS), None);
        assert_eq!(cleanup_action(SandboxUsage { has_running_command: true, ..EXPIRED }, LIMITS), None);
    }

    #[test]
    fn a_sessions_idle_sandbox_is_stopped_first_and_removed_later() {
        assert_eq!(cleanup_action(IDLE, LIMITS), Some(CleanupAction::Stop));
        assert_eq!(cleanup_action(SandboxUsage { is_running: false, ..IDLE }, LIMITS), None);
        assert_eq!(cleanup_action(EXPIRED, LIMITS), Some(CleanupAction::Remove));
    }

    #[test]
    fn any_other_idle_sandbox_is_removed_unless_it_has_a_live_run() {
        assert_eq!(cleanup_action(SandboxUsage { outlives_runs: false, ..IDLE }, LIMITS), Some(CleanupAction::Remove));
        let waiting = SandboxUsage { outlives_runs: false, has_live_run: true, ..EXPIRED };
        assert_eq!(cleanup_action(waiting, LIMITS), Some(CleanupAction::Stop));
    }
}
