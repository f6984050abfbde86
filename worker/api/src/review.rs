//! Change sets and artifacts. All of it comes from the store, so any worker can answer.

mod journals;
mod overwritten;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Seek,
};

use abide_api::{
    DecideReviewRequest, GetArtifactRequest, GetArtifactResponse, GetPatchRequest, GetPatchResponse, GetReviewRequest,
    GetReviewResponse, get_review_response::Part, to_json,
};
use abide_proto::{
    id::RunId,
    review::{
        Change, ChangeSet, Changes, FileDecision, FileDecisions, Leaf, RequestedDecision, ReviewState, ShownChange,
    },
    run::RunState,
};
use abide_store::StoredChanges;
use abide_workspace::{LateReview, changes, saved_files};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::{Api, Refusal, Result, inbox::MAX_COMMENT_BYTES, parse, status};

impl Api {
    pub(super) async fn review(
        &self,
        request: GetReviewRequest,
    ) -> Result<BoxStream<'static, Result<GetReviewResponse, Status>>> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        self.complete_snapshot(run).await?;
        let (standing, (changes, stored)) = (self.store.run(run).await?.state, self.changes(run).await?);
        let state = match &stored {
            Some(set) if set.reconciled => ReviewState::Reconciled,
            _ if standing == RunState::Completed => ReviewState::Reconciled,
            _ if standing.is_final() => ReviewState::Failed,
            Some(set) if set.is_decided() => ReviewState::Decided,
            Some(_) => ReviewState::AwaitingReview,
            None => ReviewState::Capturing,
        };
        let (id, digest) = (stored.as_ref().map(|set| set.id), changes.digest());
        let overwritten = saved_files::list(&self.store, run, &changes, stored.as_ref()).await?.len() as u32;
        let head = ChangeSet {
            id,
            run,
            state,
            digest,
            changes: Vec::new(),
            secrets: changes.secrets,
            ignored: changes.ignored,
            lost: changes.lost,
            folders: changes.folders,
            own_edits: changes.own_edits,
            overwritten,
        };
        let most_diffs = if request.without_diffs { 0 } else { request.most_diffs.unwrap_or(u32::MAX) };
        let (store, with_diffs) =
            (self.store.clone(), request.diffs_from..request.diffs_from.saturating_add(most_diffs));
        let parts = async_stream::try_stream! {
            yield Part::ChangeSetJson(to_json(&head));
            for (place, change) in (0..).zip(changes.files) {
                let diff = if with_diffs.contains(&place) { changes::diff(&store, &change).await.map_err(status)? } else { None };
                yield Part::ChangeJson(to_json(&shown(change, diff, stored.as_ref())));
            }
        };
        Ok(parts.map_ok(|part| GetReviewResponse { part: Some(part) }).boxed())
    }

    pub(super) async fn patch(&self, request: GetPatchRequest) -> Result<GetPatchResponse> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        self.complete_snapshot(run).await?;
        let (changes, _) = self.changes(run).await?;
        let patch = changes::patch(&self.store, self.executor.clone(), &changes, request.reverse).await;
        let withheld = changes.files.into_iter().filter(|change| !change.fits_in_patch());
        let left_out: BTreeSet<_> = withheld.map(|change| change.path).chain(changes.secrets).collect();
        Ok(GetPatchResponse {
            patch: patch.map_err(|error| Status::failed_precondition(error.to_string()))?,
            left_out: left_out.into_iter().collect(),
        })
    }

    /// Until a set is captured, the run's latest snapshot tells what it has changed.
    async fn changes(&self, run: RunId) -> Result<(Changes, Option<StoredChanges>)> {
        Ok(match (self.store.change_set(run).await?, self.store.last_snapshot_of(run).await?) {
            (Some(set), _) => (set.changes.clone(), Some(set)),
            (None, Some(snapshot)) => (changes::of(&self.store, &snapshot).await?, None),
            (None, None) => (Changes::default(), None),
        })
    }

    /// A run that was stopped in the middle of a command may lack its last snapshot.
    async fn complete_snapshot(&self, run: RunId) -> Result<()> {
        if let Some(late) = LateReview::of(&self.store, &self.grounds, run).await? {
            late.complete_snapshot().await?;
        }
        Ok(())
    }

    pub(super) async fn record_review(&self, request: DecideReviewRequest) -> Result<()> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        if request.comment.as_ref().is_some_and(|comment| comment.len() > MAX_COMMENT_BYTES) {
            return Err(Status::invalid_argument("a comment may have at most 16 KiB").into());
        }
        if let Some(late) = LateReview::of(&self.store, &self.grounds, run).await? {
            late.capture().await?;
        }
        let Some(set) = self.store.change_set(run).await? else {
            let why = if self.store.run(run).await?.state.is_final() {
                format!("run {run} has ended with no files to decide")
            } else {
                format!(
                    "run {run} has no change set to decide; that comes after the agent's answer, or once the run is cancelled"
                )
            };
            return Err(Status::failed_precondition(why).into());
        };
        let files = requested_decisions(&set, &request)?;
        let comment = request.comment.filter(|comment| !comment.trim().is_empty());
        // The secrets of a run that has ended are gone, so there is no mask for them.
        let comment = match self.mask_of(run).await? {
            Some(mask) => comment.map(|text| mask.text(&text)),
            None => comment,
        };
        let decisions =
            FileDecisions { files, decisions_seen: request.decisions_seen, by: self.bearer.name.clone(), comment };
        if self.store.decide_files(run, &decisions).await?
            && let Some(late) = LateReview::of(&self.store, &self.grounds, run).await?
        {
            // In a task, so that a caller who hangs up does not leave the files half taken back.
            let carried_out = tokio::spawn(async move { late.carry_out().await }).await;
            carried_out
                .map_err(|_| Status::internal("taking the files back broke off; the worker's log has more"))??;
        }
        Ok(())
    }

    pub(super) async fn artifact(
        &self,
        request: GetArtifactRequest,
    ) -> Result<BoxStream<'static, Result<GetArtifactResponse, Status>>> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        let artifact = self.store.artifacts(run).await?.into_iter().find(|artifact| artifact.name == request.name);
        let artifact =
            artifact.ok_or_else(|| Status::not_found(format!("run {run} has published no `{}`", request.name)))?;
        let mut file =
            self.store.copy_blob(&artifact.sha256, artifact.size, tempfile::tempfile().map_err(Status::from)?).await?;
        file.rewind().map_err(Status::from)?;
        let pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 1 << 20);
        Ok(pieces.map_ok(|piece| GetArtifactResponse { piece: piece.into() }).map_err(Status::from).boxed())
    }
}

