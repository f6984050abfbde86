//! Begins and finishes logins to servers, and lists and removes a user's own.
//!
//! Whoever begins a login gets a secret, which is in no link. Only a callback that comes with that secret finishes the
//! login. So somebody who is sent the authorization server's address cannot bind their account to the sender.

use std::sync::Arc;

use abide_api::{
    BeginLoginRequest, BeginLoginResponse, BeginRequestedLoginRequest, BeginRequestedLoginResponse, Convert,
    DeleteLoginRequest, FinishLoginRequest, ListLoginsRequest, ListLoginsResponse, OwnLogin, Page,
};
use abide_dispatch::mcp_store::ServerKey;
use abide_documents::{McpServerSpec, OAuth, variables::Variables};
use abide_mask::Mask;
use abide_mcp::{Login, Server};
use abide_proto::{access::Permission, actor::END_USER_PREFIX, caller::Caller, id::Digest, names::slugify};
use abide_rules::plan::Frozen;
use serde::{Deserialize, Serialize};
use tonic::Status;
use url::Url;

use super::{Api, Result, given_values};

const MAX_REASON_CHARS: usize = 500;
const UNKNOWN_LOGIN: &str = "this login has been tried or replaced, or is over 10 minutes old; begin it again";
const OTHER_PERSONS_LOGIN: &str = "this login was begun somewhere else, so no account has been connected. To connect \
                                   your own, begin a login yourself, and finish it in the same browser";

#[derive(Serialize, Deserialize)]
struct PendingLogin {
    login: Login,
    begun_by: String,
    /// The digest of the secret that the beginner has been given.
    secret: Digest,
    /// The server's secrets, which are masked in errors.
    secrets_to_mask: Vec<(String, String)>,
}

/// What a browser brings to the worker's callback.
pub struct BrowserCallback {
    pub org: String,
    pub server: String,
    pub query: String,
    /// The secret from its cookie.
    pub secret: Option<String>,
}

/// Returns the address to which an authorization server sends a browser back.
///
/// Each server has its own, so that one cannot collect a code that another's authorization server has issued.
fn callback_address(worker: &str, server: &ServerKey) -> Result<String, Status> {
    let invalid = || Status::internal("the worker's HTTP address is not a URL");
    let mut address = Url::parse(worker).map_err(|_| invalid())?;
    let segments = ["login", "callback", &server.org, &server.slug];
    address.path_segments_mut().map_err(|()| invalid())?.pop_if_empty().extend(segments);
    Ok(address.into())
}

/// Whether the redirect is the document's, or leads to the machine of whoever logs in.
fn is_safe_redirect(auth: &OAuth, redirect_uri: &str) -> bool {
    let is_loopback = |url: Url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"));
    auth.redirect_uri.as_deref() == Some(redirect_uri) || Url::parse(redirect_uri).is_ok_and(is_loopback)
}

