//! The gRPC service. It answers from the store, and leaves Temporal to the outbox.

mod apply;
mod documents;
mod inbox;
mod launcher;
mod plugins;
mod recording;
mod review;
mod schedules;
mod servers;
mod setting;
mod start;
mod watch;

use std::{str::FromStr, sync::Arc};

use abide_proto::{
    api::{
        abide_service_server::{AbideService, AbideServiceServer},
        *,
    },
    document::{DEFAULT_ORG, Kind, Notify},
    run::RunState,
    variables,
};
use abide_store::{RunFilter, Store};
use futures::{StreamExt, stream::BoxStream};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, service::interceptor::InterceptedService};

use crate::{
    history,
    local::{dev_server::DevServer, home::Home},
    serve::Temporal,
};

#[derive(Clone)]
pub struct Api {
    pub store: Store,
    pub temporal: Temporal,
    pub home: Home,
    /// Who holds the token.
    pub caller: String,
    pub providers: variables::Providers,
    /// The worker's own, beside each agent's.
    pub notify: Option<Notify>,
    pub allow_commands: bool,
    pub executor: Arc<dyn abide_executor::Executor>,
    pub grounds: abide_workspace::Grounds,
    pub activities: abide_activities::Activities,
    pub logins: Arc<servers::Logins>,
    pub background: bool,
    pub stopping: CancellationToken,
}

/// What `?` makes of a status, and of the store's errors.
enum Refusal {
    Status(Status),
    Store(abide_store::Error),
}

type Result<T, E = Refusal> = std::result::Result<T, E>;

impl From<abide_store::Error> for Refusal {
    fn from(error: abide_store::Error) -> Self {
        Self::Store(error)
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Status(status) => status,
            Refusal::Store(error) => status(error),
        }
    }
}

fn status(error: abide_store::Error) -> Status {
    match error {
        abide_store::Error::NotFound(message) => Status::not_found(message),
        abide_store::Error::Refused(message) => Status::failed_precondition(message),
        other => Status::internal(other.to_string()),
    }
}

fn parse<T: FromStr>(what: &str, text: &str) -> Result<T, Status> {
    text.parse().map_err(|_| Status::invalid_argument(format!("`{text}` is not a {what}")))
}

fn kind(text: &str) -> Result<Kind, Status> {
    text.parse().map_err(Status::invalid_argument)
}

fn org(given: &str) -> &str {
    if given.is_empty() { DEFAULT_ORG } else { given }
}

impl Api {
    fn unreachable(&self, cause: &Status) -> Status {
        Status::aborted(format!("cannot read from Temporal at {}: {}", self.temporal.address, cause.message()))
    }

