//! Starts a run: pins its documents, resolves its variables, and stores it.

use std::collections::{BTreeMap, BTreeSet};

use abide_proto::{
    api::StartRunRequest,
    document::{AgentSpec, Kind, McpServerSpec, Spec, slugify},
    id::RunId,
    plan::{Pin, Pinned},
    variables::{Declarations, Values, Variables, provider_variables},
};
use abide_store::{NewRun, Resource, Store};
use serde_json::json;
use tonic::Status;

use super::{Result, caller, org};

const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_REQUEST_ID_BYTES: usize = 256;

pub(super) async fn start(store: &Store, request: StartRunRequest) -> Result<RunId> {
    let org = org(&request.org);
    if request.message.trim().is_empty() || request.message.len() > MAX_MESSAGE_BYTES {
        return Err(Status::invalid_argument("the message must hold some text, and at most 4 MiB").into());
    }
    if request.request_id.as_ref().is_some_and(|id| id.is_empty() || id.len() > MAX_REQUEST_ID_BYTES) {
        return Err(
            Status::invalid_argument(format!("a request id must have 1 to {MAX_REQUEST_ID_BYTES} bytes")).into()
        );
    }
    let session = match &request.session {
        Some(prefix) => Some(store.find_session(org, prefix).await?),
        None => None,
    };
    let StartRunRequest { message, model, environments, variables, approve_all, .. } = &request;
    let input = || {
        store.keyed_digest(&json!([
            slugify(&request.agent),
            message,
            session,
            model,
            environments,
            variables,
            approve_all
        ]))
    };
    let request_key = request.request_id.clone().map(|id| (id, input()));
    // Before anything is looked up, since the agent may be gone by now.
    if let Some(key) = &request_key
        && let Some(run) = store.requested(org, key).await?
    {
        return Ok(run);
    }

    let documents = Documents::load(store, org, &request.agent).await?;
    documents.refuse_unsupported()?;
    let mut stored = Vec::new();
    for name in environments {
        if let Spec::Environment(environment) = store.reveal(&store.resource(org, Kind::Environment, name).await?)?.spec
        {
            stored.push(environment);
        }
    }
    let callers: Values = request.ambient_variables.clone().into_iter().chain(variables.clone()).collect();
    let servers = documents.server_env.iter().map(|(slug, env)| (slug.as_str(), env));
    let variables = Variables::resolve(&documents.agent_env, servers, &stored, &callers);

    let model = model.as_deref().or(documents.agent.spec.chosen_model()).map(str::to_owned);
    let pin = Pin { agent: documents.agent, servers: documents.servers, model, approve_all: *approve_all };
    let message = variables.mask(&Values::new()).text(message);
    Ok(store
        .create_run(NewRun { org: org.into(), session, request: request_key, message, pin, variables, by: caller() })
        .await?)
}

pub(super) async fn variables(store: &Store, org: &str, agent: &str) -> Result<Vec<String>> {
    // Whether a missing agent matters is for the start to say, which may find its request id first.
    let documents = match store.find_resource(org, Kind::Agent, agent).await? {
        Some(_) => Some(Documents::load(store, org, agent).await?),
        None => None,
    };
    let declared = documents.iter().flat_map(|documents| documents.server_env.values().chain([&documents.agent_env]));
    let names: BTreeSet<_> =
        declared.flat_map(Declarations::keys).cloned().chain(provider_variables().map(str::to_owned)).collect();
    Ok(names.into_iter().collect())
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
            if let Some(resource) = store.find_resource(org, Kind::McpServer, &usage.slug()).await?
                && let (Spec::McpServer(spec), Spec::McpServer(revealed)) =
                    (&resource.document.spec, store.reveal(&resource)?.spec)
            {
                documents.servers.insert(usage.slug(), pinned(&resource, &**spec));
                documents.server_env.insert(usage.slug(), revealed.env);
            }
        }
        Ok(documents)
    }

    /// A budget or a condition that was ignored would be worse than one that is refused.
    fn refuse_unsupported(&self) -> Result<(), Status> {
        let agent = (format!("the Agent `{}`", self.agent.slug), self.agent.spec.unsupported());
        let servers =
            self.servers.values().map(|server| (format!("the McpServer `{}`", server.slug), server.spec.unsupported()));
        let uses = [agent].into_iter().chain(servers).filter(|(_, fields)| !fields.is_empty());
        let uses: Vec<_> = uses.map(|(who, fields)| format!("{who} uses `{}`", fields.join("`, `"))).collect();
        if uses.is_empty() {
            return Ok(());
        }
        Err(Status::failed_precondition(format!(
            "{}, which this version does not support; remove that to run it",
            uses.join(", and ")
        )))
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