fn query_parameter(query: &str, name: &str) -> Option<String> {
    url::form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// An end user is not told what has gone wrong between the worker and a server.
fn failure(user: &str, server: &str, why: &str) -> Status {
    if user.starts_with(END_USER_PREFIX) {
        tracing::warn!(server, why, "an end user's login has failed");
        return Status::failed_precondition(format!("cannot log in to `{server}` now"));
    }
    Status::failed_precondition(format!("cannot log in to `{server}`: {why}"))
}

impl Api {
    pub(super) async fn begin_login(&self, request: BeginLoginRequest) -> Result<BeginLoginResponse> {
        let org = request.org.as_str();
        let values = given_values(request.values);
        self.bearer.require_environments(&values.environments)?;
        let (frozen, variables) = self.runs.freeze_server(org, &request.server, values).await?;
        let refuse = |why: &str| failure(&self.bearer.name, &frozen.slug, why);
        match &frozen.spec.auth {
            Some(auth) if auth.per_user && !is_safe_redirect(auth, &request.redirect_uri) => {
                return Err(refuse("the redirect has to be on loopback, or else `auth.redirect_uri`").into());
            }
            Some(auth) if auth.per_user => {}
            _ => self.bearer.require(Permission::Apply, "a login that the whole organisation shares")?,
        }
        if frozen.spec.toolset.is_some() && frozen.spec.auth.is_none() {
            return Err(refuse("this toolset has no `auth`").into());
        }
        let missing = frozen.spec.missing(&variables.servers[&frozen.slug]).join(", ");
        if !missing.is_empty() && frozen.spec.http.is_some() {
            return Err(
                refuse(&format!("it needs {missing}; export what is missing, or pass `--env KEY=VALUE`")).into()
            );
        }
        self.begin_at(org, &frozen, &variables, &Caller::anonymous(), &request.redirect_uri).await
    }

    /// Uses the server's settings and variables as the waiting run has them.
    pub(super) async fn begin_requested_login(
        &self,
        request: BeginRequestedLoginRequest,
    ) -> Result<BeginRequestedLoginResponse> {
        let question = self.store.find_question(&request.org, &request.question).await?;
        if question.login_user() != Some(&self.bearer.name) {
            return Err(Status::permission_denied("this link does not ask you for a login").into());
        }
        let is_over = || Status::failed_precondition("the run no longer waits for this login");
        if self.store.answer_to(question.id).await?.is_some() {
            return Err(is_over().into());
        }
        let run = match self.store.run_context(question.run).await {
            Err(abide_store::Error::Stopped) => return Err(is_over().into()),
            run => run?,
        };
        let frozen = run.run_spec.servers.get(&question.server).filter(|server| server.spec.has_per_user_logins());
        let frozen = frozen.ok_or_else(is_over)?;
        let worker = self.worker.http_address().ok_or(Status::failed_precondition("this worker serves no HTTP"))?;
        let server = ServerKey { org: run.org, slug: question.server };
        let redirect_uri = callback_address(&worker, &server)?;
        let begun = self.begin_at(&server.org, frozen, &run.variables, &run.caller, &redirect_uri).await?;
        Ok(BeginRequestedLoginResponse {
            secret: begun.login,
            authorization_url: begun.authorization_url.unwrap_or_default(),
            org: server.org,
            server: server.slug,
        })
    }

    async fn begin_at(
        &self,
        org: &str,
        frozen: &Frozen<McpServerSpec>,
        variables: &Variables,
        caller: &Caller,
        redirect_uri: &str,
    ) -> Result<BeginLoginResponse> {
        let person = &self.bearer.name;
        let values = &variables.servers[&frozen.slug];
        let mask = variables.mask(&self.runs.providers.values);
        let refuse = |why: &str| failure(person, &frozen.slug, &mask.excerpt(why, MAX_REASON_CHARS));
        let server = Server::new(&self.store, org, frozen, values, caller).with_login_user(Some(person));
        let begun = Box::pin(Login::begin(&server, redirect_uri, person)).await;
        let Some(login) = begun.map_err(|why| refuse(&why))? else { return Ok(BeginLoginResponse::default()) };
        if !["http://", "https://"].iter().any(|scheme| login.authorization_url.starts_with(scheme)) {
            return Err(refuse("its login page is not a web address").into());
        }

        let secret = uuid::Uuid::new_v4().to_string();
        let secrets_of_server = variables.secrets().filter(|(name, _)| values.contains_key(*name));
        let pending = PendingLogin {
            login,
            begun_by: person.clone(),
            secret: Digest::of_bytes(secret.as_bytes()),
            secrets_to_mask: secrets_of_server.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
        };
        self.store.save_pending_login(&server.key, person, pending.login.state(), &pending).await?;
        Ok(BeginLoginResponse { login: secret, authorization_url: Some(pending.login.authorization_url) })
    }

    pub(super) async fn finish_login(&self, request: FinishLoginRequest) -> Result<()> {
        let query = request.callback_url.split_once('?').unwrap_or_default().1;
        let pending = self.take_login(query, Some(&request.login)).await?;
        if pending.begun_by != self.bearer.name || pending.login.key.server.org != request.org {
            return Err(Status::permission_denied(OTHER_PERSONS_LOGIN).into());
        }
        Ok(self.exchange_code(pending, query).await?)
    }

    /// This needs no token, since the cookie's secret was given only to a browser that had one.
    pub async fn finish_login_in_browser(&self, callback: BrowserCallback) -> Result<(), Status> {
        let pending = self.take_login(&callback.query, callback.secret.as_deref()).await?;
        let server = ServerKey { org: callback.org, slug: callback.server };
        if pending.login.key.server != server || pending.login.key.owner.user().is_none() {
            return Err(Status::permission_denied(OTHER_PERSONS_LOGIN));
        }
        if query_parameter(&callback.query, "error").is_some() {
            return Err(Status::failed_precondition(format!("the login to `{}` was not granted", server.slug)));
        }
        let entry = self.store.audit(&server.org, &pending.begun_by, None, "FinishLogin", &server.slug).await;
        let entry = entry.map_err(super::status)?;
        let finished = self.exchange_code(pending, &callback.query).await;
        let outcome = if finished.is_ok() { "done" } else { "failed" };
        self.store.conclude_audit(entry, outcome, None).await.map_err(super::status)?;
        finished
    }

    /// A wrong secret also ends the login, so that its code is of no use to whoever has the right one.
    async fn take_login(&self, query: &str, secret: Option<&str>) -> Result<PendingLogin> {
        let state = query_parameter(query, "state").ok_or(Status::invalid_argument("the callback has no `state`"))?;
        let pending: PendingLogin =
            self.store.take_pending_login(&state).await?.ok_or(Status::not_found(UNKNOWN_LOGIN))?;
        if secret.is_none_or(|secret| Digest::of_bytes(secret.as_bytes()) != pending.secret) {
            return Err(Status::permission_denied(OTHER_PERSONS_LOGIN).into());
        }
        Ok(pending)
    }

    async fn exchange_code(&self, pending: PendingLogin, query: &str) -> Result<(), Status> {
        let PendingLogin { login, begun_by, secrets_to_mask, .. } = pending;
        let server = login.key.server.slug.clone();
        let callback_url = format!("{}?{query}", login.redirect_uri.split('?').next().unwrap_or_default());
        let finished = Box::pin(login.finish(Arc::new(self.store.clone()), &callback_url, &begun_by)).await;
        let mask = Mask::new(secrets_to_mask.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        finished.map_err(|why| failure(&begun_by, &server, &mask.excerpt(&why, MAX_REASON_CHARS)))
    }

    pub(super) async fn list_logins(&self, request: ListLoginsRequest) -> Result<ListLoginsResponse> {
        let page = Page::<String>::read("logins", request.limit, request.cursor.as_deref())?;
        let all = self.store.own_logins(&request.org, self.owner_of_logins(request.user.as_deref())?).await?;
        let (logins, next_cursor) = page.select(all, |login| login.server.clone());
        Ok(ListLoginsResponse { logins: logins.into_iter().map(own_login).collect(), next_cursor })
    }

    pub(super) async fn delete_login(&self, request: DeleteLoginRequest) -> Result<()> {
        let user = self.owner_of_logins(request.user.as_deref())?;
        let server = ServerKey { org: request.org.clone(), slug: slugify(&request.server) };
        if !self.store.remove_own_login(&server, user).await? {
            return Err(Status::not_found(format!("{user} has no login of their own to `{}`", server.slug)).into());
        }
        Ok(())
    }

    fn owner_of_logins<'a>(&'a self, named: Option<&'a str>) -> Result<&'a str, Status> {
        let user = named.unwrap_or(&self.bearer.name);
        if user != self.bearer.name {
            self.bearer.require(Permission::Admin, "reaching somebody else's logins")?;
        }
        Ok(user)
    }
}

fn own_login(login: abide_store::OwnLogin) -> OwnLogin {
    OwnLogin { server: login.server, logged_in_at: login.logged_in_at.into_api() }
}
