//! Which worker a run's sessions live on.

use abide_proto::{
    id::{HostId, RunId},
    run::RunState,
};
use sqlx::types::Text;

use crate::{Error, LEASE_MS, Result, Store, error::unknown_run, mint, sql};

/// A host's right to work for a run. It ends when the run moves, which raises the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostEpoch {
    pub epoch: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosting {
    Here(HostEpoch),
    Elsewhere(HostId),
    /// The host has missed renewals, and will soon have either made one or lost the run.
    Doubtful,
}

const RENEW: &str = "INSERT INTO hosts VALUES ($1, (SELECT now FROM clock) + $2)
                     ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until";

/// The run's host and epoch, whether it is stopping, and what is left of the host's lease.
const STANDING: &str =
    "SELECT r.host_id, r.host_epoch, r.stopping, COALESCE(h.lease_until - (SELECT now FROM clock), 0)
                        FROM runs r LEFT JOIN hosts h ON h.id = r.host_id WHERE r.id = $1";

type Standing = (Option<Text<HostId>>, i64, bool, i64);

/// None if `me` may take the run, or has to renew before it can go on.
fn judge((host, epoch, stopping, lease_left): Standing, me: HostId) -> Result<Option<Hosting>> {
    let healthy = lease_left > LEASE_MS / 2;
    Ok(match host {
        _ if stopping => return Err(Error::Stopped),
        Some(Text(host)) if host == me => healthy.then_some(Hosting::Here(HostEpoch { epoch })),
        Some(Text(host)) if healthy => Some(Hosting::Elsewhere(host)),
        Some(_) if lease_left > 0 => Some(Hosting::Doubtful),
        _ => None,
    })
}

impl Store {
    /// Also forgets hosts whose leases ran out long ago.
    pub async fn new_host(&self) -> Result<HostId> {
        sql::query("DELETE FROM hosts WHERE lease_until < (SELECT now FROM clock) - 3600000")
            .execute(&self.db.write)
            .await?;
        Ok(mint())
    }

    pub async fn renew_host(&self, host: HostId) -> Result<()> {
        sql::query(RENEW).bind(Text(host)).bind(LEASE_MS).execute(&self.db.write).await?;
        Ok(())
    }

    /// Lets the host's runs move at once.
    pub async fn retire_host(&self, host: HostId) -> Result<()> {
        sql::query("DELETE FROM hosts WHERE id = $1").bind(Text(host)).execute(&self.db.write).await?;
        Ok(())
    }

    /// Makes `me` the host of the run and its whole family, unless another's lease holds.
    pub async fn claim_run(&self, run: RunId, me: HostId) -> Result<Hosting> {
        self.claim(run, me, false).await
    }

    /// The same whatever another's lease says, for the worker that the run's sandbox has dialled.
    pub async fn seize_run(&self, run: RunId, me: HostId) -> Result<Hosting> {
        self.claim(run, me, true).await
    }

    async fn claim(&self, run: RunId, me: HostId, seizes: bool) -> Result<Hosting> {
        let stands = |hosting: &Hosting| !seizes || matches!(hosting, Hosting::Here(_));
        let standing = sql::query_as(STANDING).bind(Text(run)).fetch_optional(&self.db.read).await?;
        if let Some(hosting) = judge(standing.ok_or_else(|| unknown_run(run))?, me)?.filter(stands) {
            return Ok(hosting);
        }
        let (mut tx, locked) = self.begin_on(run).await?;
        if let Some(hosting) =
            judge(sql::query_as(STANDING).bind(Text(run)).fetch_one(tx.db()).await?, me)?.filter(stands)
        {
            return Ok(hosting);
        }
        let epoch = locked.host_epoch + i64::from(locked.host_id.map(|host| host.0) != Some(me));
        sql::query(RENEW).bind(Text(me)).bind(LEASE_MS).execute(tx.db()).await?;
        let update = sql::query("UPDATE runs SET host_id = $2, host_epoch = $3 WHERE family_id = $1");
        update.bind(locked.family_id).bind(Text(me)).bind(epoch).execute(tx.db()).await?;
        tx.commit().await?;
        Ok(Hosting::Here(HostEpoch { epoch }))
    }

    /// None once the run has ended or moved.
    pub async fn state_here(&self, run: RunId, tenure: HostEpoch) -> Result<Option<RunState>> {
        let select = sql::query_scalar("SELECT state FROM runs WHERE id = $1 AND host_epoch = $2 AND ended_at IS NULL");
        let state = select.bind(Text(run)).bind(tenure.epoch).fetch_optional(&self.db.read).await?;
        Ok(state.map(|Text(state)| state))
    }
}
