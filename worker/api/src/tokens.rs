//! Makes and lists the tokens of staff, of end users and of runs.

use std::{collections::BTreeSet, time::Duration};

use abide_api::{
    CreateEndUserTokenRequest, CreateEndUserTokenResponse, CreateTokenRequest, CreateTokenResponse, GetRunTokenRequest,
    ListTokensRequest, ListTokensResponse, Page,
};
use abide_proto::{names::slugify, run_limits::SpendingCap};
use abide_rules::tokens as rules;
use abide_store::NewToken;
use jiff::Timestamp;
use tonic::Status;

use super::{Api, Result, duration, parse};

impl Api {
    pub(super) async fn create_token(&self, request: CreateTokenRequest) -> Result<CreateTokenResponse> {
        let CreateTokenRequest { org, person, email, permissions, lifetime_seconds, groups, agents, environments } =
            request;
        let permissions =
            permissions.iter().map(|name| parse("permission", name)).collect::<Result<BTreeSet<_>, _>>()?;
        rules::check_new_token(&person, email.as_deref(), &permissions).map_err(Status::invalid_argument)?;
        rules::check_names("groups", &groups).map_err(Status::invalid_argument)?;
        if !agents.is_empty() || !environments.is_empty() {
            rules::check_limits_can_hold(&permissions).map_err(Status::invalid_argument)?;
        }
        let grant = NewToken {
            org,
            person,
            email,
            permissions,
            groups: groups.iter().map(|group| group.strip_prefix("group:").unwrap_or(group).into()).collect(),
            agents: slugs("agents", &agents)?,
            environments: slugs("environments", &environments)?,
            lifetime: lifetime_seconds.map(duration),
            by: self.bearer.name.clone(),
            ..NewToken::default()
        };
        let (token, secret) = self.store.create_token(grant).await?;
        let mut subject = format!("{} for {}: {}", token.id, token.person, serde_json::json!(token.permissions));
        for (what, names) in [("groups", groups), ("agents", agents), ("environments", environments)] {
            if !names.is_empty() {
                subject += &format!("; {what} {}", names.join(", "));
            }
        }
        self.bearer.set_audit_subject(subject);
        Ok(CreateTokenResponse { secret, token: Some(token.into()) })
    }

    /// The new token reaches no more than the caller's own, and ends with it.
    pub(super) async fn create_end_user_token(
        &self,
        request: CreateEndUserTokenRequest,
    ) -> Result<CreateEndUserTokenResponse> {
        let CreateEndUserTokenRequest { org, end_user, agents, environments, metadata, budget, lifetime_seconds } =
            request;
        rules::check_end_user_token(&end_user, &agents, &metadata).map_err(Status::invalid_argument)?;
        if metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > abide_runs::MAX_METADATA_BYTES {
            return Err(Status::invalid_argument("a token's metadata may have at most 16 KiB").into());
        }
        let budget = budget.map(SpendingCap::try_from).transpose().map_err(|error| error.in_request("budget"))?;
        if let Some(fault) = budget.and_then(SpendingCap::fault) {
            return Err(Status::invalid_argument(fault).into());
        }
        let lifetime =
            rules::end_user_lifetime(lifetime_seconds.map(Duration::from_secs)).map_err(Status::invalid_argument)?;
        let grant = NewToken {
            org,
            person: end_user,
            end_user: true,
            agents: slugs("agents", &agents)?,
            environments: slugs("environments", &environments)?,
            metadata,
            budget,
            lifetime: Some(lifetime),
            by: self.bearer.name.clone(),
            made_with: self.bearer.token().map(Into::into),
            ..NewToken::default()
        };
        self.bearer.require_agents(&agents)?;
        self.bearer.require_environments(&environments)?;
        self.store.audit_end_user_tokens(&grant.org, &grant.by, self.bearer.token()).await?;
        let (token, secret) = self.store.create_token(grant).await?;
        Ok(CreateEndUserTokenResponse { secret, token: Some(token.into()) })
    }

    pub(super) async fn list_tokens(&self, request: ListTokensRequest) -> Result<ListTokensResponse> {
        let page = Page::<(Timestamp, String)>::read("tokens", request.limit, request.cursor.as_deref())?;
        let tokens = self.store.token_page(&request.org, page.after.clone(), page.fetch_limit()).await?;
        let (tokens, next_cursor) = page.cut(tokens, |token| (token.created_at, token.id.clone()));
        Ok(ListTokensResponse { tokens: tokens.into_iter().map(Into::into).collect(), next_cursor })
    }

    pub(super) async fn run_token(&self, request: GetRunTokenRequest) -> Result<String> {
        let run = self.store.find_run(&request.org, &request.run).await?;
        self.require_control(&request.org, run, "getting the token of").await?;
        self.require_environments_of(run).await?;
        if self.store.run(run).await?.state.is_final() {
            return Err(Status::failed_precondition(format!("run {run} has ended, and its token with it")).into());
        }
        Ok(self.store.run_token(run, self.bearer.token()).await?)
    }
}

fn slugs<Slugs: FromIterator<String>>(what: &str, names: &[String]) -> Result<Slugs, Status> {
    let slugs: Vec<String> = names.iter().map(|name| slugify(name)).collect();
    rules::check_names(what, &slugs).map_err(Status::invalid_argument)?;
    Ok(slugs.into_iter().collect())
}
