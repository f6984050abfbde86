//! The activities of `abide.Run`, by which a team's own workflows call an agent or a workflow.

use abide_proto::id::RunId;
use abide_store::{Error, NewRun};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Order, Result, Services};

/// Temporal takes 2 MiB in a payload.
const LARGEST_REPORT: usize = 1500 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    org: String,
    name: String,
    message: Option<String>,
    input: Option<Value>,
    environment: Option<String>,
}

/// `execution` is the same for each try of one call.
pub(crate) async fn start(
    services: &Services,
    given: Value,
    workflow: String,
    execution: String,
) -> Result<Result<RunId, String>> {
    let Input { org, name, message, input, environment } = match serde_json::from_value::<Input>(given.clone()) {
        Ok(Input { message: Some(_), input: Some(_), .. }) => {
            return Ok(Err("give `message` or `input`, not both".into()));
        }
        Ok(input) => input,
        Err(error) => return Ok(Err(format!("abide.Run takes {{org, name, message or input, environment}}: {error}"))),
    };
    if !services.settings.callable_orgs.contains(&org) {
        return Ok(Err(format!(
            "abide.Run may not serve the organisation `{org}`; add it to `callable_orgs` in the workers' config.toml"
        )));
    }
    let (store, request) = (&services.store, (format!("abide.Run {execution}"), services.store.keyed_digest(&given)));
    if let Some(run) = store.requested(&org, &request).await? {
        return Ok(Ok(run));
    }
    let (input, environments) = (input.or(message.map(Into::into)), environment.into_iter().collect());
    let new = match services
        .prepare(Order { org, name, input, environments, by: "abide.Run".into(), ..Order::default() })
        .await?
    {
        Ok(new) => NewRun { request: Some(request), called_by: Some(workflow), ..new },
        Err(why) => return Ok(Err(why)),
    };
    match store.create_run(new).await {
        Err(Error::Refused(why)) => Ok(Err(why)),
        created => Ok(Ok(created?)),
    }
}

pub(crate) async fn cancel(services: &Services, run: RunId) -> Result<()> {
    match services.store.cancel(run, "the workflow that called it").await {
        // It has ended by itself.
        Err(Error::Refused(_)) => Ok(()),
        cancelled => Ok(cancelled?),
    }
}

/// What is too large for a history is left out, and `left_out` names it.
pub(crate) async fn report(services: &Services, id: RunId) -> Result<Option<Value>> {
    let run = services.store.run(id).await?;
    if !run.state.is_final() {
        return Ok(None);
    }
    let (mut report, mut left_out) = (run.with_tree(&services.store.tree(id).await?), Vec::new());
    for field in ["tree", "output"] {
        if report.to_string().len() > LARGEST_REPORT {
            left_out.push(field);
            (report[field], report["left_out"]) = (Value::Null, json!(left_out));
        }
    }
    Ok(Some(report))
}
