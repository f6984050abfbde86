//! Pins an agent or a workflow, and its servers, as they stand, and resolves their variables.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use abide_api as api;
use abide_documents::{
    AgentSpec, EnvironmentSpec, Kind, McpServerSpec, Spec, WorkflowSpec,
    run_inputs::RunInputs,
    variables::{DESCENDANTS, Declarations, PROVIDER_ADDRESSES, Variables},
};
use abide_proto::{
    misspelt_keys,
    names::{did_you_mean, slugify},
    placeholders::Values,
};
use abide_rules::plan::{Pinned, PinnedWorkflow, RunSpec};
use abide_store::{Resource, Store, Target};
use tonic::Status;

use super::{Api, Result};

impl Api {
    /// The agent or the workflow of this name.
    pub(super) async fn runnable(&self, org: &str, kind: Option<Kind>, name: &str) -> Result<Resource> {
        let store = &self.store;
        match kind {
            Some(kind @ (Kind::Agent | Kind::Workflow)) => return Ok(store.resource(org, kind, name).await?),
            Some(_) => return Err(Status::invalid_argument("only an agent or a workflow can be run").into()),
            None => {}
        }
        match (
            store.find_resource(org, Kind::Agent, name).await?,
            store.find_resource(org, Kind::Workflow, name).await?,
        ) {
            (Some(_), Some(_)) => Err(Status::invalid_argument(format!(
                "`{name}` is an agent and a workflow; give the `kind` that you mean"
            ))
            .into()),
            (Some(only), None) | (None, Some(only)) => Ok(only),
            (None, None) => {
                let workflows = store.resources(org, Kind::Workflow).await?;
                let is_close =
                    did_you_mean(name, workflows.iter().map(|known| known.document.metadata.slug.as_str())).is_some();
                Ok(store.resource(org, if is_close { Kind::Workflow } else { Kind::Agent }, name).await?)
            }
        }
    }

    /// Pins with the values that a caller has given, and refuses a misspelt key. The pin has none of a run's flags set.
    pub(super) async fn pin(
        &self,
        org: &str,
        resource: &Resource,
        model: Option<String>,
        values: api::Values,
        setting: RunInputs,
    ) -> Result<(RunSpec, Variables)> {
        let given: Vec<String> = values.explicit.keys().cloned().collect();
        let (pin, variables) = self.pin_with_any_keys(org, resource, model, values, setting).await?;
        self.refuse_misspelt_keys(&given, pin.declared_keys())?;
        Ok((pin, variables))
    }

