//! The activities of the workflow `connect_mcp_server`, which lists a server's tools, classifies them and reports on them.

pub(crate) mod drift;
pub(crate) mod run_server;
pub(crate) mod selection;

use std::time::Duration;

use abide_llm::Error;
use abide_mcp::{Server, Session, SessionOptions};
use abide_proto::{
    caller::Caller,
    catalog::{CLASSIFIER_BATCH_SIZE, Catalog, ConnectReport},
    failure::Code,
    id::ConnectId,
    tool::ToolDefinition,
};
use abide_rules::{approval::policy, keyed_writes, plan::PlannedTool, tool_rules};
use abide_runs::toolsets;
use abide_runtime::{Interruption, Result, Services, server_checks};
use abide_sandbox::{RemoteSandbox, SandboxLocation, SandboxPurpose, SandboxScope};
use abide_store::Discovery;

use crate::classification::Classifier;

/// How often a batch is tried while its provider is busy or down.
const ATTEMPTS: u32 = 3;

/// Lists and stores the server's tools. Returns the number of batches to classify.
pub(crate) async fn discover(services: &Services, id: ConnectId) -> Result<u32> {
    let store = &services.store;
    if store.discovery(id).await?.is_none() {
        let _reservation = services.reserve_outside_runs().await?;
        let request = store.connect_request(id).await?;
        let frozen = &request.server;
        if let Some(toolset) = toolsets::list(store, &request.org, &frozen.spec).await? {
            store.save_discovery(id, &Discovery { catalog: toolset.catalog, unclassified: Vec::new() }).await?;
            return Ok(0);
        }
        let values = &request.variables.servers[&request.server.slug];
        server_checks::check_stdio_allowed(services, frozen)?;
        if let Some(problem) = server_checks::describe_missing_variables(frozen, values) {
            return Err(server_checks::missing_variables(&[problem]).into());
        }
        let server = Server::new(store, &request.org, frozen, values, &Caller::anonymous())
            .with_login_user(request.login_user.as_deref());
        let mask = request.variables.mask(&services.settings.providers);
        let sandbox = match &services.sandboxes {
            Some(sandboxes) if frozen.spec.stdio.is_some() => {
                let scope = SandboxScope::new(SandboxPurpose::Connect, id, id);
                Some(RemoteSandbox { sandboxes: sandboxes.clone(), scope })
            }
            _ => None,
        };
        if let Some(RemoteSandbox { sandboxes, scope }) = &sandbox
            && let SandboxLocation::Elsewhere(host) = sandboxes.ensure_connected(scope).await?
        {
            return Err(Interruption::Elsewhere(host));
        }
        let executor = sandbox.as_ref().map_or(&*services.executor, |sandbox| sandbox);
        let listing = Session::open(server, SessionOptions { executor, mask: &mask, run: None, reset: false })
            .await
            .map(|session| session.listing());
        if let Some(RemoteSandbox { sandboxes, scope }) = &sandbox {
            sandboxes.clean_up_now(scope).await;
        }
        let catalog = listing.map_err(server_checks::failure)?.catalog.clone();
        let unclassified = catalog.unclassified_tools(&store.verdicts(&request.key()).await?, true);
        store.save_discovery(id, &Discovery { catalog, unclassified }).await?;
    }
    Ok(discovery(services, id).await?.unclassified.len().div_ceil(CLASSIFIER_BATCH_SIZE) as u32)
}

pub(crate) async fn classify(services: &Services, id: ConnectId, batch: u32, attempt: u32) -> Result<()> {
    let request = services.store.connect_request(id).await?;
    let tools = discovery(services, id)
        .await?
        .unclassified
        .chunks(CLASSIFIER_BATCH_SIZE)
        .nth(batch as usize)
        .unwrap_or_default()
        .to_vec();
    // An earlier attempt may have stored its verdicts and died.
    let tools = Catalog { tools, ..Catalog::default() }
        .unclassified_tools(&services.store.verdicts(&request.key()).await?, true);
    if tools.is_empty() {
        return Ok(());
    }
    let classifier = Classifier::new(services, request.model.as_deref(), None, &request.variables)?;
    match classifier.classify(services, None, &request.key(), &tools).await? {
        Ok(()) => Ok(()),
        Err(Error::Transient { retry_after, .. }) if attempt < ATTEMPTS => {
            let after =
                retry_after.unwrap_or_default().clamp(Duration::from_secs(attempt.into()), Duration::from_secs(60));
            Err(Interruption::Retry { label: "LLM_UNAVAILABLE", after })
        }
        Err(Error::Transient { message, .. }) => Err(Code::LlmUnavailable.because(message).into()),
        Err(Error::Fatal(failure)) => Err(failure.into()),
    }
}

pub(crate) async fn conclude(services: &Services, id: ConnectId, failed: bool) -> Result<()> {
    let store = &services.store;
    if failed || store.connect_outcome(id).await?.is_some() {
        return Ok(store.conclude_connect(id, None).await?);
    }
    let request = store.connect_request(id).await?;
    let Discovery { catalog, unclassified } = discovery(services, id).await?;
    let key = request.key();
    let spec = &request.server.spec;
    let verdicts = store.verdicts(&key).await?;
    let previous = store.catalog(&key).await?.unwrap_or_default();
    let report = |definition: &ToolDefinition| {
        policy::report(
            &PlannedTool::new(&key.slug, spec, definition.clone(), &verdicts),
            previous.change_of(definition),
        )
    };
    let tools: Vec<_> = catalog.tools.iter().map(report).collect();

    // A connect goes on, since its report has the names that the rules need.
    let rules = [tool_rules::of_server(spec), tool_rules::of_default_tools(spec)].concat();
    let mut warnings = Vec::new();
    if let Some(unmatched) = tool_rules::unmatched(&key.slug, &catalog, rules) {
        warnings.push(format!("runs cannot use this {}: {unmatched}", spec.noun()));
    }
    warnings.extend(catalog.left_out.clone());
    match toolsets::list(store, &key.org, spec).await? {
        Some(toolset) => {
            warnings.extend(keyed_writes::suggestion_for_server(spec, &toolset.tools_with_key_headers()));
            let missing =
                server_checks::describe_missing_variables(&request.server, &request.variables.servers[&key.slug]);
            warnings.extend(missing.map(|problem| format!("in a run, {problem}")));
        }
        None => warnings.extend(keyed_writes::suggestion_for_server(spec, &catalog.tools)),
    }
    let without_verdict = tools.iter().filter(|tool| tool.classifier_gates.is_none()).count();
    if without_verdict > 0 && spec.toolset.is_none() {
        let why = store.connect_failure(id).await?.map_or("the classifier failed".into(), |cause| cause.message);
        warnings.push(format!(
            "{without_verdict} of the tools got no verdict, so each needs approval until a connect gets one: {why}"
        ));
    }
    let gone =
        previous.tools.iter().filter(|tool| catalog.tools.binary_search_by(|live| live.name.cmp(&tool.name)).is_err());
    let report = ConnectReport {
        server: key.slug.clone(),
        fingerprint: catalog.fingerprint(),
        protocol: catalog.protocol.clone(),
        tools,
        removed: gone.map(|tool| tool.name.clone()).collect(),
        resource_templates: catalog.resource_templates.clone(),
        classified: unclassified.len() as u32,
        warnings,
    };
    Ok(store.conclude_connect(id, Some((&key, &catalog, &report))).await?)
}

async fn discovery(services: &Services, id: ConnectId) -> Result<Discovery> {
    Ok(services.store.discovery(id).await?.ok_or(Code::Internal.because("a step ran before the discovery"))?)
}
