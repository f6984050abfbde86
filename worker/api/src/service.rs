//! Routes each RPC through the access check to its handler. A handler gets a request whose `org` is filled in and checked.

use abide_api::{abide_service_server::AbideService, *};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::{Request, Response, Status};

use super::{AuthorizingService, apply, kind, watch};

type Reply<T> = Result<Response<T>, Status>;

/// Gives an error in the middle of a stream the same details as one at its start.
fn with_error_details<T: 'static>(
    response: Response<BoxStream<'static, Result<T, Status>>>,
) -> Response<BoxStream<'static, Result<T, Status>>> {
    response.map(|stream| stream.map_err(with_details).boxed())
}

#[tonic::async_trait]
impl AbideService for AuthorizingService {
    type WatchRunStream = BoxStream<'static, Result<WatchRunResponse, Status>>;
    type GetHistoryStream = BoxStream<'static, Result<GetHistoryResponse, Status>>;
    type GetReviewStream = BoxStream<'static, Result<GetReviewResponse, Status>>;
    type GetOverwrittenFilesStream = BoxStream<'static, Result<GetOverwrittenFilesResponse, Status>>;
    type GetArtifactStream = BoxStream<'static, Result<GetArtifactResponse, Status>>;

    async fn apply(&self, request: Request<ApplyRequest>) -> Reply<ApplyResponse> {
        self.authorized(request, |api, request| async move { apply::apply(&api, request).await }).await
    }

    async fn get_resources(&self, request: Request<GetResourcesRequest>) -> Reply<GetResourcesResponse> {
        self.authorized(request, |api, request| async move { api.resources(request).await }).await
    }

    async fn delete_resource(&self, request: Request<DeleteResourceRequest>) -> Reply<DeleteResourceResponse> {
        self.authorized(request, |api, request| async move {
            let resource = api.store.resource(&request.org, kind(&request.kind)?, &request.name).await?;
            api.store.delete_resource(&resource).await?;
            Ok(DeleteResourceResponse { slug: resource.document.metadata.slug })
        })
        .await
    }

    async fn list_collections(&self, request: Request<ListCollectionsRequest>) -> Reply<ListCollectionsResponse> {
        self.authorized(request, |api, request| async move { api.collections(request).await }).await
    }

    async fn list_records(&self, request: Request<ListRecordsRequest>) -> Reply<ListRecordsResponse> {
        self.authorized(request, |api, request| async move { api.records(request).await }).await
    }

    async fn clear_records(&self, request: Request<ClearRecordsRequest>) -> Reply<ClearRecordsResponse> {
        self.authorized(request, |api, request| async move {
            Ok(ClearRecordsResponse { records: api.clear_records(request).await? })
        })
        .await
    }

    async fn connect_server(&self, request: Request<ConnectServerRequest>) -> Reply<ConnectServerResponse> {
        self.authorized(request, |api, request| async move {
            Ok(ConnectServerResponse { outcome: Some(api.connect(request).await?) })
        })
        .await
    }

    async fn list_servers(&self, request: Request<ListServersRequest>) -> Reply<ListServersResponse> {
        self.authorized(request, |api, request| async move { api.servers(request).await }).await
    }

    async fn begin_login(&self, request: Request<BeginLoginRequest>) -> Reply<BeginLoginResponse> {
        self.authorized(request, |api, request| async move { api.begin_login(request).await }).await
    }

    async fn finish_login(&self, request: Request<FinishLoginRequest>) -> Reply<FinishLoginResponse> {
        self.authorized(request, |api, request| async move {
            api.finish_login(request).await.map(|()| FinishLoginResponse {})
        })
        .await
    }

    async fn begin_requested_login(
        &self,
        request: Request<BeginRequestedLoginRequest>,
    ) -> Reply<BeginRequestedLoginResponse> {
        self.authorized(request, |api, request| async move { api.begin_requested_login(request).await }).await
    }

    async fn list_logins(&self, request: Request<ListLoginsRequest>) -> Reply<ListLoginsResponse> {
        self.authorized(request, |api, request| async move { api.list_logins(request).await }).await
    }

    async fn delete_login(&self, request: Request<DeleteLoginRequest>) -> Reply<DeleteLoginResponse> {
        self.authorized(request, |api, request| async move {
            api.delete_login(request).await.map(|()| DeleteLoginResponse {})
        })
        .await
    }