fn shown(change: Change, diff: Option<String>, set: Option<&StoredChanges>) -> ShownChange {
    let ruling = set.and_then(|set| set.rulings.get(&change.path));
    ShownChange {
        kind: change.kind(),
        sha256: change.after.as_ref().and_then(Leaf::sha256),
        old_sha256: change.before.as_ref().and_then(Leaf::sha256),
        mode: change.after.as_ref().and_then(Leaf::mode),
        old_mode: change.before.as_ref().and_then(Leaf::mode),
        diff,
        hidden: change.hidden(),
        protected: change.protected,
        shared: change.shared,
        digest: change.digest(),
        decision: ruling.map(|ruling| ruling.decision),
        conflict: ruling.is_some_and(|ruling| ruling.conflict),
        path: change.path,
        old_path: change.old_path,
        folder: change.folder,
        summary: None,
    }
}

impl From<abide_workspace::Error> for Refusal {
    fn from(error: abide_workspace::Error) -> Self {
        match error {
            abide_workspace::Error::Store(error) => Self::Store(error),
            other => Self::Status(Status::failed_precondition(other.to_string())),
        }
    }
}

/// For each file that the request covers. The store compares them with the decisions that stand, under its lock.
fn requested_decisions(
    set: &StoredChanges,
    request: &DecideReviewRequest,
) -> Result<BTreeMap<String, RequestedDecision>, Status> {
    let stale = || {
        Status::failed_precondition("that digest is not of these changes, so nothing was decided; look at them again")
    };
    if (request.rest.is_some() || !request.digest.is_empty()) && request.digest != set.changes.digest().as_str() {
        return Err(stale());
    }
    let by_path: BTreeMap<_, _> = set.changes.files.iter().map(|change| (&change.path, change)).collect();
    let mut decisions = BTreeMap::new();
    for file in &request.files {
        let change = by_path
            .get(&file.path)
            .ok_or_else(|| Status::not_found(format!("the change set has no `{}`", file.path)))?;
        if file.digest != change.digest().as_str() {
            return Err(stale());
        }
        let decision = parse("decision", &file.decision)?;
        decisions.insert(file.path.clone(), RequestedDecision { decision, is_named: !file.through_folder });
    }
    journals::decide_with_database(&set.changes.files, &mut decisions)?;
    if let Some(rest) = &request.rest {
        let decision = parse("decision", rest)?;
        if !matches!(decision, FileDecision::Approved | FileDecision::Rejected) {
            return Err(Status::invalid_argument("the rest can only be approved or rejected"));
        }
        for change in &set.changes.files {
            decisions.entry(change.path.clone()).or_insert(RequestedDecision { decision, is_named: false });
        }
    }
    for (path, requested) in &decisions {
        let is_approval = requested.decision == FileDecision::Approved && set.decision(path).is_none();
        if let Some(why) = by_path[path].hidden()
            && is_approval
            && !request.acknowledge
        {
            return Err(Status::failed_precondition(format!(
                "`{path}` cannot be shown, since {why}. Add `--acknowledge` to approve it unseen; nothing was decided"
            )));
        }
    }
    Ok(decisions)
}
