//! The activity that turns a run's frozen documents into its plan.

use std::{sync::Arc, time::Duration};

use abide_contract::{Readiness, RunLimits};
use abide_dispatch::{CallTarget, ConnectError};
use abide_mcp::Listing;
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    id::{QuestionId, RunId},
};
use abide_rules::{
    plan::{Plan, RunSpec},
    server_instructions, system_prompt, tool_loading, tool_rules, tool_selection,
};
use abide_runs::toolsets;
use abide_runtime::{
    Interruption, Result, Services, StepKind,
    context::RunContext,
    hosting::hosted_run::HostedRun,
    logins::{Connecting, connect_or_ask},
    models,
    models::{fallbacks, settings::ResolvedSettings},
    server_checks, unless_stopped,
};
use abide_tools::{attached, builtin};
use futures::{FutureExt, future::try_join_all};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    discovery::{run_server::RunServer, selection::select},
    llm_call::prompt,
};

/// A server that takes longer to answer is named in a warning, so that the user knows what the run waits for.
const SLOW_SERVER: Duration = Duration::from_secs(10);

pub(crate) async fn run(services: &Arc<Services>, run: RunId) -> Result<Readiness<RunLimits>> {
    let store = &services.store;
    if store.plan_version(run).await?.is_none() {
        let _reservation = services.reserve(run, StepKind::SetUp).await?;
        if let Some(pause) = store.paused(run).await? {
            return Ok(Readiness::Waiting(pause));
        }
        let context = services.contexts.get(run).await?;
        match unless_stopped(store, run, plan(services, &context)).await? {
            Ok((plan, events)) => store.save_plan(run, &plan, events).await?,
            Err(login) => return Ok(Readiness::Waiting(login.into())),
        }
    }
    let run_spec = store.run_spec(run).await?;
    Ok(Readiness::Ready(RunLimits {
        max_tool_rounds: run_spec.agent.spec.execution_config.tool_rounds(),
        edits: run_spec.edits() && run_spec.depth == 0,
    }))
}