    async fn push_plugin(&self, request: Request<PushPluginRequest>) -> Reply<PushPluginResponse> {
        self.authorized(request, |api, request| async move {
            Ok(PushPluginResponse { push: api.begin_push(request).await?.to_string() })
        })
        .await
    }

    async fn await_push(&self, request: Request<AwaitPushRequest>) -> Reply<AwaitPushResponse> {
        self.authorized(request, |api, request| async move {
            Ok(AwaitPushResponse { report: Some(api.await_push(request).await?.into()) })
        })
        .await
    }

    async fn get_plugins(&self, request: Request<GetPluginsRequest>) -> Reply<GetPluginsResponse> {
        self.authorized(request, |api, request| async move { api.plugins(request).await }).await
    }

    async fn delete_plugin(&self, request: Request<DeletePluginRequest>) -> Reply<DeletePluginResponse> {
        self.authorized(request, |api, request| async move {
            Ok(DeletePluginResponse {
                report: Some(api.store.delete_plugin(&request.org, &request.name).await?.into()),
            })
        })
        .await
    }

    async fn list_variables(&self, request: Request<ListVariablesRequest>) -> Reply<ListVariablesResponse> {
        self.authorized(request, |api, request| async move { api.variables(request).await }).await
    }

    async fn start_run(&self, request: Request<StartRunRequest>) -> Reply<StartRunResponse> {
        self.authorized(request, |api, request| async move {
            Ok(StartRunResponse { run: api.run(api.start(request).await?).await? })
        })
        .await
    }

    async fn find_session(&self, request: Request<FindSessionRequest>) -> Reply<FindSessionResponse> {
        self.authorized(request, |api, request| async move {
            Ok(FindSessionResponse { session: api.find_keyed_session(request).await?.to_string() })
        })
        .await
    }

    async fn list_sessions(&self, request: Request<ListSessionsRequest>) -> Reply<ListSessionsResponse> {
        self.authorized(request, |api, request| async move { api.sessions(request).await }).await
    }

    async fn get_session(&self, request: Request<GetSessionRequest>) -> Reply<GetSessionResponse> {
        self.authorized(request, |api, request| async move {
            Ok(GetSessionResponse { session: Some(api.session(request).await?) })
        })
        .await
    }

    async fn list_messages(&self, request: Request<ListMessagesRequest>) -> Reply<ListMessagesResponse> {
        self.authorized(request, |api, request| async move { api.messages(request).await }).await
    }

    async fn get_run(&self, request: Request<GetRunRequest>) -> Reply<GetRunResponse> {
        self.authorized(request, |api, request| async move {
            let run = api.store.find_run(&request.org, &request.run).await?;
            Ok(GetRunResponse { run: api.run(run).await?, may_control: api.may_control(&request.org, run).await? })
        })
        .await
    }

    async fn get_tree(&self, request: Request<GetTreeRequest>) -> Reply<GetTreeResponse> {
        self.authorized(request, |api, request| async move {
            let run = api.store.find_run(&request.org, &request.run).await?;
            Ok(GetTreeResponse { tree: Some(api.shown_tree(api.store.tree(run).await?).into()) })
        })
        .await
    }

    async fn get_graph(&self, request: Request<GetGraphRequest>) -> Reply<GetGraphResponse> {
        self.authorized(request, |api, request| async move {
            let run = api.store.find_run(&request.org, &request.run).await?;
            Ok(GetGraphResponse { tasks: api.store.graph(run).await?.into_api() })
        })
        .await
    }

    async fn get_spending(&self, request: Request<GetSpendingRequest>) -> Reply<GetSpendingResponse> {
        self.authorized(request, |api, request| async move { api.spending(request).await }).await
    }

    async fn list_budgets(&self, request: Request<ListBudgetsRequest>) -> Reply<ListBudgetsResponse> {
        self.authorized(request, |api, request| async move { api.budgets(request).await }).await
    }

    async fn send_event(&self, request: Request<SendEventRequest>) -> Reply<SendEventResponse> {
        self.authorized(request, |api, request| async move {
            Ok(SendEventResponse { event: Some(Json::from(&api.save_event(request).await?)) })
        })
        .await
    }

    async fn list_schedules(&self, request: Request<ListSchedulesRequest>) -> Reply<ListSchedulesResponse> {
        self.authorized(request, |api, request| async move { api.list_schedules(request).await }).await
    }

