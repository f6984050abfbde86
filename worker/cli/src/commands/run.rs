//! The commands that start a run: `abide run`, `chat`, `fork` and `recover`.

use std::{io::Read, os::unix::fs::FileTypeExt, path::Path};

use abide_api::{Fork, RecoverRunRequest, StartRunRequest};
use abide_documents::{Kind, MAX_FILE_BYTES};
use abide_proto::run::{Run, RunState};
use anyhow::{Context, Result};
use clap::Args;

use crate::{
    commands::run_options::{RunOptions, SessionArgs},
    connection::Api,
    endpoint::ApiEndpoint,
    exit::{Exit, UsageError},
    follow,
    globals::Globals,
    inputs, output,
    output::{DIM, short},
    prompt::Prompt,
    queries::fetch_run,
    run_ref::RunRef,
    run_report::report_state,
    sources::{Sources, has_document_extension, print_diagnostics, report_diagnostics},
    values::{ValueArgs, json_or_text, metadata_pairs, pairs},
};

#[derive(Args)]
pub struct RunArgs {
    /// The name of an agent or a workflow, or a file with one, which is applied first
    #[arg(value_name = "NAME|FILE")]
    pub agent: String,
    /// What to tell the agent, or the workflow's input (JSON, or else text); read from stdin if that is a pipe or a file
    pub message: Option<String>,
    /// A field of the input, whose value is JSON, or else text
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "message")]
    pub input: Vec<String>,
    /// Which one is meant, if an agent and a workflow have the name
    #[arg(long, value_name = "agent|workflow")]
    pub kind: Option<Kind>,
    /// Print the run's id, and do not follow it
    #[arg(short, long)]
    pub detach: bool,
    /// The same id with the same input gives the same run
    #[arg(long, value_name = "ID")]
    pub request_id: Option<String>,
    #[command(flatten)]
    pub session: SessionArgs,
    #[command(flatten)]
    pub options: RunOptions,
}

#[derive(Args)]
pub struct ChatArgs {
    #[arg(value_name = "NAME|FILE")]
    agent: String,
    #[command(flatten)]
    session: SessionArgs,
    #[command(flatten)]
    options: RunOptions,
}

#[derive(Args)]
pub struct RecoverArgs {
    #[command(flatten)]
    run: RunRef,
    /// Print the run's id, and do not follow it
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    values: ValueArgs,
}

#[derive(Args)]
pub struct ForkArgs {
    #[command(flatten)]
    run: RunRef,
    /// What to tell the agent there; by default it goes on with the run's own message
    message: Option<String>,
    /// The last model call to keep, with its results; by default the latest
    #[arg(long, value_name = "N")]
    step: Option<u32>,
    /// Print the run's id, and do not follow it
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    options: RunOptions,
}

/// An agent or a workflow that has been applied, with a connection to its worker.
struct Target {
    globals: Globals,
    endpoint: ApiEndpoint,
    api: Api,
    agent: String,
    kind: Option<Kind>,
}

pub async fn run(globals: &Globals, args: RunArgs) -> Result<Exit> {
    let mut target = match Target::named(globals, args.agent, args.kind).await? {
        Ok(target) => target,
        Err(exit) => return Ok(exit),
    };
    let request = target.request(&args.options, Some(args.session)).await?;
    let fields = pairs("--input", &args.input)?.into_iter().map(|(key, value)| (key, json_or_text(value)));
    let message = if args.input.is_empty() {
        message(args.message)?
    } else {
        Some(serde_json::Value::from_iter(fields).to_string())
    };
    let run = target.start(StartRunRequest { message, request_id: args.request_id, ..request }).await?;
    target.follow(run, args.detach).await
}

