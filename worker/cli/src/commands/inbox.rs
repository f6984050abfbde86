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
    decision::ApprovalDecision,
    exit::Exit,
    globals::Globals,
    output,
    output::short,
    render,
    render::form,
    values::{metadata_pairs, pairs},
};

#[derive(Args)]
pub struct InboxArgs {
    /// Begin with the newest, in place of the oldest
    #[arg(long)]
    newest: bool,
    /// Only what runs of this agent or workflow wait for
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only calls of this tool, as TOOL or SERVER/TOOL
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Only sessions with this metadata
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Vec<String>,
    /// Only what your decision would count for
    #[arg(long)]
    mine: bool,
    /// How many to list
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
    /// Go on after the page that has printed this
    #[arg(long)]
    cursor: Option<String>,
}

/// What `abide inbox --json` prints.
#[derive(serde::Serialize)]
struct InboxPage<'a> {
    #[serde(flatten)]
    waiting: &'a Waiting,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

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

pub async fn list(globals: &Globals, args: InboxArgs) -> Result<Exit> {
    let InboxArgs { newest, agent, tool, metadata, mine, limit, cursor } = args;
    let is_whole_inbox = agent.is_none() && tool.is_none() && metadata.is_empty() && !mine && cursor.is_none();
    let metadata = metadata_pairs(&metadata)?;
    let org = globals.org.clone();
    let mut request = ListInboxRequest { org, limit, cursor, newest_first: newest, agent, tool, metadata, mine };
    let mut api = globals.api().await?;
    let mut waiting = Waiting::default();
    // The API's page can be short although more follow.
    loop {
        let mut response = api.list_inbox(request.clone()).await?.into_inner();
        request.cursor = response.next_cursor.take();
        let page = Waiting::try_from(response)?;
        request.limit = request.limit.saturating_sub(page.len() as u32);
        waiting.approvals.extend(page.approvals);
        waiting.questions.extend(page.questions);
        waiting.operations.extend(page.operations);
        waiting.reviews.extend(page.reviews);
        if request.cursor.is_none() || request.limit == 0 {
            break;
        }
    }

    if globals.json {
        let page = InboxPage { waiting: &waiting, next_cursor: request.cursor };
        output::json(&page);
        return Ok(Exit::Done);
    }
    if waiting.is_empty() {
        output::note(if is_whole_inbox { "Nothing waits for you." } else { "Nothing like that waits." });
    } else {
        render::waiting(&waiting).for_each(|entry| output::out(entry + "\n"));
        output::note(render::next_step(globals, &waiting) + ".");
    }
    if let Some(cursor) = request.cursor {
        let other_end = if newest { "" } else { " `--newest` begins with the newest." };
        output::note(format!("There are more. For the next page, add `--cursor {cursor}`.{other_end}"));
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
        decided["decision"] = if approval.pending_progress().is_some() { Value::Null } else { json!(decision) };
        output::json(&decided);
    } else if let Some(progress) = approval.pending_progress() {
        let tool = render::tool_name(&approval.server, &approval.tool);
        let progress = output::line(&progress.to_string());
        output::out(format_args!("{tool} still waits, as approval {}: {progress}.", short(approval.id)));
    } else {
        let attach = globals.suggest(format_args!("attach {}", short(approval.run)));
        let others = match approval.server.as_str() {
            "" => blanket_approval_scope("", &approval.tool).to_owned(),
            server => format!("calls to {server}"),
        };
        let blanket_approval = if all {
            format!(
                ", as are this run's open and later {others}, except those with approvers or with something new to weigh"
            )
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
    let content = Some(abide_api::Json { text: content_json });
    let request = AnswerRequest { org: globals.org.clone(), question: id, decline, content };
    let question: Question = api.answer(request).await?.into_inner().question.unwrap_or_default().try_into()?;
    if globals.json {
        let mut answered = json!(question);
        let action = if decline { Action::Decline } else { Action::Accept };
        answered["action"] = if question.pending_progress().is_some() { Value::Null } else { json!(action) };
        output::json(&answered);
    } else if let Some(progress) = question.pending_progress() {
        output::out(format_args!("The question still waits: {}.", output::line(&progress.to_string())));
    } else {
        let attach = globals.suggest(format_args!("attach {}", short(question.run)));
        output::out(format_args!(
            "The question is {}. Follow its run with `{attach}`.",
            if decline { "declined" } else { "answered" }
        ));
    }
    Ok(Exit::Done)
}
