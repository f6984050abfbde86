//! Change sets, and the decisions on their files.

use std::collections::BTreeMap;

use abide_proto::{
    event::EventKind,
    id::{ChangeSetId, Digest, RunId},
    review::{Changes, FileDecision, Review},
};
use sqlx::types::Text;

use crate::{
    Error, Letter, Result, Store, Tenure, mint, sql,
    transaction::{LockedRun, Tx},
};

/// How many paths an event or a summary names.
const NAMED: usize = 20;

pub struct StoredChanges {
    pub id: ChangeSetId,
    pub changes: Changes,
    pub reconciled: bool,
    /// By path. A file without a decision has none.
    pub rulings: BTreeMap<String, FileRuling>,
}

pub struct FileRuling {
    pub decision: FileDecision,
    pub comment: Option<String>,
    pub conflict: bool,
}

impl StoredChanges {
    pub fn is_decided(&self) -> bool {
        self.rulings.len() == self.changes.files.len() && self.rulings.values().all(|ruling| !ruling.conflict)
    }

    pub fn decision(&self, path: &str) -> Option<FileDecision> {
        self.rulings.get(path).map(|ruling| ruling.decision)
    }
}

macro_rules! reviews_where {
    ($condition:literal) => {
        concat!(
            "SELECT s.run_id, r.agent, r.path, s.id, count(*), count(*) - count(f.decision), count(*) FILTER (WHERE f.conflict)
             FROM change_sets s JOIN runs r ON r.id = s.run_id JOIN changed_files f ON f.run_id = s.run_id WHERE s.awaited AND ",
            $condition,
            " GROUP BY s.run_id, r.agent, r.path, s.id, s.captured_at ORDER BY s.captured_at LIMIT 1000"
        )
    };
}

/// A path may be longer than PostgreSQL's indexes take.
fn key(path: &str) -> String {
    Digest::of_bytes(path.as_bytes()).as_str()[..32].into()
}

impl Store {
    /// The first set stands. With `approved_by`, nobody is asked.
    pub async fn capture_changes(
        &self,
        run: RunId,
        tenure: Tenure,
        changes: &Changes,
        approved_by: Option<&str>,
    ) -> Result<()> {
        let packed = self.pack(changes).await?;
        let (mut tx, run) = self.begin_on(run).await?;
        run.may_go_on()?;
        run.is_hosted_under(tenure)?;
        let (id, content): (ChangeSetId, _) = (mint(), tx.put(&packed).await?);
        let insert = "INSERT INTO change_sets (run_id, id, org, content, captured_at) VALUES ($1, $2, $3, $4, (SELECT now FROM clock))
                      ON CONFLICT (run_id) DO NOTHING";
        let insert = sql::query(insert).bind(Text(run.id())).bind(Text(id)).bind(&run.org).bind(Text(content));
        if insert.execute(tx.db()).await?.rows_affected() == 0 {
            return Ok(());
        }
        let decision = approved_by.map(|_| Text(FileDecision::Approved));
        for files in changes.files.chunks(100) {
            let mut insert = sql::query("INSERT INTO changed_files (run_id, decision, decided_by, path, key) VALUES ")
                .bind(Text(run.id()))
                .bind(decision)
                .bind(approved_by);
            for (index, change) in files.iter().enumerate() {
                insert = insert
                    .push_bind(if index == 0 { "($1, $2, $3, " } else { ", ($1, $2, $3, " }, &change.path)
                    .push_bind(", ", key(&change.path))
                    .push(")");
            }
            insert.execute(tx.db()).await?;
        }
        let answer = "UPDATE runs SET output = (SELECT reply FROM steps WHERE run_id = $1 ORDER BY ordinal DESC LIMIT 1) WHERE id = $1";
        sql::query(answer).bind(Text(run.id())).execute(tx.db()).await?;
        tx.log(&run, EventKind::ChangesCaptured { change_set: id, files: changes.files.len() as u32 }, None).await?;
        if !changes.secrets.is_empty() {
            let paths = changes.secrets.iter().take(NAMED).cloned().collect::<Vec<_>>().join(", ");
            let message = format!("secret files have changed, which is not reviewed and cannot be undone: {paths}");
            tx.log(&run, EventKind::Warning { message }, None).await?;
        }
        tx.commit().await
    }

    pub async fn change_set(&self, run: RunId) -> Result<Option<StoredChanges>> {
        let select = sql::query_as("SELECT id, content, reconciled FROM change_sets WHERE run_id = $1").bind(Text(run));
        let Some((Text(id), Text::<Digest>(content), reconciled)) = select.fetch_optional(&self.db.read).await? else {
            return Ok(None);
        };
        let select =
            "SELECT path, decision, comment, conflict FROM changed_files WHERE run_id = $1 AND decision IS NOT NULL";
        let rows = sql::query_as(select).bind(Text(run)).fetch_all(&self.db.read).await?;
        let ruling = |(path, Text(decision), comment, conflict)| (path, FileRuling { decision, comment, conflict });
        let (changes, rulings) = (self.content(&content).await?, rows.into_iter().map(ruling).collect());
        Ok(Some(StoredChanges { id, changes, reconciled, rulings }))
    }

    /// Has the run wait for a person, who has these conflicts to settle too. False if nothing is open.
    pub async fn await_review(&self, run: RunId, conflicts: &[String]) -> Result<bool> {
        let (mut tx, run) = self.begin_on(run).await?;
        run.may_go_on()?;
        for path in conflicts {
            let update =
                "UPDATE changed_files SET conflict = TRUE WHERE run_id = $1 AND key = $2 AND decision = 'rejected'";
            sql::query(update).bind(Text(run.id())).bind(key(path)).execute(tx.db()).await?;
        }
        if !conflicts.is_empty() {
            tx.log(&run, EventKind::ReviewConflict { paths: conflicts.iter().take(NAMED).cloned().collect() }, None)
                .await?;
        }
        let is_open = tx.refresh_review(&run).await?;
        tx.commit().await.map(|()| is_open)
    }

