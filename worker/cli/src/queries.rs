//! Requests to the API that several commands share.

use abide_api::{GetReviewRequest, GetReviewResponse, GetRunRequest};
use abide_proto::{review::ChangeSet, run::Run};
use anyhow::Result;

use crate::{connection::Api, globals::Globals};

pub async fn fetch_run(api: &mut Api, globals: &Globals, run: String) -> Result<Run> {
    Ok(api
        .get_run(GetRunRequest { org: globals.org.clone(), run })
        .await?
        .into_inner()
        .run
        .unwrap_or_default()
        .try_into()?)
}

pub async fn fetch_change_set(globals: &Globals, api: &mut Api, run: &str, without_diffs: bool) -> Result<ChangeSet> {
    let request = GetReviewRequest { org: globals.org.clone(), run: run.into(), without_diffs, ..Default::default() };
    Ok(GetReviewResponse::collect(api.get_review(request).await?.into_inner()).await?)
}
