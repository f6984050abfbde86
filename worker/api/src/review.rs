//! Serves change sets and artifacts. All of it comes from the store, so any worker can answer.

mod overwritten;

use std::{collections::BTreeSet, io::Seek};

use abide_api::{
    DecideReviewRequest, GetArtifactRequest, GetArtifactResponse, GetPatchRequest, GetPatchResponse, GetReviewRequest,
    GetReviewResponse, get_review_response::Part,
};
use abide_proto::review::{Change, ChangeSet, ShownChange, SnapshotFile};
use abide_rules::file_review::{StoredChanges, displayed_state};
use abide_runs::{FileReview, ReviewedFile};
use abide_workspace::{changes, saved_files};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::{Api, Result, parse, status};

impl Api {
    pub(super) async fn review(
        &self,
        request: GetReviewRequest,
    ) -> Result<BoxStream<'static, Result<GetReviewResponse, Status>>> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        self.runs.complete_snapshot(run).await?;
        let run_state = self.store.run(run).await?.state;
        let (changes, stored) = self.runs.changes(run).await?;
        let state = displayed_state(stored.as_ref(), run_state);
        let id = stored.as_ref().map(|set| set.id);
        let digest = changes.digest();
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
        let store = self.store.clone();
        let with_diffs = request.diffs_from..request.diffs_from.saturating_add(most_diffs);
        let parts = async_stream::try_stream! {
            yield Part::ChangeSet(head.into());
            for (place, change) in (0..).zip(changes.files) {
                let diff = if with_diffs.contains(&place) { changes::diff(&store, &change).await.map_err(status)? } else { None };
                yield Part::Change(shown(change, diff, stored.as_ref()).into());
            }
        };
        Ok(parts.map_ok(|part| GetReviewResponse { part: Some(part) }).boxed())
    }

    pub(super) async fn patch(&self, request: GetPatchRequest) -> Result<GetPatchResponse> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        self.runs.complete_snapshot(run).await?;
        let (changes, _) = self.runs.changes(run).await?;
        let patch = changes::patch(&self.store, self.executor.clone(), &changes, request.reverse).await;
        let withheld = changes.files.into_iter().filter(|change| !change.fits_in_patch());
        let left_out: BTreeSet<_> = withheld.map(|change| change.path).chain(changes.secrets).collect();
        Ok(GetPatchResponse {
            patch: patch.map_err(|error| Status::failed_precondition(error.to_string()))?,
            left_out: left_out.into_iter().collect(),
        })
    }

    pub(super) async fn save_review(&self, request: DecideReviewRequest) -> Result<()> {
        let run = self.store.find_run(&request.org, &request.run).await?;
        self.require_environments_to_decide(run).await?;
        let mut files = Vec::new();
        for file in request.files {
            let decision = parse("decision", &file.decision)?;
            files.push(ReviewedFile {
                path: file.path,
                digest: file.digest,
                decision,
                through_folder: file.through_folder,
            });
        }
        let review = FileReview {
            files,
            rest: request.rest.map(|rest| parse("decision", &rest)).transpose()?,
            digest: request.digest,
            acknowledge: request.acknowledge,
            decisions_seen: request.decisions_seen,
            comment: request.comment,
        };
        Ok(self.runs.decide_files(run, review, &self.bearer.name).await?)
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
    let recorded = set.and_then(|set| set.decisions.get(&change.path));
    ShownChange {
        kind: change.kind(),
        sha256: change.after.as_ref().and_then(SnapshotFile::sha256),
        old_sha256: change.before.as_ref().and_then(SnapshotFile::sha256),
        mode: change.after.as_ref().and_then(SnapshotFile::mode),
        old_mode: change.before.as_ref().and_then(SnapshotFile::mode),
        diff,
        hidden: change.hidden(),
        protected: change.protected,
        shared: change.shared,
        digest: change.digest(),
        decision: recorded.map(|recorded| recorded.decision),
        conflict: recorded.is_some_and(|recorded| recorded.conflict),
        path: change.path,
        old_path: change.old_path,
        folder: change.folder,
        summary: None,
    }
}
