//! `abide token`, `audit`, `gc` and `reseal`.

use std::time::Duration;

use abide_api::*;
use abide_proto::{
    access::{AuditEntry, GarbageReport, Permission, Token},
    wording::count,
};
use anyhow::Result;
use clap::{Args, Subcommand, builder::PossibleValuesParser};
use serde_json::json;
use strum::VariantNames;

use crate::{
    connection::Api, endpoint::ApiEndpoint, exit::Exit, globals::Globals, output, output::line, render::local_time,
};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token for a person in the organisation; its secret is printed only this once
    Create {
        /// The person's id
        person: String,
        /// What decisions and MCP servers know the person by, in place of the id
        #[arg(long)]
        email: Option<String>,
        /// With commas between several; `run` and `approve` include `read`, and `admin` includes all
        #[arg(long, required = true, value_delimiter = ',', value_parser = PossibleValuesParser::new(Permission::VARIANTS))]
        permissions: Vec<String>,
        /// Such as 12h or 90d; by default it does not expire
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        expires_in: Option<Duration>,
    },
    /// List the organisation's tokens
    List,
    /// End a token at once
    Revoke { id: String },
    /// Print a run's own token, which can read that run and send it events until it ends
    Run { run: String },
}

#[derive(Args)]
pub struct AuditArgs {
    #[arg(long, default_value_t = 50)]
    limit: u32,
    /// Only entries before this one
    #[arg(long, value_name = "SEQ")]
    before: Option<u64>,
}

#[derive(Args)]
pub struct GcArgs {
    /// Also remove the runs that ended longer ago, such as 30d: those of --org, or without it of every organisation
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    keep: Option<Duration>,
    /// How long content is set aside before a later gc deletes it; 0s is safe only while nothing runs or is applied
    #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "1h")]
    grace: Duration,
    /// Count the runs that would go, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    abide_dsl::duration::of_text(text).ok_or("give a time such as 90s, 12h or 30d")
}

/// Warns before it starts a local worker, since an operator may have meant the worker of a system service.
async fn api(globals: &Globals) -> Result<Api> {
    let endpoint = globals.endpoint()?;
    if let ApiEndpoint::Local { stack, autostart: true } = &endpoint
        && endpoint.try_connect().await?.is_none()
    {
        output::warning(&format!(
            "no worker runs in {}, so one is started. If you mean a service's, set ABIDE_HOME to its home",
            stack.home().display()
        ));
    }
    Ok(endpoint.open().await?.api)
}

pub async fn token(globals: &Globals, command: TokenCommand) -> Result<Exit> {
    let mut api = api(globals).await?;
    let org = globals.org.clone();
    match command {
        TokenCommand::Create { person, email, permissions, expires_in } => {
            let request = CreateTokenRequest {
                org,
                person,
                email,
                permissions,
                lifetime_seconds: expires_in.map(|time| time.as_secs()),
            };
            let CreateTokenResponse { secret, token_json } = api.create_token(request).await?.into_inner();
            let token: Token = from_json(token_json)?;
            if !globals.json {
                output::note(format_args!(
                    "Token {} for {} in {}. Set ABIDE_TOKEN to this; it is not shown again.",
                    token.id,
                    line(&token.person),
                    line(&token.org)
                ));
            }
            print_secret(globals, json!(token), secret);
        }
        TokenCommand::Run { run } => print_secret(
            globals,
            json!({}),
            api.get_run_token(GetRunTokenRequest { org, run }).await?.into_inner().secret,
        ),
        TokenCommand::Revoke { id } => {
            let token: Token =
                from_json(api.revoke_token(RevokeTokenRequest { org, id }).await?.into_inner().token_json)?;
            if globals.json {
                output::json(&token)
            } else {
                output::out(format_args!("Token {} of {} is revoked.", token.id, line(&token.person)))
            }
        }
        TokenCommand::List => {
            let tokens = api.list_tokens(ListTokensRequest { org }).await?.into_inner().tokens_json;
            match &tokens.into_iter().map(from_json).collect::<Result<Vec<Token>, _>>()?[..] {
                tokens if globals.json => output::json(&tokens),
                [] => output::note("There is no token yet. Make one with `abide token create`."),
                tokens => output::table(
                    ["ID", "PERSON", "EMAIL", "PERMISSIONS", "CREATED", "ENDS"],
                    tokens.iter().map(token_row),
                ),
            }
        }
    }
    Ok(Exit::Done)
}

