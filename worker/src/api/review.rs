//! Change sets and artifacts. All of it comes from the store, so any worker can answer.

use std::{collections::BTreeMap, io::Seek};

use abide_proto::{
    api::{
        DecideReviewRequest, GetArtifactRequest, GetArtifactResponse, GetPatchRequest, GetPatchResponse,
        GetReviewRequest, GetReviewResponse, get_review_response::Part, to_json,
    },
    id::RunId,
    review::{Change, ChangeSet, Changes, FileDecision, Leaf, ReviewState, ShownChange},
    run::RunState,
};
use abide_store::StoredChanges;
use abide_workspace::changes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::{Api, Result, inbox::MAX_COMMENT_BYTES, parse, status};

impl Api {
    pub(super) async fn review(
        &self,
        request: GetReviewRequest,
    ) -> Result<BoxStream<'static, Result<GetReviewResponse, Status>>> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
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
        let head = ChangeSet {
            id,
            run,
            state,
            digest,
            changes: Vec::new(),
            secrets: changes.secrets,
            ignored: changes.ignored,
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
        let (changes, _) = self.changes(self.store.find_run(request.org.as_str(), &request.run).await?).await?;
        let patch = changes::patch(&self.store, self.executor.clone(), &changes, request.reverse).await;
        let withheld = changes.files.into_iter().filter(|change| matches!(change.after, Some(Leaf::Secret { .. })));
        Ok(GetPatchResponse {
            patch: patch.map_err(|error| Status::failed_precondition(error.to_string()))?,
            left_out: withheld.map(|change| change.path).chain(changes.secrets).collect(),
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

    pub(super) async fn record_review(&self, request: DecideReviewRequest) -> Result<()> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        let Some(set) = self.store.change_set(run).await? else {
            return Err(Status::failed_precondition(format!(
                "run {run} has no change set to decide; that comes after the agent's answer"
            ))
            .into());
        };
        if request.comment.as_ref().is_some_and(|comment| comment.len() > MAX_COMMENT_BYTES) {
            return Err(Status::invalid_argument("a comment may have at most 16 KiB").into());
        }
        let decisions = decisions(&set, &request)?;
        let mask = self.mask_of(run).await?;
        let comment =
            request.comment.filter(|comment| !comment.trim().is_empty()).zip(mask).map(|(text, mask)| mask.text(&text));
        Ok(self.store.decide_files(run, &decisions, &self.bearer.name, comment.as_deref()).await?)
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
        digest: change.digest(),
        decision: ruling.map(|ruling| ruling.decision),
        conflict: ruling.is_some_and(|ruling| ruling.conflict),
        path: change.path,
        old_path: change.old_path,
    }
}

/// For each file that the request is about.
fn decisions(set: &StoredChanges, request: &DecideReviewRequest) -> Result<Vec<(String, FileDecision)>, Status> {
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
        decisions.insert(&change.path, parse("decision", &file.decision)?);
    }
    if let Some(rest) = &request.rest {
        let rest: FileDecision = parse("decision", rest)?;
        // With nothing left, this repeats a decision or contradicts one, and the store says which.
        let contradicts =
            decisions.is_empty() && set.is_decided() && set.rulings.values().all(|ruling| ruling.decision != rest);
        let is_open = |path: &String| {
            set.rulings.get(path).is_none_or(|ruling| ruling.conflict && rest != FileDecision::Approved)
        };
        by_path
            .keys()
            .filter(|path| contradicts || is_open(path))
            .for_each(|path| _ = decisions.entry(*path).or_insert(rest));
    }
    let unseen = |(path, decision): (&&String, &FileDecision)| {
        let why =
            by_path[*path].hidden().filter(|_| *decision == FileDecision::Approved && set.decision(path).is_none())?;
        Some(format!(
            "`{path}` cannot be shown, since {why}. Add `--acknowledge` to approve it unseen; nothing was decided"
        ))
    };
    match decisions.iter().find_map(unseen).filter(|_| !request.acknowledge) {
        Some(why) => Err(Status::failed_precondition(why)),
        None => Ok(decisions.into_iter().map(|(path, decision)| (path.clone(), decision)).collect()),
    }
}
