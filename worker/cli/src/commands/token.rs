//! `abide token`.

use std::time::Duration;

use abide_api::{
    CreateEndUserTokenRequest, CreateTokenRequest, GetRunTokenRequest, ListTokensRequest, RevokeTokenRequest,
};
use abide_proto::{
    access::{Permission, Token},
    run_limits::Period,
};
use anyhow::Result;
use clap::{Args, Subcommand, builder::PossibleValuesParser};
use serde_json::json;
use strum::VariantNames;

use crate::{
    commands::admin::{api, duration},
    connection::Api,
    exit::Exit,
    globals::Globals,
    output,
    output::line,
    render::local_time,
    values::metadata_pairs,
};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token for a member of staff or an end user; its secret is printed only this once
    Create(Box<CreateArgs>),
    /// List the organisation's tokens
    List,
    /// End a token at once, with the tokens that it has made for end users
    Revoke { id: String },
    /// Print a run's own token, which can read that run and send it events until it ends
    Run { run: String },
}

#[derive(Args)]
pub struct CreateArgs {
    /// The person's id
    person: String,
    /// What decisions and MCP servers know the person by, in place of the id
    #[arg(long)]
    email: Option<String>,
    /// With commas between several; `run` and `approve` include `read`, and `admin` includes all
    #[arg(long, required_unless_present = "end_user", value_delimiter = ',', value_parser = PossibleValuesParser::new(Permission::VARIANTS))]
    permissions: Vec<String>,
    /// The person's groups, which approval rules name as group:NAME
    #[arg(long, visible_alias = "group", value_delimiter = ',')]
    groups: Vec<String>,
    /// The only agents and workflows that the token can see and start
    #[arg(long, value_delimiter = ',')]
    agents: Vec<String>,
    /// The only environments that it can use; an end user's runs get these
    #[arg(long, value_delimiter = ',')]
    environments: Vec<String>,
    /// Such as 12h or 90d; by default an end user's token lasts 1h, and any other does not expire
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    expires_in: Option<Duration>,
    /// The person is a user of your product, who sees only their own conversations
    #[arg(long, requires = "agents", conflicts_with_all = ["permissions", "email", "groups"])]
    end_user: bool,
    /// Metadata for the end user's new sessions
    #[arg(long, value_name = "KEY=VALUE", requires = "end_user", conflicts_with = "permissions")]
    metadata: Vec<String>,
    /// What the end user's runs may cost in a period, in US dollars
    #[arg(long, value_name = "USD", value_parser = micros, requires = "end_user", conflicts_with = "permissions")]
    max_cost_usd: Option<u64>,
    /// How many tokens the end user's runs may use in a period
    #[arg(long, value_name = "N", requires = "end_user", conflicts_with = "permissions")]
    max_total_tokens: Option<u64>,
    /// The period of those limits; by default a day
    #[arg(long, value_name = "day|month", requires = "end_user", conflicts_with = "permissions")]
    period: Option<Period>,
}

fn micros(dollars: &str) -> Result<u64, &'static str> {
    match dollars.parse::<f64>() {
        Ok(dollars) if dollars.is_finite() && dollars > 0.0 => Ok((dollars * 1e6).round().max(1.0) as u64),
        _ => Err("give an amount above zero, such as 0.50"),
    }
}

pub async fn token(globals: &Globals, command: TokenCommand) -> Result<Exit> {
    let mut api = api(globals).await?;
    let org = globals.org.clone();
    match command {
        TokenCommand::Create(args) => {
            let (secret, token) = create(&mut api, org, *args).await?;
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
        TokenCommand::Run { run } => {
            let secret = api.get_run_token(GetRunTokenRequest { org, run }).await?.into_inner().secret;
            print_secret(globals, json!({}), secret);
        }
        TokenCommand::Revoke { id } => {
            let revoked = api.revoke_token(RevokeTokenRequest { org, id }).await?.into_inner();
            let token: Token = revoked.token.unwrap_or_default().try_into()?;
            if globals.json {
                output::json(&token)
            } else {
                output::out(format_args!("Token {} of {} is revoked.", token.id, line(&token.person)))
            }
        }
        TokenCommand::List => {
            let request = ListTokensRequest { org, ..Default::default() };
            let tokens = abide_api::list_all!(api.list_tokens(request).tokens)?;
            match &tokens.into_iter().map(TryInto::try_into).collect::<Result<Vec<Token>, _>>()?[..] {
                tokens if globals.json => output::json(&tokens),
                [] => output::note("There is no token yet. Make one with `abide token create`."),
                tokens => output::table(
                    ["ID", "PERSON", "EMAIL", "PERMISSIONS", "CREATED", "ENDS", "DETAILS"],
                    tokens.iter().map(token_row),
                ),
            }
        }
    }
    Ok(Exit::Done)
}

/// Returns the secret and the token.
async fn create(api: &mut Api, org: String, args: CreateArgs) -> Result<(String, Token)> {
    let CreateArgs { person, email, permissions, groups, agents, environments, .. } = args;
    let lifetime_seconds = args.expires_in.map(|time| time.as_secs());
    if !args.end_user {
        let request =
            CreateTokenRequest { org, person, email, permissions, lifetime_seconds, groups, agents, environments };
        let made = api.create_token(request).await?.into_inner();
        return Ok((made.secret, made.token.unwrap_or_default().try_into()?));
    }
    let budget = abide_api::SpendingCap {
        period: args.period.map(|period| period.to_string()).unwrap_or_default(),
        max_cost_micros: args.max_cost_usd,
        max_total_tokens: args.max_total_tokens,
    };
    let request = CreateEndUserTokenRequest {
        org,
        end_user: person,
        agents,
        environments,
        metadata: metadata_pairs(&args.metadata)?,
        budget: if budget == Default::default() { None } else { Some(budget) },
        lifetime_seconds,
    };
    let made = api.create_end_user_token(request).await?.into_inner();
    Ok((made.secret, made.token.unwrap_or_default().try_into()?))
}

fn print_secret(globals: &Globals, mut token: serde_json::Value, secret: String) {
    token["secret"] = secret.as_str().into();
    if globals.json { output::json(&token) } else { output::out(secret) }
}

fn token_row(token: &Token) -> [String; 7] {
    let ends = token.revoked_at.map(|at| format!("revoked {}", local_time(at))).or(token.expires_at.map(local_time));
    let permissions = token.permissions.iter().map(Permission::to_string).collect::<Vec<_>>().join(",");
    let lists: [(&str, Vec<String>); 3] = [
        ("groups", token.groups.iter().cloned().collect()),
        ("agents", token.agents.iter().cloned().collect()),
        ("environments", token.environments.clone()),
    ];
    let mut details = Vec::new();
    for (what, names) in lists {
        if !names.is_empty() {
            details.push(format!("{what}={}", names.join(",")));
        }
    }
    [
        token.id.clone(),
        line(&token.person),
        line(token.email.as_deref().unwrap_or("-")),
        if token.end_user { "(end user)".into() } else { permissions },
        local_time(token.created_at),
        ends.unwrap_or("never".into()),
        if details.is_empty() { "-".into() } else { line(&details.join(" ")) },
    ]
}
