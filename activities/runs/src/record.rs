//! Makes a recording of a run from its log, and tests an agent against one.

use abide_api::{TestAgentRequest, TestAgentResponse};
use abide_documents::{
    Kind,
    recording::{RecordedCall, RecordedReply, RecordedTool, Recording},
};
use abide_proto::{
    catalog::Verdict,
    event::{CallName, EventKind},
    id::RunId,
    message::clip,
    run::CallOutcome,
    tool::model_facing_name,
};
use tonic::Status;

use super::{Api, Result, start::require_own_agent};

impl Api {
    pub(super) async fn record(&self, run: RunId) -> Result<Recording> {
        let (store, ended) = (&self.store, self.store.run(run).await?.state.is_final());
        let Some(version) = store.plan_version(run).await?.filter(|_| ended) else {
            return Err(Status::failed_precondition(
                "only a run that has got through its setup, and has ended, can be recorded",
            )
            .into());
        };
        let (pin, plan) = (store.pin(run).await?, store.plan(&version).await?);
        require_own_agent(&pin, "recorded")?;
        let (mut replies, mut told, mut cursor) = (Vec::<RecordedReply>::new(), Vec::new(), 0);
        while let page @ [.., last] = &store.events(run, cursor).await?[..] {
            cursor = last.seq;
            for event in page {
                let text = event.text.clone().unwrap_or_default();
                match &event.kind {
                    EventKind::Steered { .. } | EventKind::Notice => told.push(text),
                    EventKind::PeerMessage { from, id, .. } => told.push(abide_peers::worded(from, id, Some(&text))),
                    EventKind::AssistantMessage { .. } => {
                        replies.push(RecordedReply { told: std::mem::take(&mut told), text, calls: Vec::new() })
                    }
                    EventKind::Call { call, source } => replies.last_mut().into_iter().for_each(|reply| {
                        let tool = model_facing_name(&call.server, &call.tool);
                        let arguments = event.arguments.clone().unwrap_or_default();
                        reply.calls.push(RecordedCall {
                            tool,
                            arguments,
                            source: *source,
                            decision: None,
                            outcome: CallOutcome::NotRun,
                            result: String::new(),
                        });
                    }),
                    EventKind::ApprovalDecided { call, decision, .. }
                        if let Some(recorded) = find(&mut replies, call) =>
                    {
                        recorded.decision = Some(*decision);
                    }
                    EventKind::Result { call, outcome } if let Some(recorded) = find(&mut replies, call) => {
                        (recorded.outcome, recorded.result) =
                            (*outcome, clip(text, pin.agent.spec.execution_config.tool_result_chars()));
                    }
                    _ => {}
                }
            }
        }
        let tools = plan.tools.into_iter().map(|tool| RecordedTool {
            classifier_gates: tool
                .verdict
                .filter(|verdict| *verdict != Verdict::Failed)
                .map(|verdict| verdict != Verdict::Cleared),
            server: tool.server,
            definition: tool.definition,
        });
        Ok(Recording {
            agent: pin.agent.slug,
            message: store.message_of(run).await?.0,
            approve_all: pin.approve_all,
            replies,
            tools: tools.collect(),
        })
    }

    pub(super) async fn test(&self, request: TestAgentRequest) -> Result<TestAgentResponse> {
        let recording: Recording = serde_json::from_str(&request.recording_json)
            .map_err(|error| Status::invalid_argument(format!("this is no recording: {error}")))?;
        let org = request.org.as_str();
        let (pin, variables) = self
            .pin(
                org,
                &self.store.resource(org, Kind::Agent, &recording.agent).await?,
                request.model,
                request.values.unwrap_or_default(),
                Default::default(),
            )
            .await?;
        let rehearsal = self.activities.rehearse(org, &pin, &recording, request.live_model.then_some(&variables)).await;
        let rehearsal = rehearsal.map_err(|failure| Status::failed_precondition(failure.message))?;
        Ok(TestAgentResponse { expected: rehearsal.expected, actual: rehearsal.actual })
    }
}

fn find<'a>(replies: &'a mut [RecordedReply], call: &CallName) -> Option<&'a mut RecordedCall> {
    replies.get_mut(call.step as usize - 1)?.calls.get_mut(call.index as usize)
}
