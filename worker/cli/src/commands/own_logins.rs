//! `abide logins` and `abide logout`.

use abide_api::{DeleteLoginRequest, ListLoginsRequest};
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use serde_json::json;

use crate::{exit::Exit, globals::Globals, output, output::line, render::local_time};

#[derive(Args)]
pub struct OwnerArgs {
    /// Somebody else, such as ada@example.com or end-user:ann. It needs the permission `admin`
    #[arg(long)]
    user: Option<String>,
}

#[derive(Args)]
pub struct LogoutArgs {
    server: String,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub async fn list(globals: &Globals, owner: OwnerArgs) -> Result<Exit> {
    let api = globals.api().await?;
    let request = ListLoginsRequest { org: globals.org.clone(), user: owner.user, ..Default::default() };
    let mut logins = Vec::new();
    for login in abide_api::list_all!(api.list_logins(request).logins)? {
        logins.push((login.server, Timestamp::from_second(login.logged_in_at.unwrap_or_default().seconds)?));
    }
    if globals.json {
        let as_json = |(server, at)| json!({"server": server, "logged_in_at": at});
        output::json(&logins.into_iter().map(as_json).collect::<Vec<_>>());
    } else if logins.is_empty() {
        output::note("There are no logins to servers with `auth.per_user`.");
    } else {
        output::table(["SERVER", "LOGGED IN"], logins.iter().map(|(server, at)| [line(server), local_time(*at)]));
    }
    Ok(Exit::Done)
}

pub async fn log_out(globals: &Globals, LogoutArgs { server, owner }: LogoutArgs) -> Result<Exit> {
    let request = DeleteLoginRequest { org: globals.org.clone(), server: server.clone(), user: owner.user };
    globals.api().await?.delete_login(request).await?;
    if globals.json {
        output::json(&json!({"server": server, "logged_in": false}));
    } else {
        output::out(format_args!("Logged out of {}. A run that needs it asks again.", line(&server)));
    }
    Ok(Exit::Done)
}