/// Returns the plan and the events to log. The inner error is a login to wait for.
async fn plan(
    services: &Arc<Services>,
    context: &Arc<RunContext>,
) -> Result<Result<(Plan, Vec<EventKind>), QuestionId>> {
    let mut log = SetupLog { events: Vec::new(), phase_began: Instant::now() };
    let (slugs, mut left_out) = usable_servers(context, &mut log)?;
    slugs.iter().try_for_each(|slug| server_checks::check_stdio_allowed(services, &context.run_spec.servers[slug]))?;
    if context.run_spec.workflow.is_some() {
        if context.run_spec.edits() {
            services.workspace(context, true).await?;
            services.executor_of(context).confinement_gap().await.into_iter().for_each(|gap| log.warn(gap));
        }
        return Ok(Ok((Plan::default(), log.events)));
    }
    let (model, script) = match context.run_spec.harness() {
        Some(spec) => {
            if let Some(model) = context.run_spec.model.as_ref()
                && context.run_spec.depth == 0
            {
                log.warn(format!("a harness chooses its own model, so `{model}` is not used"));
            }
            let model = abide_harness_steps::check_available(services, context, spec)?;
            models::check_price(services, context, &model).await.map(|()| (model, None))?
        }
        None => {
            let (model, script) = models::choose(services, context, context.run_spec.model.as_deref()).await?;
            let settings = ResolvedSettings::of_agent(services, &context.run_spec, &context.variables, &model);
            let fallback_models = &context.run_spec.agent.spec.fallback_models;
            for warning in fallbacks::check_models(services, context, &model, fallback_models, &settings).await? {
                log.warn(warning);
            }
            (model, script)
        }
    };
    if let Some((slug, _)) = context.run_spec.skills.iter().find(|(_, skill)| skill.is_none()) {
        let fix = "apply its folder, or check the `version` that is asked for";
        return Err(Code::ReferenceNotFound
            .because(format!("the run uses the Skill `{slug}`, which was not found in its organisation; {fix}"))
            .into());
    }
    log.end_phase("variables");

    let builtins = context.run_spec.builtins();
    let mut workspace = None;
    let mut confinement_gap = None;
    if context.run_spec.inputs.entries.is_some() {
        workspace = Some(services.workspace(context, true).await?);
        if context.run_spec.runs_commands() {
            confinement_gap = services.executor_of(context).confinement_gap().await;
            confinement_gap.iter().for_each(|gap| log.warn(gap.clone()));
        }
        log.end_phase("workspace");
    }

    let mut tools: Vec<_> =
        builtins.into_iter().map(|tool| builtin::plan(tool, &context.run_spec, confinement_gap.as_deref())).collect();
    tools.extend(
        tool_selection::peer_tools(&context.run_spec)
            .into_iter()
            .chain(tool_selection::harness_permission_tools(&context.run_spec, confinement_gap.as_deref())),
    );
    // These come before the servers' tools, which have to be loaded on demand if the model takes too few.
    let attached = Box::pin(attached::discover(&services.tool_context(context))).await?;
    tools.extend(attached.tools);
    attached.warnings.into_iter().for_each(|warning| log.warn(warning));
    let mut listings = Vec::new();
    if !slugs.is_empty() {
        let hosted_run = services.host_run(context).await?;
        let is_optional = |slug: &str| {
            context.run_spec.agent.spec.mcp_server_usages.iter().any(|usage| usage.optional && usage.slug() == slug)
        };
        let attempt = async |slug| match connect(services, context, &hosted_run, slug).await {
            Err(Interruption::Failed(failure)) if is_optional(slug) => Ok(Err(failure)),
            other => other.map(Ok),
        };
        for (slug, connected) in slugs.iter().zip(try_join_all(slugs.iter().map(String::as_str).map(attempt)).await?) {
            let listing = match connected {
                Ok(Ok(listing)) => check_rules(&context.run_spec, slug, &listing, &mut log).map(|()| listing),
                Ok(Err(login)) => return Ok(Err(login)),
                Err(failure) => Err(failure),
            };
            match listing {
                Ok(listing) => listings.push((slug, listing)),
                Err(failure) if is_optional(slug) => {
                    log.warn(format!("the tools of `{slug}` are left out: {}", failure.message));
                    left_out.push(slug.clone());
                }
                Err(failure) => return Err(failure.into()),
            }
        }
        let selections = listings.iter().map(|(slug, listing)| select(services, context, &model, slug, listing));
        for selection in try_join_all(selections).await? {
            tools.extend(selection.tools);
            selection.warnings.into_iter().for_each(|warning| log.warn(warning));
        }
        log.end_phase("servers");
    }

    tool_rules::check_own_overrides(&context.run_spec, &tools)?;

    let message = services.store.message_of(context.run).await?.0;
    let sections = prompt::sections(context, workspace.as_ref(), &message, &left_out, &attached.sections).await;
    let system = system_prompt::join(&sections);
    let mut plan = Plan { model: model.to_string(), script, system, sections, tools, ..Plan::default() };
    for (slug, listing) in listings {
        server_instructions::update(&mut plan, slug, &listing.instructions);
        server_instructions::length_warning(slug, &listing.instructions).into_iter().for_each(|text| log.warn(text));
    }
    tool_loading::update_index(&mut plan, &context.run_spec.agent.spec);
    log.end_phase("prompt");
    Ok(Ok((plan, log.events)))
}

/// Refuses a server if a rule names a tool that it does not have.
fn check_rules(run_spec: &RunSpec, slug: &str, listing: &Listing, log: &mut SetupLog) -> Result<(), Failure> {
    let mut rules = tool_rules::of_agent(run_spec, slug);
    let grants = tool_rules::of_sub_agents(run_spec, slug);
    if run_spec.agent.plugin.is_none() {
        rules.extend(grants);
    } else if let Some(unmatched) = tool_rules::unmatched(slug, &listing.catalog, grants) {
        // Whoever has installed a plugin cannot fix its files, and a grant of no tool grants nothing.
        log.warn(unmatched.to_string());
    }
    match tool_rules::unmatched(slug, &listing.catalog, rules) {
        Some(unmatched) => Err(Code::ReferenceNotFound.because(unmatched.to_string())),
        None => Ok(()),
    }
}

/// The events of setup, which are stored together with the plan.
struct SetupLog {
    events: Vec<EventKind>,
    phase_began: Instant,
}

