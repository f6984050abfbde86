//! Decides which worker hosts a run, and so has its MCP sessions and its workspace.

use abide_proto::id::HostId;

use crate::lease::LEASE_MS;

/// A host's permission to work for a run. It ends when the run moves, which raises the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostEpoch {
    pub epoch: i64,
}

/// Where a run is hosted, as one worker sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosting {
    Here(HostEpoch),
    Elsewhere(HostId),
    /// The host has missed renewals, and will soon have either made one or lost the run.
    Doubtful,
}

/// How a worker asks for a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Another host keeps the run while its lease holds.
    IfFree,
    /// The run moves whatever another host's lease says.
    Forced,
}

/// What the store has recorded of a run's host.
#[derive(Clone, Copy, Debug)]
pub struct CurrentHost {
    pub host: Option<HostId>,
    pub epoch: i64,
    pub lease_left_ms: i64,
}

impl CurrentHost {
    /// Returns None if `claimant` may take the run, or has to renew its own lease before it can go on.
    pub fn hosting_for(&self, claimant: HostId, claim: Claim) -> Option<Hosting> {
        let is_healthy = self.lease_left_ms > LEASE_MS / 2;
        match self.host {
            Some(host) if host == claimant && is_healthy => Some(Hosting::Here(HostEpoch { epoch: self.epoch })),
            Some(host) if host == claimant || claim == Claim::Forced => None,
            Some(host) if is_healthy => Some(Hosting::Elsewhere(host)),
            Some(_) if self.lease_left_ms > 0 => Some(Hosting::Doubtful),
            _ => None,
        }
    }

    /// The epoch once `claimant` has taken the run. It rises only if the run moves.
    pub fn epoch_for(&self, claimant: HostId) -> HostEpoch {
        let moves = self.host != Some(claimant);
        HostEpoch { epoch: self.epoch + i64::from(moves) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worker(number: u128) -> HostId {
        uuid::Uuid::from_u128(number).into()
    }

    fn hosted_by_first(lease_left_ms: i64) -> CurrentHost {
        CurrentHost { host: Some(worker(1)), epoch: 3, lease_left_ms }
    }

    #[test]
    fn another_worker_takes_a_run_only_by_force_or_once_the_lease_has_run_out() {
        let hosting = |lease_left_ms, claim| hosted_by_first(lease_left_ms).hosting_for(worker(2), claim);
        assert_eq!(hosting(LEASE_MS, Claim::IfFree), Some(Hosting::Elsewhere(worker(1))));
        assert_eq!(hosting(1, Claim::IfFree), Some(Hosting::Doubtful));
        assert_eq!(hosting(0, Claim::IfFree), None);
        assert_eq!(hosting(LEASE_MS, Claim::Forced), None);
        assert_eq!(hosted_by_first(0).epoch_for(worker(2)).epoch, 4);
    }

    #[test]
    fn the_host_renews_a_short_lease_and_keeps_its_epoch() {
        for claim in [Claim::IfFree, Claim::Forced] {
            let here = Some(Hosting::Here(HostEpoch { epoch: 3 }));
            assert_eq!(hosted_by_first(LEASE_MS).hosting_for(worker(1), claim), here);
            assert_eq!(hosted_by_first(1).hosting_for(worker(1), claim), None);
        }
        assert_eq!(hosted_by_first(1).epoch_for(worker(1)).epoch, 3);
    }
}
