//! The one check that every call passes: whose token it is, what that may do, and in which organisation.

mod reach;

use abide_api::*;
use abide_documents::DEFAULT_ORG;
use abide_peers::PeerRequest;
use abide_proto::{
    access::{Permission, Permission::*},
    message::clip,
};
use abide_store::SignInSecret;
use abide_telemetry::{Span, metrics::API_CALLS};
use tonic::{Code, Request, Response, Status};

use super::{
    Api, Result,
    bearer::{Bearer, LONGEST_SUBJECT, Principal, without_cause},
    status,
};

const LONGEST_ORG: usize = 256;

impl Bearer {
    fn admit<R: AuthorizedRequest>(&self, request: &mut R) -> Result<(), Status> {
        self.require_org(request.org())?;
        match (&self.principal, R::NEEDS) {
            (_, AccessRequirement::SignIn(passes)) => match &self.sign_in {
                Some((_, pass)) if passes.contains(pass) => Ok(()),
                _ => Err(Status::permission_denied(format!("{} is for the console's own tokens", R::RPC))),
            },
            (Principal::Owner, _) | (_, AccessRequirement::AnyToken) => Ok(()),
            // The table in `reach.rs` decides.
            (Principal::EndUser { .. }, _) => Ok(()),
            (Principal::Run { run, .. }, _) => {
                let named = request
                    .run()
                    .filter(|named| !named.is_empty() && run.to_string().starts_with(&named.to_lowercase()));
                named
                    .map(|named| *named = run.to_string())
                    .ok_or(Status::permission_denied("a run's token can only read that run, and send it events"))
            }
            (_, AccessRequirement::Owner) => Err(Status::permission_denied(format!(
                "{} is for all organisations; run it on a worker's own machine",
                R::RPC
            ))),
            (_, AccessRequirement::OneOf(any)) if any.iter().any(|wanted| self.may(*wanted)) => Ok(()),
            (_, AccessRequirement::OneOf(any)) => self.require(any[0], R::RPC),
        }
    }
}

