//! Selects which of a server's tools a run gets, and with which verdicts and rules.

use std::time::{Duration, Instant};

use abide_dispatch::mcp_store::ServerKey;
use abide_llm::{Error, Model};
use abide_mcp::Listing;
use abide_proto::{
    catalog::{CLASSIFIER_BATCH_SIZE, Verdicts},
    event::EventKind,
    tool::ToolDefinition,
};
use abide_rules::{
    plan::PlannedTool,
    tool_selection::{enabled_names, is_allowed_in_plan_mode, is_enabled, server_tool},
};
use abide_runtime::{Result, Services, context::RunContext, unless_stopped};
use futures::{StreamExt, TryStreamExt};

use crate::classification::Classifier;

const MAX_NAMED_OPERATIONS: usize = 5;
const PARALLEL_BATCHES: usize = 8;
/// A classifier that takes longer to fail counts as an outage of the run's model, so that the run does not wait twice.
const SLOW_FAILURE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Selection {
    pub tools: Vec<PlannedTool>,
    pub warnings: Vec<String>,
}

/// Tools that the classifier has never seen go to it first. So a run can use a server that nobody has connected.
pub(crate) async fn select(
    services: &Services,
    context: &RunContext,
    model: &Model,
    slug: &str,
    listing: &Listing,
) -> Result<Selection> {
    let usage = context.usage(slug);
    let server = &context.run_spec.servers[slug].spec;
    let mut warnings: Vec<_> = listing.catalog.left_out.iter().map(|why| format!("{slug}: {why}")).collect();
    let verdicts = if server.toolset.is_some() {
        keep_relevant(&mut warnings, enabled_names(server, usage), slug);
        Verdicts::new()
    } else {
        backfill(services, context, model, slug, listing, &mut warnings).await?
    };
    let mut tools = Vec::new();
    for definition in enabled(context, slug, listing) {
        if let Some(why) = model.rejection_reason(&definition.input_schema) {
            warnings.push(format!("the tool {slug}/{} is left out: {why}", definition.name));
            continue;
        }
        let tool = server_tool(&context.run_spec.agent.spec, usage, server, definition.clone(), &verdicts);
        tools.push(PlannedTool { operation: listing.operations.get(&definition.name).cloned(), ..tool });
    }
    if context.run_spec.inputs.reads_only {
        tools.retain(is_allowed_in_plan_mode);
    }
    Ok(Selection { tools, warnings })
}

/// A large API may have hundreds of operations that are left out. A run names only a few, and only those that it would have had.
fn keep_relevant(left_out: &mut Vec<String>, enabled: &[String], slug: &str) {
    if !enabled.is_empty() {
        left_out.retain(|why| enabled.iter().any(|name| why.contains(&format!("`{name}` is left out"))));
    } else if left_out.len() > MAX_NAMED_OPERATIONS {
        let more = left_out.split_off(MAX_NAMED_OPERATIONS).len();
        left_out.push(format!("{slug}: {more} more operations are left out, which `abide connect {slug}` names"));
    }
}

pub(crate) fn enabled<'a>(
    context: &'a RunContext,
    slug: &str,
    listing: &'a Listing,
) -> impl Iterator<Item = &'a ToolDefinition> + use<'a> {
    let server = &context.run_spec.servers[slug].spec;
    let usage = context.usage(slug);
    listing.tools().filter(move |tool| is_enabled(server, usage, tool))
}

/// Returns the server's verdicts, after classifying the tools that have none.
async fn backfill(
    services: &Services,
    context: &RunContext,
    model: &Model,
    slug: &str,
    listing: &Listing,
    warnings: &mut Vec<String>,
) -> Result<Verdicts> {
    let store = &services.store;
    let key = &ServerKey { org: context.org.clone(), slug: slug.to_owned() };
    // The tools that a server shows to one user are not the organisation's to see.
    if context.own_verdicts_key(slug).is_none() && store.catalog(key).await?.is_none() {
        store.backfill_catalog(key, &listing.catalog).await?;
    }
    let verdicts = context.verdicts(slug).await?;
    let unclassified = listing.catalog.unclassified_tools(&verdicts, false);
    if unclassified.is_empty() || (model.script().is_some() && services.settings.classifier_model.is_none()) {
        return Ok(verdicts);
    }
    let mut models = vec![model.clone()];
    // The classifier belongs to the run's model, unless the worker names one, and so the run's fallbacks apply to it.
    if services.settings.classifier_model.is_none() && !model.is_harness() {
        let names = &context.run_spec.agent.spec.fallback_models;
        let fallbacks = names.iter().filter_map(|name| services.settings.registry.model(name).ok());
        models.extend(fallbacks.filter(|fallback| fallback.script().is_none()));
    }
    let mut cause = None;
    for (index, model) in models.iter().enumerate() {
        let name = model.to_string();
        let has_fallback = index + 1 < models.len();
        if has_fallback && context.model_health.lock().is_down(&name) {
            continue;
        }
        let unclassified = listing.catalog.unclassified_tools(&context.verdicts(slug).await?, false);
        let asked_at = Instant::now();
        cause = classify(services, context, model, key, &unclassified, has_fallback).await?;
        let Some(error) = cause.as_ref().filter(|error| error.allows_fallback()) else { break };
        let time_lost = asked_at.elapsed();
        if has_fallback && time_lost > SLOW_FAILURE {
            context.model_health.lock().note_failure(&name, time_lost, None, Instant::now());
            let message = format!("the classifier for {name} is not available, so the run falls back: {error}");
            store.log(context.run, EventKind::Warning { message }).await?;
        }
    }
    warnings.extend(cause.map(|why| {
        format!("tools of `{slug}` got no verdict, so each needs approval until `abide connect {slug}` gets one: {why}")
    }));
    context.verdicts(slug).await
}

/// Classifies the tools with the classifier that goes with `model`. Returns why some have no verdict.
async fn classify(
    services: &Services,
    context: &RunContext,
    model: &Model,
    key: &ServerKey,
    tools: &[ToolDefinition],
    has_fallback: bool,
) -> Result<Option<Error>> {
    let run_model = if model.is_harness() { None } else { Some(model) };
    let classifier = match Classifier::new(services, None, run_model, &context.variables) {
        Ok(classifier) => classifier.with_fallback(has_fallback),
        Err(failure) => return Ok(Some(failure.into())),
    };
    let message = format!("classifying {} of the tools of `{}` with {}", tools.len(), key.slug, classifier.model);
    services.store.log(context.run, EventKind::Progress { message }).await?;
    let own_key = context.own_verdicts_key(&key.slug);
    let key = own_key.as_ref().unwrap_or(key);
    let classify_batch = |batch| classifier.classify(services, Some(context.run), key, batch);
    let batches: Vec<_> = tools.chunks(CLASSIFIER_BATCH_SIZE).map(classify_batch).collect();
    let outcomes = futures::stream::iter(batches).buffer_unordered(PARALLEL_BATCHES).try_collect();
    let outcomes: Vec<_> = unless_stopped(&services.store, context.run, outcomes).await?;
    Ok(outcomes.into_iter().find_map(|outcome| outcome.err()))
}
