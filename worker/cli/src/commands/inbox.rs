//! `abide inbox`, the decisions, and `abide answer`.

use abide_api::{AnswerRequest, GetQuestionRequest, ListInboxRequest};
use abide_documents::builtin::blanket_approval_scope;
use abide_proto::{
    question::{Action, Question, Request},
    run::{Approval, Decision, Waiting},
};
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use crate::{
    decision::ApprovalDecision, exit::Exit, globals::Globals, output, output::short, render, render::form,
    values::pairs,
};

#[derive(Args)]
pub struct ApprovalRef {
    /// The approval's id, or the start of it, as in `abide inbox`
    pub id: String,
}

#[derive(Args)]
pub struct ApproveArgs {
    #[command(flatten)]
    approval: ApprovalRef,
    /// Also let all other calls to its server, or of its built-in kind, run until this run ends
    #[arg(long)]
    all: bool,
    /// Run it with these arguments, in place of the model's
    #[arg(long, value_name = "JSON")]
    args: Option<String>,
}

#[derive(Args)]
pub struct RejectArgs {
    #[command(flatten)]
    approval: ApprovalRef,
    /// What to tell the model
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
}

#[derive(Args)]
pub struct AnswerArgs {
    /// The question's id, or the start of it, as in `abide inbox`
    id: String,
    /// The form's fields, or one JSON object, or the value of its only field, or a task's outcome; those left out take their defaults
    #[arg(value_name = "FIELD=VALUE")]
    fields: Vec<String>,
    /// Refuse to answer
    #[arg(long, conflicts_with = "fields")]
    decline: bool,
}

pub async fn list(globals: &Globals) -> Result<Exit> {
    let request = ListInboxRequest { org: globals.org.clone(), ..Default::default() };
    let inbox = globals.api().await?.list_inbox(request).await?.into_inner();
    let total = inbox.total;
    let waiting = Waiting::try_from(inbox)?;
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

pub async fn approve(globals: &Globals, args: ApproveArgs) -> Result<Exit> {
    let approval_decision = ApprovalDecision { all: args.all, arguments_json: args.args, ..Decision::Approved.into() };
    decide(globals, args.approval.id, approval_decision).await
}

pub async fn reject(globals: &Globals, args: RejectArgs) -> Result<Exit> {
    decide(globals, args.approval.id, ApprovalDecision { comment: args.message, ..Decision::Rejected.into() }).await
}

pub async fn skip(globals: &Globals, approval: ApprovalRef) -> Result<Exit> {
    decide(globals, approval.id, Decision::Skipped.into()).await
}

async fn decide(globals: &Globals, approval: String, approval_decision: ApprovalDecision) -> Result<Exit> {
    let decision = approval_decision.decision;
    let all = approval_decision.all;
    let approval: Approval = globals
        .api()
        .await?
        .decide(approval_decision.into_request(globals, approval))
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
            "" => blanket_approval_scope("", &approval.tool).to_owned(),
            server => format!("calls to {server}"),
        };
        let blanket_approval = if all {
            format!(", as are this run's open and later {others}, except those with something new to weigh")
        } else {
            String::new()
        };
        let tool = render::tool_name(&approval.server, &approval.tool);
        output::out(format_args!("{tool} is {decision}{blanket_approval}. Follow its run with `{attach}`."));
    }
    Ok(Exit::Done)
}

pub async fn answer(globals: &Globals, args: AnswerArgs) -> Result<Exit> {
    let AnswerArgs { id, fields, decline } = args;
    let mut api = globals.api().await?;
    let content_json = match &fields[..] {
        [json] if json.trim_start().starts_with('{') => json.clone(),
        fields => {
            let request = GetQuestionRequest { org: globals.org.clone(), question: id.clone() };
            let question: Question =
                api.get_question(request).await?.into_inner().question.unwrap_or_default().try_into()?;
            let schema = if let Request::Form { schema, .. } = &question.request { schema } else { &Value::Null };
            let typed = match (&form::fields(schema).collect::<Vec<_>>()[..], fields) {
                (_, [outcome, rest @ ..]) if question.is_from_task() && !outcome.contains('=') => {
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
