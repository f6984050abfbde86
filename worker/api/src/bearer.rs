//! Whose token a call has, and what that token may do.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use abide_documents::Kind;
use abide_proto::{
    access::{Permission, Token},
    actor::{END_USER_PREFIX, end_user_name},
    id::RunId,
    message::clip,
    names::slugify,
};
use abide_rules::tokens::first_outside;
use abide_store::{Reach, SignIn, SignInSecret, Store};
use tonic::{Code, Status};

pub(crate) const LONGEST_SUBJECT: usize = 4000;

/// Whoever has made a call.
#[derive(Clone)]
pub struct Bearer {
    /// This is the name in decisions, sessions and the audit log.
    pub name: String,
    pub(crate) principal: Principal,
    /// The stored token, which has the groups and the limits. A sign-in has that of the token that made it.
    grant: Option<Arc<Token>>,
    /// It is set for a call from the console.
    pub sign_in: Option<(SignIn, SignInSecret)>,
    /// What the call has turned out to be about, for the audit log.
    pub(crate) subject: Arc<OnceLock<String>>,
}

#[derive(Clone)]
pub(crate) enum Principal {
    /// The owner has the home's own token, and so may do everything everywhere.
    Owner,
    Person {
        token: String,
        org: String,
        permissions: BTreeSet<Permission>,
    },
    /// An end user has no permission, and can make only the calls that `reach.rs` opens to them.
    EndUser {
        token: String,
        org: String,
    },
    /// A run's own token. `token` is the id of the token that asked for it, and is empty for the owner.
    Run {
        run: RunId,
        org: String,
        token: String,
    },
}

impl Bearer {
    pub fn owner(name: String) -> Self {
        Self::new(name, Principal::Owner)
    }

    /// The caller has checked that the token is in force.
    pub fn of_token(token: Token) -> Self {
        let id = token.id.clone();
        let org = token.org.clone();
        let bearer = if token.end_user {
            Self::new(end_user_name(&token.person), Principal::EndUser { token: id, org })
        } else {
            let name = token.email.as_ref().unwrap_or(&token.person).clone();
            Self::new(name, Principal::Person { token: id, org, permissions: token.permissions.clone() })
        };
        Self { grant: Some(Arc::new(token)), ..bearer }
    }

    /// Returns None unless the secret is that of a sign-in, a run or a stored token, and is in force.
    pub(crate) async fn of_secret(store: &Store, secret: &str) -> abide_store::Result<Option<Self>> {
        if let Some((sign_in, pass)) = store.sign_in_of(secret).await? {
            let SignIn { org, person, token, permissions, .. } = sign_in.clone();
            let grant = if token.is_empty() { None } else { Some(Arc::new(store.token_by_id(&org, &token).await?)) };
            let permissions = match pass {
                SignInSecret::Link => BTreeSet::new(),
                SignInSecret::Key => permissions,
            };
            let bearer = Self::new(person, Principal::Person { token, org, permissions });
            return Ok(Some(Self { grant, sign_in: Some((sign_in, pass)), ..bearer }));
        }
        if let Some((run, org, token)) = store.run_of_token(secret).await? {
            return Ok(Some(Self::new(format!("run {run}"), Principal::Run { run, org, token })));
        }
        // An earlier release let a member of staff have a name that now means an end user.
        let is_ambiguous = |bearer: &Self| bearer.end_user().is_none() && bearer.name.starts_with(END_USER_PREFIX);
        Ok(store.token(secret).await?.map(Self::of_token).filter(|bearer| !is_ambiguous(bearer)))
    }

    fn new(name: String, principal: Principal) -> Self {
        Self { name, principal, grant: None, sign_in: None, subject: Arc::default() }
    }

    /// Returns the token, if it is an end user's.
    pub fn end_user(&self) -> Option<&Token> {
        self.grant.as_deref().filter(|token| token.end_user)
    }

    pub fn groups(&self) -> BTreeSet<String> {
        self.grant.as_ref().map(|token| token.groups.clone()).unwrap_or_default()
    }

    /// Returns the runs that the token can see. Every list has to be narrowed by this.
    pub fn reach(&self) -> Reach {
        let agents = self.grant.as_ref().map(|token| token.agents.clone());
        Reach { owner: self.end_user().map(|_| self.name.clone()), agents: agents.filter(|agents| !agents.is_empty()) }
    }

