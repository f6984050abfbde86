//! What waits for a person, and their decisions, answers and events.

use abide_api::{AnswerRequest, DecideRequest, ListInboxRequest, ListInboxResponse, SendEventRequest};
use abide_dispatch::Evaluator;
use abide_proto::{
    harness::HarnessPermission,
    id::RunId,
    mask::Mask,
    question::{Action, Answer, Question, Request},
    run::{Approval, Decision},
    tool::model_facing_name,
};
use abide_store::Ruling;
use serde_json::{Map, Value, json};
use tonic::Status;

use super::{Api, Result, page_size};

pub(super) const MAX_COMMENT_BYTES: usize = 16 << 10;
const MAX_JSON_BYTES: usize = 4 << 20;

impl Api {
    pub(super) async fn inbox(
        &self,
        ListInboxRequest { org, offset, limit }: ListInboxRequest,
    ) -> Result<ListInboxResponse> {
        let page = match limit.unwrap_or(1000) {
            0 => Default::default(),
            limit => self.store.inbox(&org, offset, page_size(limit)?).await?,
        };
        Ok(ListInboxResponse { total: self.store.inbox_size(&org).await?, ..page.into() })
    }

    /// None for a run that has ended, which has no variables.
    pub(super) async fn mask_of(&self, run: RunId) -> Result<Option<Mask>> {
        match self.store.brief(run).await {
            Err(abide_store::Error::Stopped) => Ok(None),
            brief => Ok(Some(brief?.variables.mask(&self.providers.values))),
        }
    }

    pub(super) async fn record_decision(&self, request: DecideRequest) -> Result<Approval> {
        let decision = request.decision.parse().ok().filter(|decision| *decision != Decision::Withdrawn);
        let decision =
            decision.ok_or(Status::invalid_argument("the decision must be approved, rejected or skipped"))?;
        if decision != Decision::Approved && (request.all || request.arguments_json.is_some()) {
            return Err(Status::invalid_argument("only an approval can edit the arguments, or be for all calls").into());
        }
        if request.comment.as_ref().is_some_and(|comment| comment.len() > MAX_COMMENT_BYTES) {
            return Err(Status::invalid_argument("a comment may have at most 16 KiB").into());
        }
        let mut approval = self.store.find_approval(request.org.as_str(), &request.approval).await?;
        let how = [(request.all, ", and all like it"), (request.arguments_json.is_some(), ", with other arguments")];
        let how: String = how.into_iter().filter(|(is_so, _)| *is_so).map(|(_, words)| words).collect();
        self.bearer.acts_on(format!(
            "{decision} {} in run {}, approval {}{how}",
            model_facing_name(&approval.server, &approval.tool),
            approval.run,
            approval.id
        ));
        let mask = self.mask_of(approval.run).await?;
        let mut comment = request.comment.filter(|comment| !comment.trim().is_empty());
        // A run without a mask has ended. A comment is then not stored, and only compared with the one that stands.
        if let (Some(text), Some(mask)) = (&mut comment, &mask) {
            *text = mask.text(text);
        }
        let arguments =
            request.arguments_json.map(|json| object("the arguments", &json)).transpose()?.map(Value::Object);
        if let Some((arguments, mask)) = arguments.as_ref().zip(mask) {
            if let Some(label) = mask.label_in(&mask.text(&arguments.to_string())) {
                return Err(Status::invalid_argument(format!(
                    "the arguments hold {label}, and would be stored in the clear"
                ))
                .into());
            }
            self.check_edit(&approval, arguments).await?;
        }
        let ruling = Ruling {
            decision,
            by: &self.bearer.name,
            comment: comment.as_deref(),
            arguments: arguments.as_ref(),
            lease: request.all,
        };
        self.store.decide(&approval, ruling).await?;
        approval.arguments = arguments.unwrap_or(approval.arguments);
        Ok(approval)
    }

