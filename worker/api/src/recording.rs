//! Tests an agent against the recording of an earlier run.

use abide_api::{TestAgentRequest, TestAgentResponse};
use abide_documents::{Kind, recording::Recording, run_inputs::RunInputs};
use tonic::Status;

use super::{Api, Result, given_values};

impl Api {
    pub(super) async fn test_agent(&self, request: TestAgentRequest) -> Result<TestAgentResponse> {
        let recording: Recording = serde_json::from_str(&request.recording_json)
            .map_err(|error| Status::invalid_argument(format!("this is no recording: {error}")))?;
        let org = request.org.as_str();
        let agent = self.store.resource(org, Kind::Agent, &recording.agent).await?;
        let values = given_values(request.values);
        let (run_spec, variables) = self.runs.freeze(org, &agent, request.model, values, RunInputs::default()).await?;
        let rehearsal =
            self.activities.test_agent(org, &run_spec, &recording, request.live_model.then_some(&variables)).await;
        let rehearsal = rehearsal.map_err(|failure| Status::failed_precondition(failure.message))?;
        Ok(TestAgentResponse { expected: rehearsal.expected, actual: rehearsal.actual })
    }
}