    async fn list_triggers(&self, request: Request<ListTriggersRequest>) -> Reply<ListTriggersResponse> {
        self.authorized(request, |api, request| async move { api.list_triggers(request).await }).await
    }

    async fn test_trigger(&self, request: Request<TestTriggerRequest>) -> Reply<TestTriggerResponse> {
        self.authorized(request, |api, request| async move {
            Ok(TestTriggerResponse { preview: Some(api.test_trigger(request).await?.into()) })
        })
        .await
    }

    async fn control_schedule(&self, request: Request<ControlScheduleRequest>) -> Reply<ControlScheduleResponse> {
        self.authorized(request, |api, request| async move {
            Ok(ControlScheduleResponse { run: api.control_schedule(request).await?.map(|run| run.to_string()) })
        })
        .await
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        self.authorized(request, |api, request| async move { api.list_runs(request).await }).await
    }

    async fn watch_run(&self, request: Request<WatchRunRequest>) -> Reply<Self::WatchRunStream> {
        let stream = self.authorized(request, |api, request| async move { watch::watch(api, request).await }).await?;
        Ok(with_error_details(stream))
    }

    async fn control_run(&self, request: Request<ControlRunRequest>) -> Reply<ControlRunResponse> {
        self.authorized(request, |api, request| async move {
            Ok(ControlRunResponse { run: api.run(api.control(request).await?).await? })
        })
        .await
    }

    async fn recover_run(&self, request: Request<RecoverRunRequest>) -> Reply<RecoverRunResponse> {
        self.authorized(request, |api, request| async move {
            Ok(RecoverRunResponse { run: api.run(api.recover(request).await?).await? })
        })
        .await
    }

    async fn record_run(&self, request: Request<RecordRunRequest>) -> Reply<RecordRunResponse> {
        self.authorized(request, |api, request| async move {
            let run = api.store.find_run(&request.org, &request.run).await?;
            Ok(RecordRunResponse { recording: Some(api.runs.record(run).await?.into()) })
        })
        .await
    }

    async fn test_agent(&self, request: Request<TestAgentRequest>) -> Reply<TestAgentResponse> {
        self.authorized(request, |api, request| async move { api.test_agent(request).await }).await
    }

    async fn list_operations(&self, request: Request<ListOperationsRequest>) -> Reply<ListOperationsResponse> {
        self.authorized(request, |api, request| async move { api.operations(request).await }).await
    }

    async fn resolve_operation(&self, request: Request<ResolveOperationRequest>) -> Reply<ResolveOperationResponse> {
        self.authorized(request, |api, request| async move {
            let call = api.store.find_operation(&request.org, None, &request.operation).await?;
            api.require_environments_to_decide(api.store.operation(call).await?.run).await?;
            api.store.resolve(call, request.happened, &api.bearer.name).await?;
            Ok(ResolveOperationResponse { operation: Some(api.store.operation(call).await?.into()) })
        })
        .await
    }

    async fn get_history(&self, request: Request<GetHistoryRequest>) -> Reply<Self::GetHistoryStream> {
        let stream = self.authorized(request, |api, request| async move { api.histories(request).await }).await?;
        Ok(with_error_details(stream))
    }

    async fn list_inbox(&self, request: Request<ListInboxRequest>) -> Reply<ListInboxResponse> {
        self.authorized(request, |api, request| async move { api.inbox(request).await }).await
    }

    async fn get_review(&self, request: Request<GetReviewRequest>) -> Reply<Self::GetReviewStream> {
        let stream = self.authorized(request, |api, request| async move { api.review(request).await }).await?;
        Ok(with_error_details(stream))
    }

    async fn get_patch(&self, request: Request<GetPatchRequest>) -> Reply<GetPatchResponse> {
        self.authorized(request, |api, request| async move { api.patch(request).await }).await
    }

    async fn decide_review(&self, request: Request<DecideReviewRequest>) -> Reply<DecideReviewResponse> {
        self.authorized(request, |api, request| async move {
            api.save_review(request).await.map(|()| DecideReviewResponse {})
        })
        .await
    }

    async fn get_overwritten_files(
        &self,
        request: Request<GetOverwrittenFilesRequest>,
    ) -> Reply<Self::GetOverwrittenFilesStream> {
        let stream =
            self.authorized(request, |api, request| async move { api.overwritten_files(request).await }).await?;
        Ok(with_error_details(stream))
    }

