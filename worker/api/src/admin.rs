//! Creates tokens, pages through the audit log, and collects the store's garbage.

use std::{sync::OnceLock, time::Duration};

use abide_api::*;
use abide_proto::access::GarbageReport;
use abide_rules::tokens::check_new_token;
use abide_store::{NewToken, SweepOptions};
use tonic::Status;

use super::{Api, Result, page_size, parse};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

fn duration(seconds: u64) -> Duration {
    Duration::from_secs(seconds).min(CENTURY)
}

impl Api {
    pub(super) async fn create_token(&self, request: CreateTokenRequest) -> Result<CreateTokenResponse> {
        let CreateTokenRequest { org, person, email, permissions, lifetime_seconds } = request;
        check_new_token(&person, email.as_deref(), &permissions).map_err(Status::invalid_argument)?;
        let permissions = permissions.iter().map(|name| parse("permission", name)).collect::<Result<_, _>>()?;
        let grant = NewToken {
            org,
            person,
            email,
            permissions,
            lifetime: lifetime_seconds.map(duration),
            by: self.bearer.name.clone(),
        };
        let (token, secret) = self.store.create_token(grant).await?;
        self.bearer.set_audit_subject(format!("{} for {}: {}", token.id, token.person, to_json(&token.permissions)));
        Ok(CreateTokenResponse { secret, token_json: to_json(&token) })
    }

    pub(super) async fn run_token(&self, request: GetRunTokenRequest) -> Result<String> {
        let run = self.store.find_run(&request.org, &request.run).await?;
        if self.store.run(run).await?.state.is_final() {
            return Err(Status::failed_precondition(format!("run {run} has ended, and its token with it")).into());
        }
        Ok(self.store.run_token(run, self.bearer.token()).await?)
    }

    pub(super) async fn audit_page(&self, request: ListAuditRequest) -> Result<Vec<String>> {
        Ok(self
            .store
            .audit_log(&request.org, request.before, page_size(request.limit)?)
            .await?
            .iter()
            .map(to_json)
            .collect())
    }

    pub(super) async fn collect_garbage(&self, request: CollectGarbageRequest) -> Result<String> {
        let sweep = SweepOptions {
            org: if request.all_orgs { None } else { Some(request.org) },
            keep: request.keep_seconds.map(duration),
            grace: duration(request.grace_seconds),
            dry_run: request.dry_run,
        };
        // After one error Temporal is not asked again, since each request to one that hangs takes seconds.
        let error = &OnceLock::new();
        let may_be_open = |workflow| async move {
            error.get().is_some()
                || self.temporal.is_workflow_open(workflow).await.unwrap_or_else(|status| {
                    error.get_or_init(|| status.message().to_owned());
                    true
                })
        };
        let swept = self.store.sweep(sweep, may_be_open).await?;
        Ok(to_json(&GarbageReport { temporal_error: error.get().cloned(), ..swept }))
    }
}