    /// Records all of the decisions, or none. The first on a file stands, and only a conflict asks for another.
    pub async fn decide_files(
        &self,
        run: RunId,
        decisions: &[(String, FileDecision)],
        by: &str,
        comment: Option<&str>,
    ) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        let mut recorded = BTreeMap::<_, Vec<_>>::new();
        for (path, decision) in decisions {
            let select = "SELECT decision, decided_by, conflict FROM changed_files WHERE run_id = $1 AND key = $2";
            let (first, first_by, conflict): (Option<Text<FileDecision>>, Option<String>, bool) =
                sql::query_as(select).bind(Text(run.id())).bind(key(path)).fetch_one(tx.db()).await?;
            let refusal = match (first.map(|first| first.0), *decision) {
                (Some(first), again) if first == again && !conflict => continue,
                _ if run.stopping => format!("run {} has ended, so its files can no longer be decided", run.id()),
                (None, FileDecision::Kept) => format!("`{path}` has no conflict; approve or reject it"),
                (Some(_), FileDecision::Approved) if conflict => {
                    format!("`{path}` is in conflict; keep it, or reject it again")
                }
                (Some(first), _) if !conflict => {
                    format!(
                        "`{path}` was already {first} by {}, and the first decision stands",
                        first_by.unwrap_or_default()
                    )
                }
                _ => String::new(),
            };
            if !refusal.is_empty() {
                return Err(Error::Refused(refusal));
            }
            let update = "UPDATE changed_files SET decision = $3, decided_by = $4, comment = COALESCE($5, comment), conflict = FALSE
                          WHERE run_id = $1 AND key = $2";
            let update = sql::query(update).bind(Text(run.id())).bind(key(path)).bind(Text(decision)).bind(by);
            update.bind(comment).execute(tx.db()).await?;
            recorded.entry(*decision).or_default().push(path.clone());
        }
        if recorded.is_empty() {
            return Ok(());
        }
        for (decision, mut paths) in recorded {
            let files = paths.len() as u32;
            paths.truncate(NAMED);
            tx.log(&run, EventKind::ReviewDecided { decision, files, paths, by: by.into() }, None).await?;
        }
        if !tx.refresh_review(&run).await? {
            let select = sql::query_scalar("SELECT id FROM change_sets WHERE run_id = $1").bind(Text(run.id()));
            let Text(id) = select.fetch_one(tx.db()).await?;
            tx.post(run.id(), Letter::Decided(id)).await?;
        }
        tx.commit().await
    }

    /// The notice enters the transcript, where the session's next message finds it.
    pub async fn record_reconciled(&self, run: RunId, events: Vec<EventKind>, notice: Option<String>) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        let update = sql::query("UPDATE change_sets SET reconciled = TRUE WHERE run_id = $1 AND NOT reconciled");
        if update.bind(Text(run.id())).execute(tx.db()).await?.rows_affected() == 1 && !run.state().is_final() {
            for event in events {
                tx.log(&run, event, None).await?;
            }
            tx.tell(&run, notice).await?;
        }
        tx.commit().await
    }

    pub(crate) async fn review_if_open(&self, run: &str) -> Result<Vec<Review>> {
        self.reviews(reviews_where!("s.run_id = $1"), run).await
    }

    pub(crate) async fn open_reviews(&self, run: RunId) -> Result<Vec<Review>> {
        self.reviews(reviews_where!("s.id IN (SELECT id FROM change_sets WHERE run_id = $1 UNION ALL SELECT wait_id FROM child_waits WHERE run_id = $1)"), &run.to_string()).await
    }

    async fn reviews(&self, select: &'static str, key: &str) -> Result<Vec<Review>> {
        let rows: Vec<(Text<RunId>, _, _, _, i64, i64, i64)> =
            sql::query_as(select).bind(key).fetch_all(&self.db.read).await?;
        let mut reviews = Vec::new();
        for (run, agent, path, Text(id), files, undecided, conflicts) in rows {
            let select = sql::query_scalar(
                "SELECT path FROM changed_files WHERE run_id = $1 AND conflict ORDER BY path LIMIT $2",
            );
            let conflicts = match conflicts {
                0 => Vec::new(),
                _ => select.bind(run).bind(NAMED as i64).fetch_all(&self.db.read).await?,
            };
            let (files, undecided) = (files as u32, undecided as u32);
            reviews.push(Review { run: run.0, agent, path, change_sets: vec![id], files, undecided, conflicts });
        }
        Ok(reviews)
    }
}

impl Tx<'_> {
    /// True if a file is still open.
    async fn refresh_review(&mut self, run: &LockedRun) -> Result<bool> {
        let update = "UPDATE change_sets SET awaited = EXISTS (SELECT 1 FROM changed_files WHERE run_id = $1 AND (decision IS NULL OR conflict))
                      WHERE run_id = $1 RETURNING awaited";
        let is_open = sql::query_scalar(update).bind(Text(run.id())).fetch_one(self.db()).await?;
        self.changed.push(run.id());
        self.refresh_waiting(run).await.map(|_| is_open)
    }

    pub async fn withdraw_review(&mut self, run: &LockedRun) -> Result<()> {
        let update = sql::query("UPDATE change_sets SET awaited = FALSE WHERE run_id = $1 AND awaited");
        if update.bind(Text(run.id())).execute(self.db()).await?.rows_affected() == 1 {
            self.refresh_waiting(run).await?;
        }
        Ok(())
    }
}
