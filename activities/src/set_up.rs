//! The activity that turns a run's pinned documents into its plan.

use std::time::Duration;

use abide_llm::Model;
use abide_proto::{
    contract::Limits,
    document::{self, McpServerSpec, McpServerUsage, did_you_mean},
    event::EventKind,
    failure::{Code, Failure},
    id::RunId,
    plan::{Plan, PlannedTool},
    script::Script,
    tool::{ToolDefinition, model_facing_name},
    variables,
};
use tokio::time::Instant;

use crate::{Result, Services, context::RunContext, host::Guest, unless_stopped};

/// A server that takes longer to answer is named in a warning, so that nobody watches a silent run.
const SLOW_SERVER: Duration = Duration::from_secs(10);

pub(crate) async fn run(services: &Services, run: RunId) -> Result<Limits> {
    let store = &services.store;
    if store.plan(run).await?.is_none() {
        let context = services.contexts.get(run).await?;
        let (plan, events) = unless_stopped(store, run, plan(services, &context)).await?;
        store.record_plan(run, &plan, events).await?;
    }
    Ok(Limits { max_tool_rounds: store.pin(run).await?.agent.spec.execution_config.tool_rounds() })
}

async fn plan(services: &Services, context: &RunContext) -> Result<(Plan, Vec<EventKind>)> {
    let mut log = Log { events: Vec::new(), phase_began: Instant::now() };
    let (usages, left_out) = usable_servers(context, &mut log)?;
    let (model, script) = model(services, context).await?;
    log.end_phase("variables");

    let mut tools = Vec::new();
    if !usages.is_empty() {
        let guest = services.host.admit(context.run).await?;
        let offers =
            futures::future::try_join_all(usages.iter().map(|usage| connect(services, context, &guest, usage.slug())));
        for (usage, offered) in usages.iter().zip(offers.await?) {
            tools.extend(select_tools(usage, &context.pin.servers[&usage.slug()].spec, offered, &mut log));
        }
        log.end_phase("servers");
    }

    let unavailable = (!left_out.is_empty())
        .then(|| format!("These servers are not available in this run: {}.", left_out.join(", ")));
    let sections = [Some(context.pin.agent.spec.instructions.trim().to_owned()), unavailable];
    let system = sections.into_iter().flatten().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n");
    log.end_phase("prompt");
    Ok((Plan { model: model.to_string(), script, system: context.mask.text(&system), tools }, log.events))
}

struct Log {
    events: Vec<EventKind>,
    phase_began: Instant,
}

impl Log {
    fn end_phase(&mut self, phase: &str) {
        let began = std::mem::replace(&mut self.phase_began, Instant::now());
        self.events.push(EventKind::Phase { phase: phase.into(), duration_ms: began.elapsed().as_millis() as u64 });
    }

    fn warn(&mut self, message: String) {
        self.events.push(EventKind::Warning { message });
    }
}

/// The usages that have all they need, and the slugs of the optional ones that do not.
fn usable_servers<'a>(
    context: &'a RunContext,
    log: &mut Log,
) -> Result<(Vec<&'a McpServerUsage>, Vec<String>), Failure> {
    let RunContext { pin, variables, .. } = context;
    let needs = |who: String, keys: Vec<&str>| (!keys.is_empty()).then(|| format!("{who} needs {}", keys.join(", ")));
    let mut lacks = Vec::from_iter(needs(
        format!("the agent `{}`", pin.agent.slug),
        variables::missing(&pin.agent.spec.env, &variables.agent),
    ));
    let (mut usable, mut left_out) = (Vec::new(), Vec::new());
    for usage in &pin.agent.spec.mcp_server_usages {
        let slug = usage.slug();
        let lack = match pin.servers.get(&slug) {
            Some(server) => {
                needs(format!("the server `{slug}`"), variables::missing(&server.spec.env, &variables.servers[&slug]))
            }
            None if usage.optional => Some(format!("there is no McpServer `{slug}`")),
            None => {
                let agent = &pin.agent.slug;
                let message = format!(
                    "the agent `{agent}` uses the McpServer `{slug}`, which does not exist in its organisation; apply it"
                );
                return Err(Code::ReferenceNotFound.because(message));
            }
        };
        match lack {
            None => usable.push(usage),
            Some(lack) if usage.optional => {
                log.warn(format!("{lack}, so its tools are left out"));
                left_out.push(slug);
            }
            Some(lack) => lacks.push(lack),
        }
    }
    if !lacks.is_empty() {
        let fix = "export what is missing, or pass `--env KEY=VALUE` or `--environment NAME`";
        return Err(Code::MissingVariable.because(format!("{}; {fix}", lacks.join(", and "))));
    }
    for (name, _) in
        variables.secrets().filter(|(_, value)| (1..abide_proto::mask::SHORTEST_SECRET).contains(&value.trim().len()))
    {
        log.warn(format!("the secret {name} is too short to be masked"));
    }
    Ok((usable, left_out))
}