    fn refuse_misspelt_keys<'a>(&self, given: &[String], declared: impl Iterator<Item = &'a str>) -> Result<()> {
        let given: Vec<&str> = given.iter().map(String::as_str).collect();
        let declared: Vec<&str> = declared.collect();
        misspelt_keys::check(&given, &declared, &self.providers.names).map_err(Status::failed_precondition)?;
        Ok(())
    }

    /// A parent hands all of its values to a child, so a key that the child does not declare is no mistake.
    pub(super) async fn pin_with_any_keys(
        &self,
        org: &str,
        resource: &Resource,
        model: Option<String>,
        values: api::Values,
        setting: RunInputs,
    ) -> Result<(RunSpec, Variables)> {
        let Documents { agent, agent_env, servers, mut server_env, workflow } =
            Documents::load(&self.store, org, resource).await?;
        let passed_on = descendants_env(&self.store, org, workflow.as_ref()).await?;
        let workflow = workflow.map(|workflow| PinnedWorkflow {
            program: workflow.program(),
            max_duration_seconds: workflow.budget.max_duration_seconds,
            passes_on: passed_on.keys().cloned().collect(),
            generation: 0,
        });
        server_env.extend(workflow.as_ref().map(|_| (DESCENDANTS.into(), passed_on)));
        if let fields @ [_, ..] = &agent.spec.unsupported()[..] {
            // A setting that was ignored would be worse than one that is refused.
            let message = format!(
                "the Agent `{}` uses `{}`, which this version does not support; remove that to run it",
                agent.slug,
                fields.join("`, `")
            );
            return Err(Status::failed_precondition(message).into());
        }
        let stored = self.stored_environments(org, &values.environments).await?;
        let explicit_keys: Vec<String> = values.explicit.keys().cloned().collect();
        let callers: Values = values.ambient.into_iter().chain(values.explicit).collect();
        let declared_by_servers = server_env.iter().map(|(slug, env)| (slug.as_str(), env));
        let variables = Variables::resolve(&agent_env, declared_by_servers, &stored, &callers, &self.providers);
        let model = model.or(agent.spec.chosen_model().map(Into::into));
        let environments = values.environments;
        let mut pin = RunSpec { servers, model, environments, workflow: workflow.map(Arc::new), ..RunSpec::of(agent) };
        self.note_value_origins(&mut pin, &stored, &callers, explicit_keys);
        self.furnish(org, &mut pin, setting).await?;
        Ok((pin, variables))
    }

    /// The agent's, and the worker's.
    pub(super) fn targets(&self, pin: &RunSpec, variables: &Variables) -> Result<Vec<Target>> {
        let own = pin
            .agent
            .spec
            .notify
            .as_ref()
            .map(|notify| Target { notify: notify.filled(&variables.agent), folder: pin.agent.origin.clone() });
        if own.as_ref().is_some_and(|target| !target.notify.command.is_empty()) && !self.allow_commands {
            return Err(Status::failed_precondition(
                "a worker in cloud mode runs no agent's `notify.command`; use a webhook",
            )
            .into());
        }
        Ok(own
            .into_iter()
            .chain(self.notify.clone().map(|notify| Target { notify, folder: self.home.path().into() }))
            .collect())
    }

    /// Resolves the variables of a server that is used outside a run.
    pub(super) async fn resolve_for_server(
        &self,
        org: &str,
        slug: &str,
        declared: &Declarations,
        values: api::Values,
    ) -> Result<Variables> {
        let given: Vec<String> = values.explicit.keys().cloned().collect();
        self.refuse_misspelt_keys(&given, declared.keys().map(String::as_str))?;
        let stored = self.stored_environments(org, &values.environments).await?;
        let callers: Values = values.ambient.into_iter().chain(values.explicit).collect();
        Ok(Variables::resolve(&Declarations::new(), [(slug, declared)], &stored, &callers, &self.providers))
    }

    /// One for each name, with its secrets.
    async fn stored_environments(&self, org: &str, names: &[String]) -> Result<Vec<EnvironmentSpec>> {
        let mut stored = Vec::new();
        for name in names {
            let resource = self.store.resource(org, Kind::Environment, name).await?;
            let Spec::Environment(environment) = self.store.reveal(&resource)?.spec else {
                unreachable!("it was found by its kind")
            };
            stored.push(environment);
        }
        Ok(stored)
    }

    /// Records which keys the caller and the environments have supplied, so that no later run falls back on a default.
    fn note_value_origins(
        &self,
        pin: &mut RunSpec,
        stored: &[EnvironmentSpec],
        callers: &Values,
        mut explicit_keys: Vec<String>,
    ) {
        let is_address = |key: &str| PROVIDER_ADDRESSES.contains(&key);
        let mut supplied = BTreeMap::new();
        for (name, environment) in pin.environments.iter().zip(stored) {
            for (key, entry) in &environment.data {
                if let Some(value) = &entry.value {
                    supplied.insert(key, (slugify(name), value));
                }
            }
        }
        let mut from_environments = BTreeMap::new();
        for (key, (slug, value)) in supplied {
            let is_overruled = callers.get(key).is_some_and(|given| given != value);
            if (pin.declares(key) || is_address(key)) && !is_overruled {
                from_environments.insert(key.clone(), slug);
            }
        }
        let mut given = Vec::new();
        for (key, value) in callers {
            let is_other_address = is_address(key) && self.providers.values.get(key) != Some(value);
            if pin.declares(key) || is_other_address {
                given.push(key.clone());
            }
        }
        explicit_keys.retain(|key| pin.declares(key) || is_address(key));
        pin.given = given;
        pin.given_explicitly = explicit_keys;
        pin.from_environments = Some(from_environments);
    }
}