    pub fn require_agents(&self, names: &[String]) -> Result<(), Status> {
        match first_outside(self.grant.iter().flat_map(|token| &token.agents), names) {
            Some(name) => Err(Status::permission_denied(format!("this token is not for the agent `{name}`"))),
            None => Ok(()),
        }
    }

    /// An end user's token always has a limit: if it lists no environment, it is for none.
    pub fn has_environment_limit(&self) -> bool {
        self.grant.as_ref().is_some_and(|token| token.end_user || !token.environments.is_empty())
    }

    pub fn require_environments(&self, names: &[String]) -> Result<(), Status> {
        if let Some(token) = self.end_user()
            && !names.iter().all(|name| token.environments.contains(&slugify(name)))
        {
            return Err(Status::permission_denied(
                "this session has an environment that the token lacks; begin a new one",
            ));
        }
        match first_outside(self.grant.iter().flat_map(|token| &token.environments), names) {
            Some(name) => Err(Status::permission_denied(format!("this token is not for the environment `{name}`"))),
            None => Ok(()),
        }
    }

    /// A token that is limited to agents sees only their documents.
    pub fn sees_document(&self, kind: Kind, slug: &str) -> bool {
        let slug = [slug.to_owned()];
        match kind {
            Kind::Agent | Kind::Workflow => self.require_agents(&slug).is_ok(),
            _ if self.reach().is_limited() => false,
            Kind::Environment => self.require_environments(&slug).is_ok(),
            _ => true,
        }
    }

    pub fn may(&self, wanted: Permission) -> bool {
        match &self.principal {
            Principal::Owner => true,
            Principal::Person { permissions, .. } => permissions.iter().any(|held| held.includes(wanted)),
            Principal::EndUser { .. } | Principal::Run { .. } => false,
        }
    }

    /// `what` completes "… needs the permission".
    pub fn require(&self, wanted: Permission, what: &str) -> Result<(), Status> {
        self.may(wanted).then_some(()).ok_or_else(|| {
            Status::permission_denied(format!("{what} needs the permission `{wanted}`, which this token lacks"))
        })
    }

    pub fn require_org(&self, org: &str) -> Result<(), Status> {
        match self.org() {
            Some(own) if own != org => {
                Err(Status::permission_denied(format!("this token is for the organisation `{own}`, and no other")))
            }
            _ => Ok(()),
        }
    }

    /// An end user is told only what is wrong with their request, and not what has gone wrong behind it.
    pub fn shown_error(&self, status: Status) -> Status {
        if self.end_user().is_some() { without_cause(status) } else { status }
    }

    /// Replaces the subject in the call's audit entry by a more exact one.
    pub fn set_audit_subject(&self, subject: String) {
        self.subject.get_or_init(|| clip(subject, LONGEST_SUBJECT));
    }

    /// Returns the token's id, or None for the owner.
    pub fn token(&self) -> Option<&str> {
        match &self.principal {
            Principal::Owner => None,
            Principal::Person { token, .. } | Principal::EndUser { token, .. } | Principal::Run { token, .. } => {
                Some(token.as_str()).filter(|token| !token.is_empty())
            }
        }
    }

    /// Whether the token or the sign-in is no longer in force. A long call asks this from time to time.
    pub async fn has_expired(&self, store: &Store) -> abide_store::Result<bool> {
        match (&self.sign_in, self.token()) {
            (Some((sign_in, pass)), _) => Ok(store.sign_in(&sign_in.id, *pass).await?.is_none()),
            (None, Some(token)) => store.is_revoked_or_expired(token).await,
            (None, None) => Ok(false),
        }
    }

    pub(crate) fn org(&self) -> Option<&str> {
        match &self.principal {
            Principal::Owner => None,
            Principal::Person { org, .. } | Principal::EndUser { org, .. } | Principal::Run { org, .. } => Some(org),
        }
    }
}

/// Keeps the code, and logs a message that could name other people, documents or addresses.
pub(crate) fn without_cause(status: Status) -> Status {
    let message = match status.code() {
        Code::InvalidArgument
        | Code::NotFound
        | Code::AlreadyExists
        | Code::PermissionDenied
        | Code::Unauthenticated => {
            return status;
        }
        Code::FailedPrecondition => "this cannot be done now",
        Code::ResourceExhausted => "a usage limit has been reached; try again later",
        Code::Unavailable | Code::Aborted => "the worker cannot serve this now; try again",
        _ => "something has gone wrong in the worker",
    };
    tracing::warn!(code = ?status.code(), cause = status.message(), "a call has failed, and its caller is not told why");
    Status::new(status.code(), message)
}
