//! Tests an agent against the recording of an earlier run.

use abide_api::{Convert, TestAgentRequest, TestAgentResponse};
use abide_documents::{Kind, recording::Recording, run_inputs::RunInputs};
use tonic::Status;

use super::{Api, Result, given_values};

impl Api {
    pub(super) async fn test_agent(&self, request: TestAgentRequest) -> Result<TestAgentResponse> {
        let recording = request.recording.ok_or(Status::invalid_argument("the request has no recording"))?;
        let recording = Recording::from_api(recording).map_err(|error| error.in_request("recording"))?;
        let org = request.org.as_str();
        self.bearer.require_agents(std::slice::from_ref(&recording.agent))?;
        let agent = self.store.resource(org, Kind::Agent, &recording.agent).await?;
        let values = given_values(request.values);
        self.bearer.require_environments(&values.environments)?;
        let (run_spec, variables) = self.runs.freeze(org, &agent, request.model, values, RunInputs::default()).await?;
        let rehearsal =
            self.activities.test_agent(org, &run_spec, &recording, request.live_model.then_some(&variables)).await;
        let rehearsal = rehearsal.map_err(|failure| Status::failed_precondition(failure.message))?;
        Ok(TestAgentResponse { expected: rehearsal.expected, actual: rehearsal.actual })
    }
}
