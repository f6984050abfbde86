//! Lists what waits for a person, and takes their decisions, answers and events.

use std::time::Duration;

use abide_api::{
    AnswerRequest, DecideRequest, ListInboxRequest, ListInboxResponse, Page, SendEventRequest, cursor_after,
};
use abide_proto::{
    access::Permission,
    approvers::ApprovalProgress,
    names::slugify,
    question::Question,
    run::{Approval, Decision},
};
use abide_rules::tags::metadata_key;
use abide_runs::{DecisionRequest, Reply};
use abide_store::InboxQuery;
use serde_json::Value;
use tonic::{Code, Status};

use super::{Api, HandlerError, Result};

const MAX_METADATA_FILTERS: usize = 16;
/// Filters that each find many items can have few in common. A page that is not full by then ends with a cursor.
const SEARCH_TIME: Duration = Duration::from_secs(1);

impl Api {
    pub(super) async fn inbox(&self, request: ListInboxRequest) -> Result<ListInboxResponse> {
        let ListInboxRequest { org, limit, cursor, newest_first, agent, tool, metadata, mine } = request;
        let list = if newest_first { "inbox, newest first" } else { "inbox" };
        let Page { limit, after, .. } = Page::<String>::read(list, limit, cursor.as_deref())?;
        if metadata.len() > MAX_METADATA_FILTERS {
            return Err(Status::invalid_argument("the inbox can be filtered by at most 16 keys of metadata").into());
        }
        let allowed_agents = self.bearer.reach().agents;
        let total = self.store.inbox_size(&org, allowed_agents.clone()).await?;
        if mine && !self.bearer.may(Permission::Approve) {
            return Ok(ListInboxResponse { total, ..Default::default() });
        }
        let query = InboxQuery {
            agent: agent.as_deref().map(slugify),
            tool,
            metadata: metadata.into_iter().map(|(key, value)| (metadata_key(&key).to_owned(), value)).collect(),
            decider: if mine { Some(self.actor(&org).await?) } else { None },
            allowed_agents,
            newest_first,
            after,
            limit,
            search_time: SEARCH_TIME,
        };
        let page = self.store.inbox(&org, &query).await?;
        let next_cursor = page.next.map(|position| cursor_after(list, &position));
        Ok(ListInboxResponse { total, next_cursor, ..page.waiting.into() })
    }

    pub(super) async fn save_decision(&self, request: DecideRequest) -> Result<Approval> {
        let decision = request.decision.parse().ok().filter(|decision| *decision != Decision::Withdrawn);
        let decision =
            decision.ok_or(Status::invalid_argument("the decision must be approved, rejected or skipped"))?;
        let arguments = request.arguments.map(|json| json.text);
        let decision = DecisionRequest::new(decision, request.all, arguments, request.comment)?;
        let approval = self.store.find_approval(&request.org, &request.approval).await?;
        if self.bearer.end_user().is_some() && !self.store.is_confirmed_by_end_user(&approval.id.to_string()).await? {
            return Err(Status::permission_denied("a member of staff has to decide this").into());
        }
        self.require_environments_to_decide(approval.run).await?;
        let actor = self.actor(&request.org).await?;
        let subject = decision.describe(&approval);
        let decided = self.runs.decide(self.activities.evaluator(), &request.org, approval, decision, &actor).await;
        self.audit_with_progress(subject, decided.as_ref().ok().and_then(|approval| approval.progress.as_ref()));
        decided.map_err(|error| self.without_approvers(error))
    }

    pub(super) async fn save_answer(&self, request: AnswerRequest) -> Result<Question> {
        let question = self.store.find_question(&request.org, &request.question).await?;
        if !self.may_answer(&question).await? {
            return Err(Status::permission_denied("a member of staff has to answer this").into());
        }
        self.require_environments_to_decide(question.run).await?;
        let content_json = request.content.as_ref().map_or("{}", |json| &json.text);
        let reply = if request.decline { Reply::Decline } else { Reply::Accept { content_json } };
        let actor = self.actor(&request.org).await?;
        let answered = self.runs.answer(self.activities.evaluator(), &request.org, &question, reply, &actor).await;
        let question = answered.map_err(|error| self.without_approvers(error))?;
        let subject = format!("{} {}", if request.decline { "declined" } else { "answered" }, question.id);
        self.audit_with_progress(subject, question.progress.as_ref());
        Ok(question)
    }

    /// A denial names those who may decide, which an end user is not told.
    fn without_approvers(&self, error: abide_runs::Error) -> HandlerError {
        let error = HandlerError::from(error);
        if self.bearer.end_user().is_some() && error.0.code() == Code::PermissionDenied {
            return Status::permission_denied("an end user can only confirm or refuse this as it is, and once").into();
        }
        error
    }

    fn audit_with_progress(&self, subject: String, progress: Option<&ApprovalProgress>) {
        self.bearer.set_audit_subject(match progress.map(ToString::to_string) {
            Some(progress) if !progress.is_empty() => format!("{subject}: {progress}"),
            _ => subject,
        });
    }

    pub(super) async fn save_event(&self, request: SendEventRequest) -> Result<Value> {
        let run = self.store.find_run(&request.org, &request.run).await?;
        self.require_control(&request.org, run, "sending an event to").await?;
        self.require_environments_of(run).await?;
        let event = request.event.as_ref().map_or("{}", |json| &json.text);
        Ok(self.runs.send_event(run, event, &self.bearer.name).await?)
    }
}