/// What a token needs in order to make a call.
#[derive(Clone, Copy)]
pub enum AccessRequirement {
    AnyToken,
    OneOf(&'static [Permission]),
    Owner,
    SignIn(&'static [SignInSecret]),
}

/// The access rule of one RPC, implemented for its request.
pub trait AuthorizedRequest: Send + 'static {
    const RPC: &str;
    const NEEDS: AccessRequirement;

    fn org(&mut self) -> &mut String;

    /// Returns the field that names the run, if that run's own token is enough for the call.
    fn run(&mut self) -> Option<&mut String> {
        None
    }

    /// Returns what the call is about, if it is audited. The text holds names and ids, and no value.
    fn subject(&self) -> Option<String> {
        None
    }
}

macro_rules! guards {
    ($($request:ident: $needs:expr $(, or its $run:ident)? $(, audits |$it:pat_param| $subject:expr)?;)*) => {$(
        impl AuthorizedRequest for $request {
            const RPC: &str = stringify!($request).split_at(stringify!($request).len() - "Request".len()).0;
            const NEEDS: AccessRequirement = $needs;

            fn org(&mut self) -> &mut String {
                &mut self.org
            }

            $(fn run(&mut self) -> Option<&mut String> {
                Some(&mut self.$run)
            })?

            $(fn subject(&self) -> Option<String> {
                let $it = self;
                $subject.into()
            })?
        }
    )*};
}

const READ: AccessRequirement = AccessRequirement::OneOf(&[Read]);
const RUN: AccessRequirement = AccessRequirement::OneOf(&[Permission::Run]);
const APPROVE: AccessRequirement = AccessRequirement::OneOf(&[Approve]);
const APPLY: AccessRequirement = AccessRequirement::OneOf(&[Apply]);
const ADMIN: AccessRequirement = AccessRequirement::OneOf(&[Admin]);

guards! {
    GetStatusRequest: AccessRequirement::AnyToken;
    ListVariablesRequest: AccessRequirement::OneOf(&[Read, Apply]);

    GetRunRequest: READ, or its run;
    GetTreeRequest: READ, or its run;
    GetGraphRequest: READ, or its run;
    WatchRunRequest: READ, or its run;
    GetArtifactRequest: READ, or its run;
    GetResourcesRequest: READ;
    GetPluginsRequest: READ;
    ListServersRequest: READ;
    GetSpendingRequest: READ;
    ListBudgetsRequest: READ;
    ListRunsRequest: READ;
    ListSessionsRequest: READ;
    GetSessionRequest: READ;
    ListMessagesRequest: READ;
    FindSessionRequest: READ;
    ListSchedulesRequest: READ;
    ListTriggersRequest: READ;
    ListInboxRequest: READ;
    ListOperationsRequest: READ;
    GetQuestionRequest: READ;
    GetReviewRequest: READ;
    GetPatchRequest: READ;
    GetOverwrittenFilesRequest: READ, audits |it| it.run.clone();
    GetHistoryRequest: READ;
    RecordRunRequest: READ;

    StartRunRequest: RUN, audits |it| it.approve_all.then(|| format!("{} with --approve-all", it.name));
    SendEventRequest: RUN, or its run, audits |it| it.run.clone();
    ControlRunRequest: RUN, audits |it| format!("{} {}", it.command, it.run);
    RecoverRunRequest: RUN, audits |it| it.run.clone();
    ControlScheduleRequest: RUN, audits |it| format!("{} {}", it.command, it.name);
    GetRunTokenRequest: RUN, audits |it| it.run.clone();
    TestAgentRequest: RUN;
    TestTriggerRequest: AccessRequirement::OneOf(&[Permission::Run, Apply]);
    KeepPresenceRequest: READ;
    AskAsPeerRequest: READ, audits |it| PeerRequest::from_api(it.ask.clone()).ok()?.control();

    DecideRequest: APPROVE, audits |it| format!("{} {}", it.decision, it.approval);
    AnswerRequest: APPROVE, audits |it| format!("{} {}", if it.decline { "declined" } else { "answered" }, it.question);
    DecideReviewRequest: APPROVE, audits |it| {
        let files = it.files.iter().map(|file| format!("{} {}", file.decision, file.path));
        format!("run {}: {}", it.run, files.chain(it.rest.iter().map(|rest| format!("{rest} the rest"))).collect::<Vec<_>>().join(", "))
    };
    ResolveOperationRequest: APPROVE, audits |it| format!("{} {}", it.operation, if it.happened { "happened" } else { "did not happen" });

    ApplyRequest: APPLY, audits |it| it.files.iter().map(|file| file.name.as_str()).collect::<Vec<_>>().join(", ");
    DeleteResourceRequest: APPLY, audits |it| format!("{} {}", it.kind, it.name);
    ListCollectionsRequest: APPLY;
    ListRecordsRequest: APPLY, audits |it| it.cursor.is_none().then(|| format!("{} {}", it.datastore, it.collection));
    ClearRecordsRequest: APPLY, audits |it| format!("{} {}", it.datastore, it.collection);
    ConnectServerRequest: APPLY, audits |it| it.server.clone();
    BeginLoginRequest: AccessRequirement::OneOf(&[Permission::Run, Apply]), audits |it| it.server.clone();
    FinishLoginRequest: AccessRequirement::OneOf(&[Permission::Run, Apply]);
    BeginRequestedLoginRequest: RUN, audits |it| it.question.clone();
    ListLoginsRequest: READ;
    DeleteLoginRequest: READ, audits |it| format!("{}{}", it.server, if it.user.is_some() { " with --user" } else { "" });
    PushPluginRequest: APPLY, audits |it| (!it.dry_run).then(|| it.name.clone().unwrap_or_default());
    AwaitPushRequest: APPLY;
    DeletePluginRequest: APPLY, audits |it| it.name.clone();

    CreateTokenRequest: ADMIN, audits |it| format!("{}: {}", it.person, it.permissions.join(", "));
    // Only refusals are audited here. An entry for each page view would fill the log, so the handler writes one an hour.
    CreateEndUserTokenRequest: AccessRequirement::OneOf(&[EndUsers]);
    RevokeTokenRequest: ADMIN, audits |it| it.id.clone();
    ListTokensRequest: ADMIN;
    ListAuditRequest: ADMIN;

    CreateSignInRequest: READ;
    RedeemSignInRequest: AccessRequirement::SignIn(&[SignInSecret::Link]), audits |_| "the console".to_owned();
    GetSignInRequest: AccessRequirement::SignIn(&[SignInSecret::Key]);
    EndSignInRequest: AccessRequirement::SignIn(&[SignInSecret::Key]);

    CollectGarbageRequest: AccessRequirement::Owner, audits |it| (!it.dry_run).then(|| it.keep_seconds.map_or("content".into(), |keep| format!("runs older than {keep} s{}", if it.all_orgs { " in all organisations" } else { "" })));
    ForgetRequest: AccessRequirement::OneOf(&[Permission::Forget]), audits |it| it.confirm.then(|| "a customer".to_owned());
    ResealRequest: AccessRequirement::Owner, audits |_| "all secrets".to_owned();
}

/// The service. It has its [`Api`] only through [`Self::guarded`].
pub struct AuthorizingService {
    pub(super) api: Api,
    /// It is None on TCP, and for the console.
    owners_token: Option<String>,
}

impl AuthorizingService {
    pub fn new(api: Api, owners_token: Option<String>) -> Self {
        Self { api, owners_token }
    }

