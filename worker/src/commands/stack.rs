//! `abide up`, `status`, `down` and `sandbox`.

use abide_api::GetStatusResponse;
use abide_sandbox_drivers::{Driver, Process};
use anyhow::{Result, bail};
use serde_json::json;

use super::{Exit, Globals, Misuse, door::ApiEndpoint, output};
use crate::{
    dial,
    local::{
        at_login,
        daemon::{self, Inheritance},
        dev_server::DevServer,
        home::Home,
    },
};

pub async fn up(globals: &Globals, at_login: bool) -> Result<Exit> {
    if at_login {
        let file = at_login::enable(&Home::from_env()?)?;
        output::note(format_args!(
            "It starts whenever you log in, by {}. `abide down --at-login` ends that.",
            file.display()
        ));
    }
    let door = ApiEndpoint::Local { home: Home::from_env()?, autostart: Some(Inheritance::All) };
    let (before, status) = (door.knock().await?, door.open().await?.status);
    check_same_temporal(&door, &status)?;
    if !globals.json && before.is_some_and(|before| before.status.pid == status.pid) {
        output::note("A worker runs already. To give it this shell's keys and settings, run `abide down` first.");
    }
    print_status(globals, &door, &status);
    Ok(Exit::Done)
}

pub async fn status(globals: &Globals) -> Result<Exit> {
    let door = ApiEndpoint::from_env()?;
    match (door.knock().await?, &door) {
        (Some(opened), _) => {
            print_status(globals, &door, &opened.status);
            return Ok(if opened.status.outage.is_some() { Exit::Failed } else { Exit::Done });
        }
        _ if globals.json => output::json(&json!({"running": false})),
        (None, ApiEndpoint::Remote { address, .. }) => output::out(format_args!("No worker answers at {address}.")),
        (None, ApiEndpoint::Local { home, .. }) => {
            output::out(format_args!("No worker runs for {}. Start one with `abide up`.", home.path().display()))
        }
    }
    Ok(Exit::Failed)
}

pub async fn down(globals: &Globals, at_login: bool) -> Result<Exit> {
    let home = Home::from_env()?;
    if at_login {
        at_login::disable(&home)?;
        output::note("It no longer starts when you log in.");
    }
    let mut stopped = daemon::stop(&home).await?;
    // A worker that was killed has left its dev server behind.
    let alone = home.lock("workers").try_take()?;
    if alone.is_some() {
        stopped |= DevServer(&home).stop().await?;
        let sandboxes = Process::new(std::env::current_exe()?, home.path());
        for name in sandboxes.list().await?.keys() {
            sandboxes.stop(name).await?;
        }
    }
    match (stopped, alone) {
        (_, alone) if globals.json => output::json(&json!({"stopped": stopped, "running": alone.is_none()})),
        (_, None) => {
            output::out("Stopped one worker. Another still runs for this home; run `abide down` again to stop it too.")
        }
        (true, _) => output::out("Stopped. Runs that had not ended go on when a worker is back."),
        (false, _) => output::out("Nothing was running."),
    }
    Ok(Exit::Done)
}

pub async fn sandbox() -> Result<Exit> {
    let ApiEndpoint::Remote { address, token } = ApiEndpoint::from_env()? else {
        bail!(Misuse("a worker starts this, with ABIDE_ADDRESS and ABIDE_TOKEN".into()))
    };
    let (workers, bearer) = (dial::endpoints(&address, dial::authority()?.as_deref())?, dial::bearer(&token)?);
    let work = abide_sandbox::inside::run(workers, bearer, Home::for_sandbox()?, std::env::current_exe()?);
    crate::serve::on_stop_signals()?.run_until_cancelled(work).await.map_or(Ok(Exit::Done), |why| bail!(why))
}

/// A worker that is running does not see this shell's TEMPORAL_ADDRESS, and the run would go somewhere else.
pub fn check_same_temporal(door: &ApiEndpoint, status: &GetStatusResponse) -> Result<()> {
    if let (ApiEndpoint::Local { .. }, Some(wanted)) = (door, crate::env("TEMPORAL_ADDRESS"))
        && !wanted
            .replace("localhost", "127.0.0.1")
            .contains(&status.temporal_address.replace("localhost", "127.0.0.1"))
    {
        bail!(
            "TEMPORAL_ADDRESS is {wanted}, but the worker that runs uses {}; stop it first with `abide down`",
            status.temporal_address
        );
    }
    Ok(())
}

fn print_status(globals: &Globals, door: &ApiEndpoint, status: &GetStatusResponse) {
    let home = if let ApiEndpoint::Local { home, .. } = door { Some(home) } else { None };
    let GetStatusResponse {
        pid,
        version,
        build,
        temporal_address,
        temporal_namespace,
        temporal_ui,
        dev_server_pid,
        outage,
        background,
        api_address,
        metrics_address,
        console_address,
        webhooks_address,
    } = status;
    if globals.json {
        return output::json(&json!({
            "running": true, "pid": pid, "version": version, "build": build, "home": home.map(|home| home.path().to_string_lossy()),
            "temporal_address": temporal_address, "temporal_namespace": temporal_namespace, "temporal_ui": temporal_ui,
            "dev_server_pid": dev_server_pid, "outage": outage, "api_address": api_address, "metrics_address": metrics_address,
            "console_address": console_address, "webhooks_address": webhooks_address,
        }));
    }
    let own = dev_server_pid.map(|pid| format!(" (the dev server, process {pid})")).unwrap_or_default();
    let fields = [
        ("worker", Some(format!("version {version}, process {pid}"))),
        ("temporal", Some(format!("{temporal_address}, namespace {temporal_namespace}{own}"))),
        ("outage", outage.clone()),
        ("api", api_address.clone()),
        ("metrics", metrics_address.clone()),
        ("console", console_address.clone()),
        ("webhooks", webhooks_address.as_ref().map(|address| format!("{address}/channels/ORG/NAME"))),
        ("web ui", temporal_ui.clone()),
        ("home", home.map(|home| home.path().display().to_string())),
        ("log", home.filter(|_| *background).map(|home| home.log_path("worker").display().to_string())),
    ];
    output::fields(fields);
}
