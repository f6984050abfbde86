//! `abide run`.

use std::{io::Read, os::unix::fs::FileTypeExt, path::Path};

use abide_proto::{
    api::StartRunRequest,
    document::{Kind, MAX_FILE_BYTES},
    run::Run,
};
use anyhow::{Context, Result};

use super::{
    Exit, Globals, Misuse,
    args::RunArgs,
    door::Door,
    follow,
    output::{self, DIM, short},
    resources::{Sources, has_document_extension, print_diagnostics, report_diagnostics},
    stack,
    values::pairs,
};

const DEFAULT_MESSAGE: &str = "Follow your instructions.";

pub async fn run(globals: &Globals, args: RunArgs) -> Result<Exit> {
    let session_metadata = pairs("--metadata", &args.metadata)?;
    let sources =
        names_a_file(&args.agent).then(|| Sources::read(&[args.agent.clone().into()], globals)).transpose()?;
    if let Some(sources) = sources.as_ref().filter(|sources| !sources.errors.is_empty()) {
        return Ok(report_diagnostics(globals, &sources.errors));
    }
    let (org, agent) = match &sources {
        Some(sources) => only_agent(sources, &args.agent, globals)?,
        None => (globals.org.clone(), args.agent),
    };
    let message = message(args.message)?;

    let door = Door::from_env()?;
    let opened = door.open().await?;
    stack::check_same_temporal(&door, &opened.status)?;
    let mut api = opened.api;
    if let Some(sources) = sources {
        print_diagnostics(&sources.apply(&mut api, globals).await?.1);
    }
    let globals = &Globals { json: globals.json, org };

    let values = args.values.gather(globals, &door, &mut api, Kind::Agent, &agent).await?;
    let request = StartRunRequest {
        org: globals.org.clone(),
        agent,
        message,
        session: args.session,
        request_id: args.request_id,
        model: args.model.map(with_absolute_script).transpose()?,
        values: Some(values),
        session_metadata,
        unattended: args.unattended,
        approve_all: args.approve_all,
    };
    let run: Run = api.start_run(request).await?.into_inner().run.unwrap_or_default().try_into()?;

    if !args.detach {
        output::note(format_args!("{DIM}Run {} of {}{DIM:#}", short(run.id), run.agent));
        return follow::attach(globals, &door, run.id.to_string()).await;
    }
    if globals.json {
        output::json(&run)
    } else {
        output::out(run.id)
    }
    Ok(Exit::Done)
}

fn names_a_file(name: &str) -> bool {
    name.contains('/') || has_document_extension(Path::new(name))
}

/// Its organisation and its slug.
fn only_agent(sources: &Sources, file: &str, globals: &Globals) -> Result<(String, String)> {
    let documents = sources.documents.iter().map(|located| &located.document);
    let agents: Vec<_> =
        documents.filter(|document| document.kind() == Kind::Agent).map(|document| &document.metadata).collect();
    match agents[..] {
        [agent] => Ok((agent.org.clone().unwrap_or(globals.org.clone()), agent.slug.clone())),
        [] => Err(Misuse(format!("{file} holds no Agent")).into()),
        _ => {
            let slugs = agents.iter().map(|agent| agent.slug.as_str()).collect::<Vec<_>>().join(", ");
            Err(Misuse(format!(
                "{file} holds several agents ({slugs}); use `abide apply -f {file}`, then run one by its name"
            ))
            .into())
        }
    }
}

fn message(given: Option<String>) -> Result<String> {
    // Only where input is really being fed in. A socket that a supervisor left open might never end.
    let piped = || std::fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.is_file() || stdin.file_type().is_fifo());
    match given {
        Some(text) if text != "-" => Ok(text),
        None if !piped() => Ok(DEFAULT_MESSAGE.into()),
        _ => {
            let mut bytes = Vec::new();
            std::io::stdin()
                .take(MAX_FILE_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
                .context("cannot read the message from stdin")?;
            let text = String::from_utf8_lossy(&bytes).into_owned();
            Ok(if text.is_empty() && given.is_none() { DEFAULT_MESSAGE.into() } else { text })
        }
    }
}

/// A path on the command line starts from here, not from the agent's file.
fn with_absolute_script(model: String) -> Result<String> {
    Ok(match model.strip_prefix("script/").filter(|file| !file.is_empty()) {
        Some(file) => format!("script/{}", std::path::absolute(file)?.display()),
        None => model,
    })
}