fn print_secret(globals: &Globals, mut token: serde_json::Value, secret: String) {
    token["secret"] = secret.as_str().into();
    if globals.json { output::json(&token) } else { output::out(secret) }
}

fn token_row(token: &Token) -> [String; 6] {
    let ends = token.revoked_at.map(|at| format!("revoked {}", local_time(at))).or(token.expires_at.map(local_time));
    let permissions = token.permissions.iter().map(Permission::to_string).collect::<Vec<_>>().join(",");
    [
        token.id.clone(),
        line(&token.person),
        line(token.email.as_deref().unwrap_or("-")),
        permissions,
        local_time(token.created_at),
        ends.unwrap_or("never".into()),
    ]
}

pub async fn audit(globals: &Globals, args: AuditArgs) -> Result<Exit> {
    let AuditArgs { limit, before } = args;
    let entries = api(globals)
        .await?
        .list_audit(ListAuditRequest { org: globals.org.clone(), limit, before })
        .await?
        .into_inner()
        .entries_json;
    let row = |entry: &AuditEntry| {
        let outcome = entry.outcome.clone().unwrap_or("unknown".into());
        [
            entry.seq.to_string(),
            local_time(entry.at),
            line(&entry.who),
            entry.action.clone(),
            outcome,
            output::excerpt(&entry.subject, 200),
        ]
    };
    match &entries.into_iter().map(from_json).collect::<Result<Vec<AuditEntry>, _>>()?[..] {
        entries if globals.json => output::json(&entries),
        [] => output::note("The audit log has no such entry."),
        entries => output::table(["SEQ", "AT", "WHO", "ACTION", "OUTCOME", "SUBJECT"], entries.iter().map(row)),
    }
    Ok(Exit::Done)
}

pub async fn gc(globals: &Globals, GcArgs { keep, grace, dry_run }: GcArgs) -> Result<Exit> {
    let request = CollectGarbageRequest {
        org: globals.org.clone(),
        keep_seconds: keep.map(|keep| keep.as_secs()),
        grace_seconds: grace.as_secs(),
        dry_run,
        all_orgs: globals.org.is_empty(),
    };
    let report: GarbageReport =
        from_json(api(globals).await?.collect_garbage(request).await?.into_inner().report_json)?;
    let runs = count(report.runs as usize, "run");
    let contents = count(report.contents as usize, "blob");
    if globals.json {
        output::json(&report);
    } else if dry_run {
        output::out(format_args!("Would remove {runs}, and {contents} that nothing needs already."));
    } else {
        output::out(format_args!("Removed {runs}, and {contents} of {:.1} MB.", report.bytes as f64 / 1e6));
    }
    if report.awaited > 0 && !globals.json {
        let runs = count(report.awaited as usize, "old run");
        output::note(match &report.temporal_error {
            None => format!("Kept {runs} for an `abide.Run` that is still open."),
            Some(error) => format!(
                "Kept {runs} that an `abide.Run` may still need, since Temporal does not answer ({}). Run `abide gc` again once it does.",
                output::line(error)
            ),
        });
    }
    if report.set_aside > 0 && !globals.json && !dry_run {
        let grace = jiff::SignedDuration::from_secs(grace.as_secs() as i64);
        output::note(format_args!(
            "Set aside {} that nothing needs. Run `abide gc` again in {grace:#} to free their space.",
            count(report.set_aside as usize, "blob")
        ));
    }
    Ok(Exit::Done)
}

pub async fn reseal(globals: &Globals) -> Result<Exit> {
    let resealed = api(globals).await?.reseal(ResealRequest { org: globals.org.clone() }).await?.into_inner().resealed;
    match globals.json {
        true => output::json(&json!({"resealed": resealed})),
        false => output::out(format_args!(
            "Encrypted {} anew. All now have this worker's first key.",
            count(resealed as usize, "secret")
        )),
    }
    Ok(Exit::Done)
}
