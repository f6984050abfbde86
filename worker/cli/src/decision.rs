//! A person's decision on an approval, before it is sent to the worker.

use abide_api::DecideRequest;
use abide_proto::run::Decision;

use crate::globals::Globals;

/// A person's decision on an approval, with their comment or edited arguments.
pub struct ApprovalDecision {
    pub decision: Decision,
    pub comment: Option<String>,
    pub arguments_json: Option<String>,
    /// Whether it is a blanket approval.
    pub all: bool,
}

impl From<Decision> for ApprovalDecision {
    fn from(decision: Decision) -> Self {
        Self { decision, comment: None, arguments_json: None, all: false }
    }
}

impl ApprovalDecision {
    pub fn into_request(self, globals: &Globals, approval: String) -> DecideRequest {
        let Self { decision, comment, arguments_json, all } = self;
        DecideRequest {
            org: globals.org.clone(),
            approval,
            decision: decision.to_string(),
            comment,
            arguments: arguments_json.map(|text| abide_api::Json { text }),
            all,
        }
    }
}