/// A missing key fails the run here, before any server is started.
async fn model(services: &Services, context: &RunContext) -> Result<(Model, Option<Script>), Failure> {
    let (caller, worker) = (&context.variables.provider, &services.contexts.provider_settings);
    let model = Model::choose(context.pin.model.as_deref(), caller, worker)?;
    let Some(file) = model.script() else {
        model.endpoint(caller, worker)?;
        return Ok((model, None));
    };
    let path = context.pin.agent.origin.join(file);
    let unreadable =
        |why: String| Code::ScriptError.because(format!("cannot read the script {}: {why}", path.display()));
    let metadata = tokio::fs::metadata(&path).await.map_err(|error| unreadable(error.to_string()))?;
    if !metadata.is_file() || metadata.len() > document::MAX_FILE_BYTES as u64 {
        return Err(unreadable("it is not a file of at most 4 MiB".into()));
    }
    let bytes = tokio::fs::read(&path).await.map_err(|error| unreadable(error.to_string()))?;
    let script = document::read_script(file, &bytes)
        .map_err(|errors| unreadable(errors.iter().map(|error| format!("\n{error}")).collect()))?;
    Ok((model, Some(script)))
}

async fn connect(
    services: &Services,
    context: &RunContext,
    guest: &Guest,
    slug: String,
) -> Result<Vec<ToolDefinition>> {
    let warn = async {
        tokio::time::sleep(SLOW_SERVER).await;
        let limit = context.server(&slug).handshake_limit().as_secs();
        let message = format!("the server `{slug}` has not answered yet; it has {limit} s to do so");
        let _ = services.store.log(context.run, EventKind::Warning { message }).await;
        std::future::pending().await
    };
    tokio::select! {
        session = guest.session(context, &slug, false) => Ok(session.map_err(|why| Code::McpConnectFailed.because(why))?.tools()),
        never = warn => never,
    }
}

fn select_tools(
    usage: &McpServerUsage,
    server: &McpServerSpec,
    mut offered: Vec<ToolDefinition>,
    log: &mut Log,
) -> Vec<PlannedTool> {
    let slug = usage.slug();
    let enabled = if usage.enabled_tools.is_empty() { &server.default_enabled_tools } else { &usage.enabled_tools };

    // A misspelt name in a rule would leave its tool to other rules, and nobody the wiser.
    let named = (enabled.iter().map(|name| ("enabled_tools", name)))
        .chain(server.repeatable_tools.iter().map(|name| ("repeatable_tools", name)))
        .chain(server.pinned_tool_approvals.iter().map(|pin| ("pinned_tool_approvals", &pin.tool_name)))
        .chain(usage.tool_approval_overrides.iter().map(|rule| ("tool_approval_overrides", &rule.tool_name)));
    for (field, name) in named.filter(|(_, name)| offered.iter().all(|tool| tool.name != **name)) {
        let hint = did_you_mean(name, offered.iter().map(|tool| tool.name.as_str())).unwrap_or_default();
        log.warn(format!("`{field}` names `{name}`, which the server `{slug}` does not have{hint}"));
    }

    offered.retain(|tool| enabled.is_empty() || enabled.contains(&tool.name));
    offered.sort_by(|a, b| a.name.cmp(&b.name));
    let plan = |definition: ToolDefinition| PlannedTool {
        name: model_facing_name(&slug, &definition.name),
        server: slug.clone(),
        repeatable: server.repeatable_tools.contains(&definition.name),
        pin: server.pinned_tool_approvals.iter().find(|pin| pin.tool_name == definition.name).cloned(),
        approval_override: usage.tool_approval_overrides.iter().find(|rule| rule.tool_name == definition.name).cloned(),
        definition,
    };
    offered.into_iter().map(plan).collect()
}
