//! `abide status`.

use abide_api::GetStatusResponse;
use anyhow::Result;
use serde_json::json;

use crate::{endpoint::ApiEndpoint, exit::Exit, globals::Globals, output};

pub async fn status(globals: &Globals) -> Result<Exit> {
    let endpoint = globals.endpoint()?;
    match (endpoint.try_connect().await?, &endpoint) {
        (Some(connection), _) => {
            print_status(globals, &endpoint, &connection.status);
            return Ok(if connection.status.outage.is_some() { Exit::Failed } else { Exit::Done });
        }
        _ if globals.json => output::json(&json!({"running": false})),
        (None, ApiEndpoint::Remote { address, .. }) => output::out(format_args!("No worker answers at {address}.")),
        (None, ApiEndpoint::Local { stack, .. }) => {
            output::out(format_args!("No worker runs for {}. Start one with `abide up`.", stack.home().display()))
        }
    }
    Ok(Exit::Failed)
}

pub fn print_status(globals: &Globals, endpoint: &ApiEndpoint, status: &GetStatusResponse) {
    let stack = endpoint.local_stack();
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
        http_address,
    } = status;
    if globals.json {
        return output::json(&json!({
            "running": true, "pid": pid, "version": version, "build": build, "home": stack.map(|stack| stack.home().to_string_lossy()),
            "temporal_address": temporal_address, "temporal_namespace": temporal_namespace, "temporal_ui": temporal_ui,
            "dev_server_pid": dev_server_pid, "outage": outage, "api_address": api_address, "metrics_address": metrics_address,
            "console_address": console_address, "webhooks_address": webhooks_address, "http": http_address,
        }));
    }
    let dev_server = dev_server_pid.map(|pid| format!(" (the dev server, process {pid})")).unwrap_or_default();
    let log = if *background { stack.map(|stack| stack.worker_log()) } else { None };
    let fields = [
        ("worker", Some(format!("version {version}, process {pid}"))),
        ("temporal", Some(format!("{temporal_address}, namespace {temporal_namespace}{dev_server}"))),
        ("outage", outage.clone()),
        ("api", api_address.clone()),
        ("http", http_address.clone()),
        ("metrics", metrics_address.clone()),
        ("console", console_address.clone()),
        (
            "webhooks",
            webhooks_address
                .as_ref()
                .map(|address| format!("{address}/channels/ORG/NAME, {address}/triggers/ORG/NAME")),
        ),
        ("web ui", temporal_ui.clone()),
        ("home", stack.map(|stack| stack.home().display().to_string())),
        ("log", log.map(|path| path.display().to_string())),
    ];
    output::fields(fields);
}