pub async fn chat(globals: &Globals, args: ChatArgs) -> Result<Exit> {
    let ChatArgs { agent, session, options } = args;
    let mut target = match Target::named(globals, agent, Some(Kind::Agent)).await? {
        Ok(target) => target,
        Err(exit) => return Ok(exit),
    };
    let mut request = target.request(&options, Some(session)).await?;
    let mut prompt = Prompt::new();
    if Prompt::is_possible() {
        output::note(format_args!(
            "{DIM}Talking with {}. Ctrl-D ends the conversation.{DIM:#}",
            output::line(&target.agent)
        ));
    }
    let mut exit = Exit::Done;
    while let Some(message) = prompt.message().await {
        target.api = target.endpoint.open().await?.api;
        let run = target.start(StartRunRequest { message: Some(message), ..request.clone() }).await?;
        request.session = Some(run.session.to_string());
        request.context_from = None;
        request.session_metadata.clear();
        request.attachments.clear();
        let Some((run, shown)) =
            follow::until_ended_or_waiting(&target.globals, &target.endpoint, run.id.to_string(), &mut prompt).await?
        else {
            return Ok(Exit::Interrupted);
        };
        exit = report_state(&target.globals, &run, shown);
        if !run.state.is_final() || (run.state != RunState::Completed && !Prompt::is_possible()) {
            break;
        }
    }
    if let Some(session) = request.session {
        let again =
            target.globals.suggest(format_args!("chat {} --session {}", output::line(&target.agent), short(session)));
        output::note(format_args!("{DIM}Continue with `{again}`.{DIM:#}"));
    }
    Ok(exit)
}

pub async fn fork(globals: &Globals, args: ForkArgs) -> Result<Exit> {
    let ForkArgs { run: RunRef { run }, message, step, detach, options } = args;
    let fork = Fork { run, step };
    let mut target = Target::of_run(globals, &fork.run).await?;
    let request = target.request(&options, None).await?;
    let run = target.start(StartRunRequest { message, fork: Some(fork), ..request }).await?;
    target.follow(run, detach).await
}

pub async fn recover(globals: &Globals, args: RecoverArgs) -> Result<Exit> {
    let RecoverArgs { run: RunRef { run }, detach, values } = args;
    let mut target = Target::of_run(globals, &run).await?;
    let values = Some(values.gather(globals, &target.endpoint, &mut target.api, Kind::Agent, &target.agent).await?);
    let recovered = target.api.recover_run(RecoverRunRequest { org: globals.org.clone(), run, values }).await?;
    target.follow(recovered.into_inner().run.unwrap_or_default().try_into()?, detach).await
}

impl Target {
    /// If `name` is a file, that is applied first. The inner error means that it is invalid, and its errors have been printed.
    async fn named(globals: &Globals, name: String, kind: Option<Kind>) -> Result<Result<Self, Exit>> {
        let sources = names_a_file(&name).then(|| Sources::read(&[name.clone().into()], &[], globals)).transpose()?;
        if let Some(sources) = sources.as_ref().filter(|sources| !sources.errors.is_empty()) {
            return Ok(Err(report_diagnostics(globals, &sources.errors)));
        }
        let (org, agent, kind) = match &sources {
            Some(sources) => only_runnable_document(sources, &name, kind, globals)?,
            None => (globals.org.clone(), name, kind),
        };
        let (endpoint, mut api) = open(globals).await?;
        if let Some(sources) = sources {
            print_diagnostics(&sources.apply(&mut api, globals).await?.1);
        }
        Ok(Ok(Self { globals: Globals { org, ..globals.clone() }, endpoint, api, agent, kind }))
    }

    async fn of_run(globals: &Globals, run: &str) -> Result<Self> {
        let (endpoint, mut api) = open(globals).await?;
        let agent = fetch_run(&mut api, globals, run.to_owned()).await?.agent;
        Ok(Self { globals: globals.clone(), endpoint, api, agent, kind: None })
    }

