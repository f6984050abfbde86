//! Streams the versions of files that a run or its review has overwritten.

use abide_api::{
    GetOverwrittenFilesRequest, GetOverwrittenFilesResponse,
    get_overwritten_files_response::{File, Part},
};
use abide_proto::{
    access::Permission,
    review::{SavedFile, SnapshotFile},
    wording::short,
};
use abide_workspace::saved_files;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio_util::io::ReaderStream;
use tonic::Status;

use crate::{Api, HandlerError, Result};

const PIECE_BYTES: usize = 1 << 20;

impl Api {
    pub(crate) async fn overwritten_files(
        &self,
        request: GetOverwrittenFilesRequest,
    ) -> Result<BoxStream<'static, Result<GetOverwrittenFilesResponse, Status>>> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        self.runs.complete_snapshot(run).await?;
        let (changes, set) = self.runs.changes(run).await?;
        let mut files = saved_files::list(&self.store, run, &changes, set.as_ref()).await?;
        if let Some(unknown) = request.paths.iter().find(|path| !files.iter().any(|file| is_under(file, path))) {
            return Err(Status::not_found(format!("run {} has kept no version of `{unknown}`", short(run))).into());
        }
        files.retain(|file| request.paths.is_empty() || request.paths.iter().any(|path| is_under(file, path)));

        let may_read_secrets = self.bearer.may(Permission::Admin);
        let store = self.store.clone();
        let parts = async_stream::try_stream! {
            for SavedFile { path, leaf } in files {
                let (mode, link_target) = match &leaf {
                    SnapshotFile::File { mode, .. } => (*mode, None),
                    SnapshotFile::Encrypted { mode, .. } if may_read_secrets => (*mode, None),
                    SnapshotFile::Link { target } => (0o777, Some(target.clone())),
                    SnapshotFile::Encrypted { .. } | SnapshotFile::Secret { .. } => {
                        yield Part::Withheld(path);
                        continue;
                    }
                };
                let content = saved_files::content(&store, &request.org, leaf).await;
                let content = content.map_err(|error| Status::from(HandlerError::from(abide_runs::Error::from(error))))?;
                yield Part::File(File { path, mode, link_target });
                let mut pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(content), PIECE_BYTES);
                while let Some(piece) = pieces.next().await {
                    let piece = piece.map_err(Status::from)?;
                    yield Part::Piece(piece.into());
                }
            }
        };
        Ok(parts.map_ok(|part| GetOverwrittenFilesResponse { part: Some(part) }).boxed())
    }
}

/// Whether it is a version of this file, or of a file in this folder.
fn is_under(file: &SavedFile, given: &str) -> bool {
    let given = given.trim_start_matches("./").trim_end_matches('/');
    let rest = file.path.strip_prefix(given);
    given == "." || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || rest.starts_with(".~"))
}