pub(super) async fn variables(
    store: &Store,
    org: &str,
    kind: Kind,
    name: &str,
    providers: &[String],
) -> Result<Vec<String>> {
    let mut declared = Vec::new();
    // Whether a missing agent matters is for the start to say, which may find its request id first.
    for kind in if kind == Kind::McpServer { vec![kind] } else { vec![Kind::Agent, Kind::Workflow] } {
        match store.find_resource(org, kind, name).await? {
            Some(server) if kind == Kind::McpServer => declared.push(pin_server(store, &server)?.1),
            Some(resource) => {
                let documents = Documents::load(store, org, &resource).await?;
                declared.push(descendants_env(store, org, documents.workflow.as_ref()).await?);
                declared.extend(documents.server_env.into_values().chain([documents.agent_env]));
            }
            None => {}
        }
    }
    let names: BTreeSet<_> = declared.iter().flat_map(Declarations::keys).chain(providers).cloned().collect();
    Ok(names.into_iter().collect())
}

/// What is declared by the agents and workflows that a workflow names, and so on down. Each applies its own defaults.
async fn descendants_env(store: &Store, org: &str, workflow: Option<&WorkflowSpec>) -> Result<Declarations> {
    let (mut due, mut seen, mut all) =
        (workflow.map(WorkflowSpec::references).unwrap_or_default(), BTreeSet::new(), Declarations::new());
    while let Some((kind, name, _)) = due.pop() {
        let found = store.find_resource(org, kind, &name).await?;
        let Some(resource) =
            found.filter(|found| matches!(kind, Kind::Agent | Kind::Workflow) && seen.insert(found.id.clone()))
        else {
            continue;
        };
        let documents = Documents::load(store, org, &resource).await?;
        due.extend(documents.workflow.iter().flat_map(WorkflowSpec::references));
        for (key, declared) in documents.server_env.into_values().chain([documents.agent_env]).flatten() {
            all.entry(key).or_default().is_secret |= declared.is_secret;
        }
    }
    Ok(all)
}

/// Gives its `env` apart too, with the defaults that are secret.
pub(super) fn pin_server(store: &Store, resource: &Resource) -> Result<(Pinned<McpServerSpec>, Declarations)> {
    let (Spec::McpServer(spec), Spec::McpServer(revealed)) = (&resource.document.spec, store.reveal(resource)?.spec)
    else {
        unreachable!("it was found by its kind")
    };
    Ok((pinned(resource, &**spec), revealed.env))
}

/// An agent and its servers as they stand. Only the `env` fields here hold the defaults that are secret.
struct Documents {
    agent: Pinned<AgentSpec>,
    agent_env: Declarations,
    servers: BTreeMap<String, Pinned<McpServerSpec>>,
    server_env: BTreeMap<String, Declarations>,
    /// With it, `agent` is what a workflow has in common with one.
    workflow: Option<WorkflowSpec>,
}

impl Documents {
    async fn load(store: &Store, org: &str, resource: &Resource) -> Result<Self> {
        let as_agent = |spec: &Spec| spec.as_agent().expect("it was found by its kind");
        let spec = as_agent(&resource.document.spec);
        let mut documents = Self {
            agent: pinned(resource, &spec),
            agent_env: as_agent(&store.reveal(resource)?.spec).env,
            servers: BTreeMap::new(),
            server_env: BTreeMap::new(),
            workflow: if let Spec::Workflow(workflow) = &resource.document.spec {
                Some((**workflow).clone())
            } else {
                None
            },
        };
        for usage in spec.mcp_server_usages.iter().filter(|usage| usage.mcp_server_ref.is_within(org)) {
            if let Some(resource) = store.find_resource(org, Kind::McpServer, &usage.slug()).await? {
                let (server, env) = pin_server(store, &resource)?;
                documents.servers.insert(usage.slug(), server);
                documents.server_env.insert(usage.slug(), env);
            }
        }
        Ok(documents)
    }
}

fn pinned<Spec: Clone>(resource: &Resource, spec: &Spec) -> Pinned<Spec> {
    Pinned {
        slug: resource.document.metadata.slug.clone(),
        version: resource.version,
        origin: resource.origin.clone(),
        package: resource.document.package(),
        plugin: resource.document.metadata.labels.get(abide_documents::plugin::PLUGIN_LABEL).cloned(),
        spec: spec.clone(),
    }
}