    async fn get_artifact(&self, request: Request<GetArtifactRequest>) -> Reply<Self::GetArtifactStream> {
        let stream = self.authorized(request, |api, request| async move { api.artifact(request).await }).await?;
        Ok(with_error_details(stream))
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Reply<DecideResponse> {
        self.authorized(request, |api, request| async move {
            Ok(DecideResponse { approval: Some(api.shown_approval(api.save_decision(request).await?).await?.into()) })
        })
        .await
    }

    async fn get_question(&self, request: Request<GetQuestionRequest>) -> Reply<GetQuestionResponse> {
        self.authorized(request, |api, request| async move {
            Ok(GetQuestionResponse {
                question: Some(
                    api.shown_question(api.store.find_question(&request.org, &request.question).await?).await?.into(),
                ),
            })
        })
        .await
    }

    async fn answer(&self, request: Request<AnswerRequest>) -> Reply<AnswerResponse> {
        self.authorized(request, |api, request| async move {
            Ok(AnswerResponse { question: Some(api.shown_question(api.save_answer(request).await?).await?.into()) })
        })
        .await
    }

    async fn keep_presence(&self, request: Request<KeepPresenceRequest>) -> Reply<KeepPresenceResponse> {
        self.authorized(request, |api, request| async move { api.keep_presence(request).await }).await
    }

    async fn ask_as_peer(&self, request: Request<AskAsPeerRequest>) -> Reply<AskAsPeerResponse> {
        self.authorized(request, |api, request| async move { api.answer_peer(request).await }).await
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        self.authorized(request, |api, request| async move { api.create_token(request).await }).await
    }

    async fn create_end_user_token(
        &self,
        request: Request<CreateEndUserTokenRequest>,
    ) -> Reply<CreateEndUserTokenResponse> {
        self.authorized(request, |api, request| async move { api.create_end_user_token(request).await }).await
    }

    async fn list_tokens(&self, request: Request<ListTokensRequest>) -> Reply<ListTokensResponse> {
        self.authorized(request, |api, request| async move { api.list_tokens(request).await }).await
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<RevokeTokenResponse> {
        self.authorized(request, |api, request| async move {
            Ok(RevokeTokenResponse { token: Some(api.store.revoke_token(&request.org, &request.id).await?.into()) })
        })
        .await
    }

    async fn get_run_token(&self, request: Request<GetRunTokenRequest>) -> Reply<GetRunTokenResponse> {
        self.authorized(request, |api, request| async move {
            Ok(GetRunTokenResponse { secret: api.run_token(request).await? })
        })
        .await
    }

    async fn create_sign_in(&self, request: Request<CreateSignInRequest>) -> Reply<CreateSignInResponse> {
        self.authorized(request, |api, request| async move {
            Ok(CreateSignInResponse { url: api.sign_in_link(request).await? })
        })
        .await
    }

    async fn redeem_sign_in(&self, request: Request<RedeemSignInRequest>) -> Reply<RedeemSignInResponse> {
        self.authorized(request, |api, _| async move { api.redeem().await }).await
    }

    async fn get_sign_in(&self, request: Request<GetSignInRequest>) -> Reply<GetSignInResponse> {
        self.authorized(request, |api, _| async move { Ok(api.describe_sign_in()) }).await
    }

    async fn end_sign_in(&self, request: Request<EndSignInRequest>) -> Reply<EndSignInResponse> {
        self.authorized(request, |api, _| async move { api.sign_out().await.map(|()| EndSignInResponse {}) }).await
    }

    async fn list_audit(&self, request: Request<ListAuditRequest>) -> Reply<ListAuditResponse> {
        self.authorized(request, |api, request| async move { api.audit_page(request).await }).await
    }

    async fn collect_garbage(&self, request: Request<CollectGarbageRequest>) -> Reply<CollectGarbageResponse> {
        self.authorized(request, |api, request| async move {
            Ok(CollectGarbageResponse { report: Some(api.collect_garbage(request).await?.into()) })
        })
        .await
    }

    async fn forget(&self, request: Request<ForgetRequest>) -> Reply<ForgetResponse> {
        self.authorized(request, super::Api::forget).await
    }

    async fn reseal(&self, request: Request<ResealRequest>) -> Reply<ResealResponse> {
        self.authorized(request, |api, _| async move { Ok(ResealResponse { resealed: api.store.reseal().await? }) })
            .await
    }

    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        self.authorized(request, |api, _| async move { Ok(api.shown_status()) }).await
    }
}
