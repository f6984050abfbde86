//! A transaction that tells watchers and the outbox once it has committed.

use std::time::Instant;

use abide_proto::{
    id::{Digest, RunId, SessionId, WaitId},
    run::{RunKind, RunState},
};
use sqlx::types::Text;

use crate::{
    Error, Pulse, Result, Store,
    error::unknown_run,
    sql::{self, Excludes, Transaction},
};

pub(crate) struct Tx<'a> {
    pub store: &'a Store,
    inner: Transaction,
    pub changed: Vec<RunId>,
    pub ended: Vec<RunId>,
    pub posted: bool,
}

sql::record! {
    /// What a transaction has to know of a run. Holding one means that the run's row is locked.
    pub(crate) struct LockedRun {
        id: Text<RunId>,
        session_id: Text<SessionId>,
        state: Text<RunState>,
        pub org: String,
        pub agent: String,
        pub kind: Text<RunKind>,
        pub parent_id: Option<Text<RunId>>,
        pub family_id: Text<RunId>,
        pub called_by: Option<String>,
        pub reply_to: Option<String>,
        pub launched: bool,
        pub stopping: bool,
        pub pause: Option<Text<WaitId>>,
        pub paused_by: Option<String>,
        pub life: i64,
        pub position: Option<i64>,
        pub began_at: Option<i64>,
        pub notify: Option<Vec<u8>>,
        pub unattended: bool,
        pub approval_timeout_ms: Option<i64>,
        pub message: Text<Digest>,
        pub plan: Option<Text<Digest>>,
        pub reason: Option<String>,
        pub host_epoch: i64,
    }
}

impl LockedRun {
    pub fn id(&self) -> RunId {
        self.id.0
    }

    pub fn session(&self) -> SessionId {
        self.session_id.0
    }

    pub fn state(&self) -> RunState {
        self.state.0
    }

    /// A stop overrules a pause.
    pub fn is_paused(&self) -> bool {
        self.pause.is_some() && !self.stopping
    }

    pub fn may_go_on(&self) -> Result<()> {
        if self.stopping { Err(Error::Stopped) } else { Ok(()) }
    }
}

impl Store {
    pub(crate) async fn begin(&self) -> Result<Tx<'_>> {
        self.begin_excluding(Excludes::Others).await
    }

    async fn begin_excluding(&self, excludes: Excludes) -> Result<Tx<'_>> {
        Ok(Tx {
            store: self,
            inner: self.db.begin(excludes).await?,
            changed: Vec::new(),
            ended: Vec::new(),
            posted: false,
        })
    }

    /// Every change to a run starts here, so the changes to one run are serial.
    pub(crate) async fn begin_on(&self, run: RunId) -> Result<(Tx<'_>, LockedRun)> {
        let began = Instant::now();
        let locking = async {
            let mut tx = self.begin_excluding(Excludes::Tree).await?;
            let run = tx.lock(run).await?;
            Ok((tx, run))
        };
        let locked = locking.await;
        self.last_stall.observe(began, &locked);
        locked
    }
}

impl Tx<'_> {
    pub fn db(&mut self) -> sql::Via<'_> {
        self.inner.via()
    }

    pub async fn lock(&mut self, run: RunId) -> Result<LockedRun> {
        self.inner.lock_tree(Text(run)).await?;
        let select = sql::fields("FROM runs WHERE id = $1").push(self.inner.for_update());
        let row = select.bind(Text(run)).fetch_optional(self.db()).await?;
        row.ok_or_else(|| unknown_run(run))
    }

    pub async fn commit(self) -> Result<()> {
        self.inner.commit().await?;
        for run in self.changed {
            self.store.live.publish(run, Pulse::Changed);
        }
        for run in self.ended {
            self.store.live.endings.get().inspect(|endings| _ = endings.send(run));
        }
        if self.posted {
            self.store.live.outbox.notify_one();
        }
        Ok(())
    }
}
