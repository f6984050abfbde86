//! `abide inbox`, the decisions, and `abide answer`.

use abide_api::{AnswerRequest, DecideRequest, GetQuestionRequest, ListInboxRequest};
use abide_documents::builtin::lease_scope;
use abide_proto::{
    question::{Action, Question, Request},
    run::{Approval, Decision, Waiting},
};
use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Exit, Globals,
    door::ApiEndpoint,
    form,
    output::{self, short},
    render,
    values::pairs,
};

/// What a person says to an approval.
pub struct Ruling {
    pub decision: Decision,
    pub comment: Option<String>,
    pub arguments_json: Option<String>,
    pub all: bool,
}

impl From<Decision> for Ruling {
    fn from(decision: Decision) -> Self {
        Self { decision, comment: None, arguments_json: None, all: false }
    }
}

impl Ruling {
    pub fn on(self, globals: &Globals, approval: String) -> DecideRequest {
        let Self { decision, comment, arguments_json, all } = self;
        DecideRequest {
            org: globals.org.clone(),
            approval,
            decision: decision.to_string(),
            comment,
            arguments_json,
            all,
        }
    }
}

pub async fn list(globals: &Globals) -> Result<Exit> {
    let request = ListInboxRequest { org: globals.org.clone(), ..Default::default() };
    let inbox = ApiEndpoint::api().await?.list_inbox(request).await?.into_inner();
    let (total, waiting) = (inbox.total, Waiting::try_from(inbox)?);
    if total > 1000 {
        output::warning(&format!("these are the oldest 1,000 of {total}; the console has them all"));
    }
    if globals.json {
        output::json(&waiting);
    } else if waiting.is_empty() {
        output::note("Nothing waits for you.");
    } else {
        render::waiting(&waiting).for_each(|entry| output::out(entry + "\n"));
        output::note(render::next_step(globals, &waiting) + ".");
    }
    Ok(Exit::Done)
}

pub async fn decide(globals: &Globals, approval: String, ruling: Ruling) -> Result<Exit> {
    let (decision, all) = (ruling.decision, ruling.all);
    let approval: Approval = ApiEndpoint::api()
        .await?
        .decide(ruling.on(globals, approval))
        .await?
        .into_inner()
        .approval
        .unwrap_or_default()
        .try_into()?;
    if globals.json {
        let mut decided = json!(approval);
        decided["decision"] = json!(decision);
        output::json(&decided);
    } else {
        let attach = globals.suggest(format_args!("attach {}", short(approval.run)));
        let others = match approval.server.as_str() {
            "" => lease_scope("", &approval.tool).to_owned(),
            server => format!("calls to {server}"),
        };
        let lease = if all {
            format!(", as are this run's open and later {others}, except those with something new to weigh")
        } else {
            String::new()
        };
        let tool = render::tool_name(&approval.server, &approval.tool);
        output::out(format_args!("{tool} is {decision}{lease}. Follow its run with `{attach}`."));
    }
    Ok(Exit::Done)
}

pub async fn answer(globals: &Globals, id: String, fields: Vec<String>, decline: bool) -> Result<Exit> {
    let mut api = ApiEndpoint::api().await?;
    let content_json = match &fields[..] {
        [json] if json.trim_start().starts_with('{') => json.clone(),
        fields => {
            let request = GetQuestionRequest { org: globals.org.clone(), question: id.clone() };
            let question: Question =
                api.get_question(request).await?.into_inner().question.unwrap_or_default().try_into()?;
            let schema = if let Request::Form { schema, .. } = &question.request { schema } else { &Value::Null };
            let typed = match (&form::fields(schema).collect::<Vec<_>>()[..], fields) {
                (_, [outcome, rest @ ..]) if question.is_a_tasks() && !outcome.contains('=') => {
                    pairs("`abide answer`", &[&[format!("outcome={outcome}")], rest].concat())?
                }
                ([(name, _)], [text])
                    if !text.starts_with(&format!("{name}="))
                        && (question.server.is_empty() || !text.contains('=')) =>
                {
                    [((*name).clone(), text.clone())].into()
                }
                _ => pairs("`abide answer`", fields)?,
            };
            Value::from_iter(typed.iter().map(|(name, text)| (name, form::value(&schema["properties"][name], text))))
                .to_string()
        }
    };
    let request = AnswerRequest { org: globals.org.clone(), question: id, decline, content_json };
    let question: Question = api.answer(request).await?.into_inner().question.unwrap_or_default().try_into()?;
    if globals.json {
        let mut answered = json!(question);
        answered["action"] = json!(if decline { Action::Decline } else { Action::Accept });
        output::json(&answered);
    } else {
        let attach = globals.suggest(format_args!("attach {}", short(question.run)));
        output::out(format_args!(
            "The question is {}. Follow its run with `{attach}`.",
            if decline { "declined" } else { "answered" }
        ));
    }
    Ok(Exit::Done)
}
