//! The conversions of what waits for a person.

use abide_proto::{
    approvers, operation,
    question::{Question, Request},
    run,
};

use super::{Convert, Result, UnknownApiValue, field};
use crate as api;

message!(run::Waiting => api::Waiting { approvals, reviews, questions, operations, for_staff });
message!(run::Approval => api::Approval {
    id, run, agent, path, server, tool, arguments, source, message, asked_at, progress, for_staff,
});
message!(approvers::ApprovalProgress => api::ApprovalProgress { approved_by, missing, answer });
message!(approvers::MissingApprovals => api::MissingApprovals { count, approvers, anybody, end_user, excluded });
message!(operation::Operation => api::Operation {
    id, run, agent, server, tool, arguments, captured_at, cause, sender_missing, late_reply, resolution,
});
message!(operation::Resolution => api::Resolution { happened, by });

impl Convert<api::Question> for Question {
    fn into_api(self) -> api::Question {
        let (kind, message, schema, url, user) = match self.request {
            Request::Form { message, schema } => ("form", message, schema.into_api(), None, None),
            Request::Url { message, url } => ("url", message, None, Some(url), None),
            Request::Login { message, user, url } => ("login", message, None, url, user),
        };
        api::Question {
            id: self.id.into_api(),
            run: self.run.into_api(),
            agent: self.agent,
            path: self.path,
            server: self.server,
            kind: kind.into(),
            message,
            schema,
            url,
            user,
            asked_at: self.asked_at.into_api(),
            progress: self.progress.into_api(),
            for_staff: self.for_staff,
        }
    }

    fn from_api(question: api::Question) -> Result<Self> {
        let message = question.message;
        let request = match question.kind.as_str() {
            "form" => Request::Form { message, schema: field("schema", question.schema)? },
            "url" => Request::Url { message, url: question.url.unwrap_or_default() },
            "login" => Request::Login { message, user: question.user, url: question.url },
            _ => return Err(UnknownApiValue::new(question.kind)),
        };
        Ok(Self {
            id: field("id", question.id)?,
            run: field("run", question.run)?,
            agent: question.agent,
            path: question.path,
            server: question.server,
            request,
            asked_at: field("asked_at", question.asked_at)?,
            progress: field("progress", question.progress)?,
            for_staff: question.for_staff,
        })
    }
}

standard_conversions!(Question => api::Question);

impl From<run::Waiting> for api::ListInboxResponse {
    fn from(waiting: run::Waiting) -> Self {
        let total = waiting.len() as u64;
        let api::Waiting { approvals, reviews, questions, operations, .. } = waiting.into();
        Self { approvals, reviews, questions, operations, total, next_cursor: None }
    }
}

impl TryFrom<api::ListInboxResponse> for run::Waiting {
    type Error = UnknownApiValue;

    fn try_from(inbox: api::ListInboxResponse) -> Result<Self> {
        let api::ListInboxResponse { approvals, reviews, questions, operations, .. } = inbox;
        api::Waiting { approvals, reviews, questions, operations, for_staff: false }.try_into()
    }
}