    pub(super) async fn authorized<R: AuthorizedRequest, T, Work: Future<Output = Result<T>>>(
        &self,
        request: Request<R>,
        work: impl FnOnce(Api, R) -> Work,
    ) -> Result<Response<T>, Status> {
        let (metadata, _, request) = request.into_parts();
        let header = |name: &str| metadata.get(name).and_then(|value| value.to_str().ok());
        let answer = async {
            let bearer = self
                .bearer(header("authorization").and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default())
                .await?;
            // Every command of the CLI begins with one.
            let span = if R::RPC == GetStatusRequest::RPC {
                Span::default()
            } else {
                Span::serving(header("traceparent"), &format!("abide.v1.AbideService/{}", R::RPC))
            };
            span.set("rpc.system", "grpc").set("rpc.method", R::RPC);
            let answer = span.instrument(Box::pin(self.audited(bearer, request, work))).await;
            answer.inspect_err(|status| span.fail(format!("{:?}", status.code())))
        };
        let answer = answer.await;
        API_CALLS
            .with_label_values(&[R::RPC, &format!("{:?}", answer.as_ref().map_or_else(Status::code, |_| Code::Ok))])
            .inc();
        answer.map(Response::new).map_err(with_details)
    }

    pub(super) async fn audited<R: AuthorizedRequest, T, Work: Future<Output = Result<T>>>(
        &self,
        bearer: Bearer,
        mut request: R,
        work: impl FnOnce(Api, R) -> Work,
    ) -> Result<T, Status> {
        let store = &self.api.store;
        match request.org() {
            org if org.is_empty() => *org = bearer.org().unwrap_or(DEFAULT_ORG).into(),
            org if org.len() > LONGEST_ORG => {
                return Err(Status::invalid_argument("an organisation's name may have 256 bytes"));
            }
            _ => {}
        }
        // An attempt on another organisation is audited in the caller's own.
        let org = bearer.org().unwrap_or(request.org()).to_owned();
        let is_refused_minting = R::RPC == CreateEndUserTokenRequest::RPC && !bearer.may(EndUsers);
        let subject = if is_refused_minting { Some("a token for an end user".into()) } else { request.subject() };
        let entry = match subject {
            Some(subject) => Some(
                store
                    .audit(&org, &bearer.name, bearer.token(), R::RPC, &clip(subject, LONGEST_SUBJECT))
                    .await
                    .map_err(status)?,
            ),
            None => None,
        };
        let admitted = match bearer.admit(&mut request) {
            Ok(()) => Box::pin(reach::confine(store, &bearer, &org, R::RPC, &mut request)).await,
            denied => denied,
        };
        let answer = match admitted {
            Ok(()) => work(Api { bearer: bearer.clone(), ..self.api.clone() }, request).await.map_err(Status::from),
            Err(denied) => Err(denied),
        };
        let outcome = answer.as_ref().map_or_else(
            |status| if status.code() == Code::PermissionDenied { "denied" } else { "failed" },
            |_| "done",
        );
        if let Some(entry) = entry
            && let Err(error) = store.conclude_audit(entry, outcome, bearer.subject.get().map(String::as_str)).await
        {
            tracing::warn!(%error, entry, "cannot add an outcome to the audit log");
        }
        answer.map_err(|status| bearer.shown_error(status))
    }

    async fn bearer(&self, secret: &str) -> Result<Bearer, Status> {
        let store = &self.api.store;
        let matches_secret = |token: &String| {
            aws_lc_rs::constant_time::verify_slices_are_equal(secret.as_bytes(), token.as_bytes()).is_ok()
        };
        if self.owners_token.as_ref().is_some_and(matches_secret) {
            return Ok(Bearer::owner(self.api.bearer.name.clone()));
        }
        // The caller may be an end user, who is told nothing of the store.
        let bearer = Bearer::of_secret(store, secret).await.map_err(status).map_err(without_cause)?;
        bearer.ok_or(Status::unauthenticated(
            "the worker refused the token; set ABIDE_TOKEN to one from `abide token create` that is still in force",
        ))
    }
}