    async fn check_edit(&self, approval: &Approval, arguments: &Value) -> Result<()> {
        if HarnessPermission::named(&approval.server, &approval.tool).is_some() && *arguments != approval.arguments {
            let why = "a harness runs its own tool only as it has asked to; reject it, and say with `-m` what you want";
            return Err(Status::failed_precondition(why).into());
        }
        let Some(version) = self.store.plan_version(approval.run).await? else { return Ok(()) };
        let plan = self.store.plan(&version).await?;
        let Some(tool) = plan.tool(&model_facing_name(&approval.server, &approval.tool)) else { return Ok(()) };
        match self.activities.evaluator().violations(&tool.definition.input_schema, arguments, "arguments").await {
            Some(why) => Err(Status::invalid_argument(format!(
                "the edit does not match the tool's schema, so nothing was decided. {why}"
            ))
            .into()),
            None => Ok(()),
        }
    }

    pub(super) async fn record_answer(&self, request: AnswerRequest) -> Result<Question> {
        let question = self.store.find_question(request.org.as_str(), &request.question).await?;
        if let Request::Form { schema, .. } = &question.request
            && let Some(approvers) =
                schema["x-approvers"].as_array().filter(|names| names.iter().all(|name| *name != *self.bearer.name))
        {
            let (names, caller) = (Value::from(approvers.clone()), &self.bearer.name);
            return Err(Status::failed_precondition(format!(
                "the task's `approvers` are {names}, and you are `{caller}`"
            ))
            .into());
        }
        let answer = match &question.request {
            _ if request.decline => Action::Decline.into(),
            Request::Login { message } => return Err(Status::failed_precondition(message).into()),
            Request::Url { .. } => Action::Accept.into(),
            Request::Form { schema, .. } => {
                let content = fill_in(self.activities.evaluator(), schema, &request.content_json).await?;
                Answer { action: Action::Accept, content: Some(content) }
            }
        };
        self.store.answer(&question, &answer, &self.bearer.name).await?;
        Ok(question)
    }

    /// Gives the event as the run has it.
    pub(super) async fn record_event(&self, request: SendEventRequest) -> Result<Value> {
        let run = self.store.find_run(request.org.as_str(), &request.run).await?;
        let mut event = json!({"id": uuid::Uuid::new_v4(), "specversion": "1.0", "source": "/abide/send", "time": jiff::Timestamp::now()});
        object("the event", &request.event_json)?.into_iter().for_each(|(name, value)| event[name] = value);
        if ["type", "id", "source"]
            .iter()
            .any(|name| event[name].as_str().is_none_or(|text| text.is_empty() || text.len() > 1000))
        {
            return Err(
                Status::invalid_argument("an event's `type`, `id` and `source` are text of 1 to 1,000 bytes").into()
            );
        }
        if let Some(mask) = self.mask_of(run).await? {
            event = mask.json(&event);
        }
        self.store.signal(run, &event, &self.bearer.name, false).await?;
        Ok(event)
    }
}

async fn fill_in(evaluator: &dyn Evaluator, schema: &Value, json: &str) -> Result<Value, Status> {
    let mut content = if json.is_empty() { Map::new() } else { object("the answer", json)? };
    let fields = schema["properties"].as_object().cloned().unwrap_or_default();
    if let Some(stray) = content.keys().find(|name| !fields.contains_key(*name)) {
        let known = fields.keys().cloned().collect::<Vec<_>>().join(", ");
        return Err(Status::invalid_argument(format!("the form has no field `{stray}`; it has: {known}")));
    }
    for (name, field) in fields.into_iter().filter(|(_, field)| !field["default"].is_null()) {
        content.entry(name).or_insert(field["default"].clone());
    }
    let content = Value::Object(content);
    match evaluator.violations(schema, &content, "answer").await {
        Some(why) => {
            Err(Status::invalid_argument(format!("this does not fit the form, so the question stays open. {why}")))
        }
        None => Ok(content),
    }
}

fn object(what: &str, json: &str) -> Result<Map<String, Value>, Status> {
    if json.len() > MAX_JSON_BYTES {
        return Err(Status::invalid_argument(format!("{what} may have at most 4 MiB")));
    }
    serde_json::from_str(json)
        .map_err(|error| Status::invalid_argument(format!("{what} must be a JSON object ({error})")))
}