    pub async fn serve(self, listener: UnixListener, token: String) -> anyhow::Result<()> {
        let expected = format!("Bearer {token}");
        let authenticate = move |request: Request<()>| {
            let given = request.metadata().get("authorization").map(|value| value.as_bytes()).unwrap_or_default();
            match aws_lc_rs::constant_time::verify_slices_are_equal(given, expected.as_bytes()) {
                Ok(()) => Ok(request),
                Err(_) => Err(Status::unauthenticated(
                    "the worker refused the token; ABIDE_TOKEN must be what keys/api.token holds in its home",
                )),
            }
        };
        let service = AbideServiceServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let service = InterceptedService::new(service, authenticate);
        Ok(tonic::transport::Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)).await?)
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl AbideService for Api {
    type WatchRunStream = BoxStream<'static, Result<WatchRunResponse, Status>>;
    type GetReviewStream = BoxStream<'static, Result<GetReviewResponse, Status>>;
    type GetArtifactStream = BoxStream<'static, Result<GetArtifactResponse, Status>>;
    type GetHistoryStream = BoxStream<'static, Result<GetHistoryResponse, Status>>;

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<ApplyResponse> {
        Ok(apply::apply(&self.store, request.into_inner(), &self.caller).await?.into())
    }

    async fn get_resources(&self, request: Request<GetResourcesRequest>) -> Reply<GetResourcesResponse> {
        let request = request.into_inner();
        let (org, kind) = (org(&request.org), kind(&request.kind)?);
        let resources = match request.name {
            Some(name) => vec![self.store.resource(org, kind, &name).await.map_err(status)?],
            None => self.store.resources(org, kind).await.map_err(status)?,
        };
        Ok(GetResourcesResponse { documents_json: resources.into_iter().map(apply::as_applied).collect() }.into())
    }

    async fn delete_resource(&self, request: Request<DeleteResourceRequest>) -> Reply<DeleteResourceResponse> {
        let request = request.into_inner();
        let resource =
            self.store.resource(org(&request.org), kind(&request.kind)?, &request.name).await.map_err(status)?;
        self.store.delete_resource(&resource).await.map_err(status)?;
        Ok(DeleteResourceResponse { slug: resource.document.metadata.slug }.into())
    }

    async fn connect_server(&self, request: Request<ConnectServerRequest>) -> Reply<ConnectServerResponse> {
        Ok(ConnectServerResponse { outcome: Some(self.connect(request.into_inner()).await?) }.into())
    }

    async fn begin_login(&self, request: Request<BeginLoginRequest>) -> Reply<BeginLoginResponse> {
        Ok(self.begin(request.into_inner()).await?.into())
    }

    async fn finish_login(&self, request: Request<FinishLoginRequest>) -> Reply<FinishLoginResponse> {
        self.finish(request.into_inner()).await?;
        Ok(FinishLoginResponse {}.into())
    }

    async fn push_plugin(&self, request: Request<PushPluginRequest>) -> Reply<PushPluginResponse> {
        Ok(PushPluginResponse { push: self.begin_push(request.into_inner()).await?.to_string() }.into())
    }

    async fn await_push(&self, request: Request<AwaitPushRequest>) -> Reply<AwaitPushResponse> {
        Ok(AwaitPushResponse { report_json: to_json(&self.pushed(request.into_inner()).await?) }.into())
    }

    async fn get_plugins(&self, request: Request<GetPluginsRequest>) -> Reply<GetPluginsResponse> {
        let (request, mut reports_json) = (request.into_inner(), Vec::new());
        let names = match request.name {
            Some(name) => vec![name],
            None => self.store.plugin_names(org(&request.org)).await.map_err(status)?,
        };
        for name in names {
            reports_json.push(to_json(&self.store.plugin(org(&request.org), &name).await.map_err(status)?.1));
        }
        Ok(GetPluginsResponse { reports_json }.into())
    }

    async fn delete_plugin(&self, request: Request<DeletePluginRequest>) -> Reply<DeletePluginResponse> {
        let request = request.into_inner();
        let report = self.store.delete_plugin(org(&request.org), &request.name).await.map_err(status)?;
        Ok(DeletePluginResponse { report_json: to_json(&report) }.into())
    }

    async fn list_variables(&self, request: Request<ListVariablesRequest>) -> Reply<ListVariablesResponse> {
        let request = request.into_inner();
        let names = documents::variables(
            &self.store,
            org(&request.org),
            kind(&request.kind)?,
            &request.name,
            &self.providers.names,
        )
        .await?;
        Ok(ListVariablesResponse { names }.into())
    }

    async fn start_run(&self, request: Request<StartRunRequest>) -> Reply<StartRunResponse> {
        let run = self.start(request.into_inner()).await?;
        Ok(StartRunResponse { run: Some(self.store.run(run).await.map_err(status)?.into()) }.into())
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        let request = request.into_inner();
        let run = self.store.find_run(org(&request.org), &request.run).await.map_err(status)?;
        Ok(GetRunResponse { run: Some(self.store.run(run).await.map_err(status)?.into()) }.into())
    }

    async fn get_tree(&self, request: Request<GetTreeRequest>) -> Reply<GetTreeResponse> {
        let request = request.into_inner();
        let run = self.store.find_run(org(&request.org), &request.run).await.map_err(status)?;
        Ok(GetTreeResponse { tree_json: to_json(&self.store.tree(run).await.map_err(status)?) }.into())
    }

    async fn send_event(&self, request: Request<SendEventRequest>) -> Reply<SendEventResponse> {
        Ok(SendEventResponse { event_json: to_json(&self.record_event(request.into_inner()).await?) }.into())
    }

    async fn list_schedules(&self, request: Request<ListSchedulesRequest>) -> Reply<ListSchedulesResponse> {
        let schedules = self.timetables(org(&request.get_ref().org)).await?;
        Ok(ListSchedulesResponse { schedules_json: schedules.iter().map(to_json).collect() }.into())
    }

    async fn control_schedule(&self, request: Request<ControlScheduleRequest>) -> Reply<ControlScheduleResponse> {
        let run = self.steer_schedule(request.into_inner()).await?;
        Ok(ControlScheduleResponse { run: run.map(|run| run.to_string()) }.into())
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        let request = request.into_inner();
        if !(1..=1000).contains(&request.limit) {
            return Err(Status::invalid_argument("the limit must be from 1 to 1000"));
        }
        let session = match &request.session {
            Some(prefix) => Some(self.store.find_session(org(&request.org), prefix).await.map_err(status)?),
            None => None,
        };
        let state = request.state.as_deref().map(|state| parse::<RunState>("state", state)).transpose()?;
        let runs = self
            .store
            .runs(org(&request.org), RunFilter { state, session, children: request.children, limit: request.limit })
            .await
            .map_err(status)?;
        Ok(ListRunsResponse { runs: runs.into_iter().map(Into::into).collect() }.into())
    }

    async fn watch_run(&self, request: Request<WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        Ok(watch::watch(self.clone(), request.into_inner()).await?.into())
    }

    async fn control_run(&self, request: Request<ControlRunRequest>) -> Reply<ControlRunResponse> {
        let ControlRunRequest { org: given, run, command, message } = request.into_inner();
        let (store, by) = (&self.store, &self.caller);
        let run = store.find_run(org(&given), &run).await.map_err(status)?;
        let done = match command.as_str() {
            "pause" => store.pause(run, by).await,
            "resume" => store.resume(run, by).await,
            "cancel" => store.cancel(run, by).await,
            "terminate" => store.terminate(run, by).await,
            "steer" if message.trim().is_empty() || message.len() > start::MAX_MESSAGE_BYTES => {
                return Err(Status::invalid_argument("the message must hold some text, and at most 4 MiB"));
            }
            "steer" => match store.brief(run).await {
                Ok(brief) => store.steer(run, brief.variables.mask(&self.providers.values).text(&message), by).await,
                Err(abide_store::Error::Stopped) => {
                    Err(abide_store::Error::Refused(format!("run {run} has already ended")))
                }
                Err(error) => Err(error),
            },
            _ => return Err(Status::invalid_argument("the command must be pause, resume, steer, cancel or terminate")),
        };
        done.map_err(status)?;
        Ok(ControlRunResponse { run: Some(store.run(run).await.map_err(status)?.into()) }.into())
    }

    async fn recover_run(&self, request: Request<RecoverRunRequest>) -> Reply<RecoverRunResponse> {
        let run = self.recover(request.into_inner()).await?;
        Ok(RecoverRunResponse { run: Some(self.store.run(run).await.map_err(status)?.into()) }.into())
    }

    async fn record_run(&self, request: Request<RecordRunRequest>) -> Reply<RecordRunResponse> {
        let request = request.into_inner();
        let run = self.store.find_run(org(&request.org), &request.run).await.map_err(status)?;
        Ok(RecordRunResponse { recording_json: to_json(&self.record(run).await?) }.into())
    }

    async fn test_agent(&self, request: Request<TestAgentRequest>) -> Reply<TestAgentResponse> {
        Ok(self.test(request.into_inner()).await?.into())
    }

    async fn list_operations(&self, request: Request<ListOperationsRequest>) -> Reply<ListOperationsResponse> {
        let request = request.into_inner();
        let operations = self.store.operations(org(&request.org), request.all).await.map_err(status)?;
        Ok(ListOperationsResponse { operations_json: operations.iter().map(to_json).collect() }.into())
    }

    async fn resolve_operation(&self, request: Request<ResolveOperationRequest>) -> Reply<ResolveOperationResponse> {
        let request = request.into_inner();
        let call = self.store.find_operation(org(&request.org), None, &request.operation).await.map_err(status)?;
        self.store.resolve(call, request.happened, &self.caller).await.map_err(status)?;
        Ok(ResolveOperationResponse { operation_json: to_json(&self.store.operation(call).await.map_err(status)?) }
            .into())
    }

    async fn get_history(&self, request: Request<GetHistoryRequest>) -> Reply<Self::GetHistoryStream> {
        let request = request.into_inner();
        let run = self.store.find_run(org(&request.org), &request.run).await.map_err(status)?;
        let histories = self.temporal.histories(run).await.map_err(|cause| self.unreachable(&cause))?;
        if histories.is_empty() {
            return Err(Status::not_found(format!(
                "Temporal has no history of run {run}: it has not started, or retention has removed it"
            )));
        }
        let encode = |found| {
            history::to_json(&found)
                .map(|history_json| GetHistoryResponse { history_json })
                .map_err(|error| Status::internal(error.to_string()))
        };
        Ok(futures::stream::iter(histories).map(encode).boxed().into())
    }

    async fn list_inbox(&self, request: Request<ListInboxRequest>) -> Reply<ListInboxResponse> {
        Ok(Response::new(self.store.inbox(org(&request.get_ref().org)).await.map_err(status)?.into()))
    }

    async fn get_review(&self, request: Request<GetReviewRequest>) -> Reply<Self::GetReviewStream> {
        Ok(self.review(request.into_inner()).await?.into())
    }

    async fn get_patch(&self, request: Request<GetPatchRequest>) -> Reply<GetPatchResponse> {
        Ok(self.patch(request.into_inner()).await?.into())
    }

    async fn decide_review(&self, request: Request<DecideReviewRequest>) -> Reply<DecideReviewResponse> {
        self.record_review(request.into_inner()).await?;
        Ok(DecideReviewResponse {}.into())
    }

    async fn get_artifact(&self, request: Request<GetArtifactRequest>) -> Reply<Self::GetArtifactStream> {
        Ok(self.artifact(request.into_inner()).await?.into())
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Reply<DecideResponse> {
        Ok(DecideResponse { approval: Some(self.record_decision(request.into_inner()).await?.into()) }.into())
    }

    async fn get_question(&self, request: Request<GetQuestionRequest>) -> Reply<GetQuestionResponse> {
        let request = request.into_inner();
        let question = self.store.find_question(org(&request.org), &request.question).await.map_err(status)?;
        Ok(GetQuestionResponse { question: Some(question.into()) }.into())
    }

    async fn answer(&self, request: Request<AnswerRequest>) -> Reply<AnswerResponse> {
        Ok(AnswerResponse { question: Some(self.record_answer(request.into_inner()).await?.into()) }.into())
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        let dev_server = DevServer(&self.home).running().ok().flatten().filter(|_| self.temporal.is_dev_server());
        let status = GetStatusResponse {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            build: crate::build_id(),
            temporal_address: self.temporal.address.clone(),
            temporal_namespace: self.temporal.namespace.clone(),
            temporal_ui: dev_server.map(|server| format!("http://127.0.0.1:{}", server.ui_port)),
            dev_server_pid: dev_server.map(|server| server.pid),
            outage: self.temporal.outages().borrow().clone().or(self.activities.store_trouble().borrow().clone()),
            background: self.background,
        };
        Ok(status.into())
    }
}
