//! What a run takes over from the earlier runs of its conversation.

use abide_documents::run_inputs::RunInputs;
use abide_proto::id::SessionId;
use abide_rules::{plan::RunSpec, value_origins::ValueOrigins};

use crate::{Error, Result, Runs};

#[derive(Default)]
pub(crate) struct CarriedOver {
    pub inputs: RunInputs,
    pub model: Option<String>,
    pub value_origins: Option<ValueOrigins>,
}

impl Runs {
    pub(crate) async fn carry_over_from_session(&self, session: SessionId) -> Result<CarriedOver> {
        let last = self.store.latest_run_spec(session).await?;
        require_top_level_agent(&last, "continued")?;
        let origins = self.store.session_value_origins(session, None, &last).await?;
        let inputs = RunInputs { attachments: Vec::new(), ..last.inputs };
        Ok(CarriedOver { inputs, model: None, value_origins: Some(origins) })
    }
}

/// `done` completes "the run cannot be …".
pub(crate) fn require_top_level_agent(run_spec: &RunSpec, done: &str) -> Result<()> {
    let whose = if run_spec.workflow.is_some() {
        "a workflow"
    } else if run_spec.depth > 0 {
        "a sub-agent"
    } else {
        return Ok(());
    };
    Err(Error::refused(format!("the run of {whose} cannot be {done}; only an agent's own can")))
}