    async fn request(&mut self, options: &RunOptions, session: Option<SessionArgs>) -> Result<StartRunRequest> {
        let (session, context_from, metadata) =
            session.map(|args| (args.session, args.context_from, args.metadata)).unwrap_or_default();
        Ok(StartRunRequest {
            org: self.globals.org.clone(),
            name: self.agent.clone(),
            kind: self.kind.map(|kind| kind.to_string()),
            session,
            context_from,
            session_metadata: metadata_pairs(&metadata)?,
            model: options.model.clone().map(with_absolute_script).transpose()?,
            values: Some(
                options.values.gather(&self.globals, &self.endpoint, &mut self.api, Kind::Agent, &self.agent).await?,
            ),
            approve_all: options.approve_all,
            unattended: options.unattended,
            workspace: inputs::workspace(&options.workspace)?,
            attachments: inputs::attachments(&options.attach)?,
            skills: options.skill.clone(),
            plan: options.plan,
            ..Default::default()
        })
    }

    async fn start(&mut self, request: StartRunRequest) -> Result<Run> {
        Ok(self.api.start_run(request).await?.into_inner().run.unwrap_or_default().try_into()?)
    }

    async fn follow(&self, run: Run, detach: bool) -> Result<Exit> {
        if !detach {
            output::note(format_args!("{DIM}Run {} of {}{DIM:#}", short(run.id), run.agent));
            return follow::attach(&self.globals, &self.endpoint, run.id.to_string()).await;
        }
        if self.globals.json {
            output::json(&run)
        } else {
            output::out(run.id)
        }
        Ok(Exit::Done)
    }
}

async fn open(globals: &Globals) -> Result<(ApiEndpoint, Api)> {
    let endpoint = globals.endpoint()?;
    let connection = endpoint.open().await?;
    endpoint.check_same_temporal(&connection.status)?;
    Ok((endpoint, connection.api))
}

fn names_a_file(name: &str) -> bool {
    name.contains('/') || has_document_extension(Path::new(name))
}

/// Gives the document's organisation, slug and kind. A workflow is preferred to the agents that it may call.
fn only_runnable_document(
    sources: &Sources,
    file: &str,
    kind: Option<Kind>,
    globals: &Globals,
) -> Result<(String, String, Option<Kind>)> {
    let of = |kind| {
        sources.documents.iter().map(|located| &located.document).filter(move |document| document.kind() == kind)
    };
    let kind = kind.unwrap_or(if of(Kind::Workflow).count() > 0 { Kind::Workflow } else { Kind::Agent });
    match &of(kind).map(|document| &document.metadata).collect::<Vec<_>>()[..] {
        [only] => Ok((only.org.clone().unwrap_or(globals.org.clone()), only.slug.clone(), Some(kind))),
        [] => Err(UsageError(format!("{file} holds no {kind}")).into()),
        several => {
            let slugs = several.iter().map(|one| one.slug.as_str()).collect::<Vec<_>>().join(", ");
            let noun = kind.to_string().to_lowercase();
            Err(UsageError(format!(
                "{file} holds several {noun}s ({slugs}); use `abide apply -f {file}`, then run one by its name"
            ))
            .into())
        }
    }
}

fn message(given: Option<String>) -> Result<Option<String>> {
    // Stdin is read only if it is a file or a pipe. A socket that a supervisor left open might never end.
    let piped = || std::fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.is_file() || stdin.file_type().is_fifo());
    match given {
        Some(text) if text != "-" => Ok(Some(text)),
        None if !piped() => Ok(None),
        _ => {
            let mut bytes = Vec::new();
            std::io::stdin()
                .take(MAX_FILE_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
                .context("cannot read the message from stdin")?;
            let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
            Ok(Some(text).filter(|text| !text.is_empty() || given.is_some()))
        }
    }
}

/// A path on the command line is relative to the working folder, and not to the agent's file.
fn with_absolute_script(model: String) -> Result<String> {
    Ok(match model.strip_prefix("script/").filter(|file| !file.is_empty()) {
        Some(file) => format!("script/{}", std::path::absolute(file)?.display()),
        None => model,
    })
}
