//! The conversions of change sets and reviews.

use abide_proto::review;
use tonic::Status;

use super::UnknownApiValue;
use crate::{self as api, get_review_response::Part};

message!(review::Review => api::Review { run, agent, path, change_sets, files, undecided, conflicts });
message!(review::ChangeSet => api::ChangeSet {
    id, run, state, digest, secrets, ignored, lost, folders, own_edits, overwritten,
} without changes);
message!(review::FolderLosses => api::FolderLosses { lost_files, partly_checked });
message!(review::ShownChange => api::FileChange {
    kind, path, old_path, sha256, old_sha256, mode, old_mode, diff, hidden, protected, shared, folder, digest, decision,
    conflict,
} without summary);

impl api::GetReviewResponse {
    /// Puts a change set together from its stream.
    pub async fn collect(mut parts: tonic::Streaming<Self>) -> Result<review::ChangeSet, Status> {
        let mut set = None;
        let mut changes = Vec::new();
        let internal = |error: UnknownApiValue| Status::internal(error.to_string());
        while let Some(response) = parts.message().await? {
            match response.part {
                Some(Part::ChangeSet(head)) => set = Some(head.try_into().map_err(internal)?),
                Some(Part::Change(change)) => changes.push(change.try_into().map_err(internal)?),
                None => {}
            }
        }
        Ok(review::ChangeSet { changes, ..set.ok_or(Status::internal("the worker ended the stream early"))? })
    }
}
