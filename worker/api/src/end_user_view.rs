//! Reads what is needed to show a run to its end user. [`abide_rules::end_user_view`] decides what they see.

use abide_api::GetStatusResponse;
use abide_documents::EndUserSettings;
use abide_proto::{
    event::{Event, EventKind},
    id::RunId,
    question::{Question, Request},
    run::{Approval, Run, RunTreeNode},
};
use abide_rules::end_user_view::{self as rules, Addressee};
use abide_store::Store;

use super::{Api, Result};

/// One run's events, as its end user sees them.
pub(super) struct EndUserView {
    store: Store,
    org: String,
    /// The end user's stored name.
    name: String,
    settings: EndUserSettings,
}

impl EndUserView {
    /// Returns None for an event that is hidden from them.
    pub async fn event(&self, event: Event) -> abide_store::Result<Option<Event>> {
        let addressee = match &event.kind {
            EventKind::ApprovalRequested { approval, .. } | EventKind::ApprovalDecided { approval, .. } => {
                addressee(self.store.is_confirmed_by_end_user(&approval.to_string()).await?)
            }
            EventKind::QuestionAsked { question, .. } | EventKind::QuestionAnswered { question, .. } => {
                let question = self.store.find_question(&self.org, &question.to_string()).await?;
                let is_put_to_them = self.store.is_confirmed_by_end_user(&question.id.to_string()).await?;
                addressee(is_put_to_them || is_for_end_user(&question, &self.name))
            }
            _ => Addressee::Staff,
        };
        Ok(rules::shown_event(event, &self.settings, addressee))
    }
}

impl Api {
    /// Returns None for staff, who see every event.
    pub(super) async fn end_user_view(&self, run: RunId) -> Result<Option<EndUserView>> {
        let Some(token) = self.bearer.end_user() else { return Ok(None) };
        let settings = self.store.run_spec(run).await?.agent.spec.end_users;
        Ok(Some(EndUserView {
            store: self.store.clone(),
            org: token.org.clone(),
            name: self.bearer.name.clone(),
            settings,
        }))
    }

    pub(super) fn shown_status(&self) -> GetStatusResponse {
        if self.bearer.end_user().is_some() { GetStatusResponse::default() } else { self.worker.status() }
    }

    /// An end user sees no task and no child.
    pub(super) fn shown_tree(&self, tree: RunTreeNode) -> RunTreeNode {
        if self.bearer.end_user().is_some() { RunTreeNode { branches: Vec::new(), more: 0, ..tree } } else { tree }
    }

    /// Every run that leaves the API passes here.
    pub(super) fn shown_run(&self, mut run: Run) -> Run {
        if self.bearer.end_user().is_none() {
            return run;
        }
        let mut approvals = Vec::new();
        for approval in std::mem::take(&mut run.waiting.approvals) {
            let addressee = addressee(approval.awaits_end_user());
            approvals.push(rules::shown_approval(approval, addressee, run.id, &run.agent));
        }
        let mut questions = Vec::new();
        for question in std::mem::take(&mut run.waiting.questions) {
            let addressee = addressee(is_for_end_user(&question, &self.bearer.name));
            questions.push(rules::shown_question(question, addressee, run.id, &run.agent));
        }
        rules::shown_run(run, approvals, questions)
    }

    pub(super) async fn shown_approval(&self, approval: Approval) -> Result<Approval> {
        if self.bearer.end_user().is_none() {
            return Ok(approval);
        }
        let addressee = addressee(self.store.is_confirmed_by_end_user(&approval.id.to_string()).await?);
        let tree = self.store.ownership(approval.run).await?;
        Ok(rules::shown_approval(approval, addressee, tree.root, &tree.root_agent))
    }

    pub(super) async fn shown_question(&self, question: Question) -> Result<Question> {
        if self.bearer.end_user().is_none() {
            return Ok(question);
        }
        let addressee = addressee(self.may_answer(&question).await?);
        let tree = self.store.ownership(question.run).await?;
        Ok(rules::shown_question(question, addressee, tree.root, &tree.root_agent))
    }

    /// Whether the question is one for the caller. Only end users are limited here.
    pub(super) async fn may_answer(&self, question: &Question) -> Result<bool> {
        if self.bearer.end_user().is_none() || is_for_end_user(question, &self.bearer.name) {
            return Ok(true);
        }
        Ok(self.store.is_confirmed_by_end_user(&question.id.to_string()).await?)
    }
}

/// A server's question is for the end user. A shared login is for staff, and so is a task's question unless it says otherwise.
fn is_for_end_user(question: &Question, name: &str) -> bool {
    match question.request {
        Request::Login { .. } => question.login_user() == Some(name),
        _ if question.is_from_task() => question.awaits_end_user(),
        Request::Form { .. } | Request::Url { .. } => true,
    }
}

fn addressee(is_end_user: bool) -> Addressee {
    if is_end_user { Addressee::EndUser } else { Addressee::Staff }
}