impl SetupLog {
    fn end_phase(&mut self, phase: &str) {
        let began = std::mem::replace(&mut self.phase_began, Instant::now());
        self.events.push(EventKind::Phase { phase: phase.into(), duration_ms: began.elapsed().as_millis() as u64 });
    }

    fn warn(&mut self, message: String) {
        self.events.push(EventKind::Warning { message });
    }
}

/// Returns the servers that have all they need, and the optional ones that do not.
fn usable_servers(context: &RunContext, log: &mut SetupLog) -> Result<(Vec<String>, Vec<String>), Failure> {
    let RunContext { run_spec, variables, .. } = context;
    let missing_keys = abide_documents::declarations::missing(&run_spec.agent.spec.env, &variables.agent);
    let mut problems = Vec::new();
    if !missing_keys.is_empty() {
        problems.push(format!("the agent `{}` needs {}", run_spec.agent.slug, missing_keys.join(", ")));
    }
    let mut usable = Vec::new();
    let mut left_out = Vec::new();
    for usage in &run_spec.agent.spec.mcp_server_usages {
        let slug = usage.slug();
        let kind = usage.kind();
        let problem = match run_spec.servers.get(&slug) {
            Some(server) => server_checks::describe_missing_variables(server, &variables.servers[&slug]),
            None if usage.optional => Some(format!("there is no {kind} `{slug}`")),
            None => {
                let agent = &run_spec.agent.slug;
                let message = format!(
                    "the agent `{agent}` uses the {kind} `{slug}`, which does not exist in its organisation; apply it"
                );
                return Err(Code::ReferenceNotFound.because(message));
            }
        };
        match problem {
            None => usable.push(slug),
            Some(problem) if usage.optional => {
                log.warn(format!("{problem}, so its tools are left out"));
                left_out.push(slug);
            }
            Some(problem) => problems.push(problem),
        }
    }
    if !problems.is_empty() {
        return Err(server_checks::missing_variables(&problems));
    }
    for (name, _) in
        variables.secrets().filter(|(_, value)| (1..abide_mask::SHORTEST_SECRET).contains(&value.trim().len()))
    {
        log.warn(format!("the secret {name} is too short to be masked"));
    }
    Ok((usable, left_out))
}

/// Returns the tools of a server or a toolset. The inner error is a login to wait for.
async fn connect(
    services: &Arc<Services>,
    context: &Arc<RunContext>,
    hosted_run: &HostedRun,
    slug: &str,
) -> Result<Result<Arc<Listing>, QuestionId>> {
    let spec = &context.run_spec.servers[slug].spec;
    if let Some(toolset) = toolsets::list(&services.store, &context.org, spec).await? {
        let operations = toolset.operations.into_iter().map(|(name, operation)| (name, json!(operation))).collect();
        let listing = Arc::new(Listing::of_toolset(toolset.catalog, operations));
        if spec.auth.is_none() {
            return Ok(Ok(listing));
        }
        let api = context.server(slug);
        let access = after_login(services, context.run, slug, || api.http_access(None, &context.mask).boxed()).await?;
        return Ok(access.map(|_| listing));
    }
    let store = services.store.clone();
    let run = context.run;
    let limit = context.server(slug).handshake_limit.as_secs();
    let message = format!("the server `{slug}` has not answered yet; it has {limit} s to do so");
    let _warning = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::time::sleep(SLOW_SERVER).await;
        store.log(run, EventKind::Warning { message }).await
    }));
    let server = RunServer { services, context, hosted_run, slug };
    let session = after_login(services, run, slug, || server.connect(false)).await?;
    Ok(session.map(|session| session.listing()))
}

async fn after_login<T, Attempt: Future<Output = Result<T, ConnectError>>>(
    services: &Services,
    run: RunId,
    slug: &str,
    connect: impl Fn() -> Attempt,
) -> Result<Result<T, QuestionId>> {
    match connect_or_ask(&services.store, run, None, slug, connect).await? {
        Connecting::Connected(connected) => Ok(Ok(connected)),
        Connecting::AwaitsLogin(question) => Ok(Err(question)),
        Connecting::Failed(error) => Err(server_checks::failure(error).into()),
    }
}
