//! Pins an agent and its servers as they stand, and resolves their variables.

use std::collections::{BTreeMap, BTreeSet};

use abide_proto::{
    api,
    document::{AgentSpec, Kind, McpServerSpec, Spec},
    plan::{Pin, Pinned},
    variables::{Declarations, Values, Variables},
    workspace::Setting,
};
use abide_store::{Resource, Store, Target};
use tonic::Status;

use super::{Api, Result};

impl Api {
    /// The pin has none of a run's flags set.
    pub(super) async fn pin(
        &self,
        org: &str,
        agent: &str,
        model: Option<String>,
        values: api::Values,
        setting: Setting,
    ) -> Result<(Pin, Variables)> {
        let Documents { agent, agent_env, servers, server_env } = Documents::load(&self.store, org, agent).await?;
        if let fields @ [_, ..] = &agent.spec.unsupported()[..] {
            // A setting that was ignored would be worse than one that is refused.
            let message = format!(
                "the Agent `{}` uses `{}`, which this version does not support; remove that to run it",
                agent.slug,
                fields.join("`, `")
            );
            return Err(Status::failed_precondition(message).into());
        }
        let environments = values.environments.clone();
        let mut given: Vec<_> = values.ambient.keys().chain(values.explicit.keys()).cloned().collect();
        given.sort();
        given.dedup();
        let variables =
            self.resolve(org, &agent_env, server_env.iter().map(|(slug, env)| (slug.as_str(), env)), values).await?;
        let model = model.or(agent.spec.chosen_model().map(Into::into));
        let mut pin = Pin { servers, model, environments, ..Pin::of(agent) };
        pin.given = given.into_iter().filter(|key| pin.declares(key)).collect();
        self.furnish(org, &mut pin, setting).await?;
        Ok((pin, variables))
    }

    /// The agent's, and the worker's.
    pub(super) fn targets(&self, pin: &Pin, variables: &Variables) -> Result<Vec<Target>> {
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

    pub(super) async fn resolve<'a>(
        &self,
        org: &str,
        agent: &Declarations,
        servers: impl IntoIterator<Item = (&'a str, &'a Declarations)>,
        values: api::Values,
    ) -> Result<Variables> {
        let mut stored = Vec::new();
        for name in &values.environments {
            if let Spec::Environment(environment) =
                self.store.reveal(&self.store.resource(org, Kind::Environment, name).await?)?.spec
            {
                stored.push(environment);
            }
        }
        let callers: Values = values.ambient.into_iter().chain(values.explicit).collect();
        Ok(Variables::resolve(agent, servers, &stored, &callers, &self.providers))
    }
}

pub(super) async fn variables(
    store: &Store,
    org: &str,
    kind: Kind,
    name: &str,
    providers: &[String],
) -> Result<Vec<String>> {
    let declared = match (store.find_resource(org, kind, name).await?, kind) {
        (Some(_), Kind::Agent) => {
            let documents = Documents::load(store, org, name).await?;
            documents.server_env.into_values().chain([documents.agent_env]).collect()
        }
        (Some(server), Kind::McpServer) => vec![pin_server(store, &server)?.1],
        // Whether a missing agent matters is for the start to say, which may find its request id first.
        _ => Vec::new(),
    };
    let names: BTreeSet<_> = declared.iter().flat_map(Declarations::keys).chain(providers).cloned().collect();
    Ok(names.into_iter().collect())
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
}

impl Documents {
    async fn load(store: &Store, org: &str, agent: &str) -> Result<Self> {
        let resource = store.resource(org, Kind::Agent, agent).await?;
        let (Spec::Agent(spec), Spec::Agent(revealed)) = (&resource.document.spec, store.reveal(&resource)?.spec)
        else {
            unreachable!("it was found by its kind")
        };
        let mut documents = Self {
            agent: pinned(&resource, &**spec),
            agent_env: revealed.env,
            servers: BTreeMap::new(),
            server_env: BTreeMap::new(),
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
        spec: spec.clone(),
    }
}
