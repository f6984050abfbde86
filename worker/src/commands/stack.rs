//! `abide up` and `down`.

use abide_cli::{Exit, Globals, output, print_status};
use abide_sandbox_drivers::{Driver, Process};
use anyhow::Result;
use serde_json::json;

use crate::{
    autostart,
    local::{at_login, daemon, daemon::InheritedSettings, dev_server::DevServer, home::Home},
};

pub async fn up(globals: &Globals, at_login: bool) -> Result<Exit> {
    if at_login {
        let file = at_login::enable(&Home::from_env()?)?;
        output::note(format_args!(
            "It starts whenever you log in, by {}. `abide down --at-login` ends that.",
            file.display()
        ));
    }
    let endpoint = autostart::endpoint(Home::from_env()?, InheritedSettings::All);
    let before = endpoint.try_connect().await?;
    let status = endpoint.open().await?.status;
    endpoint.check_same_temporal(&status)?;
    if !globals.json && before.is_some_and(|before| before.status.pid == status.pid) {
        output::note("A worker runs already. To give it this shell's keys and settings, run `abide down` first.");
    }
    print_status(globals, &endpoint, &status);
    Ok(Exit::Done)
}

pub async fn down(globals: &Globals, at_login: bool) -> Result<Exit> {
    let home = Home::from_env()?;
    if at_login {
        at_login::disable(&home)?;
        output::note("It no longer starts when you log in.");
    }
    let mut stopped = daemon::stop(&home).await?;
    // A worker that was killed has left its dev server behind.
    let workers_lock = home.lock("workers").try_take()?;
    if workers_lock.is_some() {
        stopped |= DevServer(&home).stop().await?;
        let sandboxes = Process::new(std::env::current_exe()?, home.path());
        for name in sandboxes.list().await?.keys() {
            sandboxes.stop(name).await?;
        }
    }
    match (stopped, workers_lock) {
        (_, workers_lock) if globals.json => {
            output::json(&json!({"stopped": stopped, "running": workers_lock.is_none()}))
        }
        (_, None) => {
            output::out("Stopped one worker. Another still runs for this home; run `abide down` again to stop it too.")
        }
        (true, _) => output::out("Stopped. Runs that had not ended go on when a worker is back."),
        (false, _) => output::out("Nothing was running."),
    }
    Ok(Exit::Done)
}
