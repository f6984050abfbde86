//! Starts a run: pins its documents, resolves its variables, and stores it.

use std::collections::{BTreeMap, BTreeSet};

use abide_proto::{
    api::{self, StartRunRequest},
    document::{AgentSpec, ApprovalMode, Kind, McpServerSpec, Spec, slugify},
    id::RunId,
    plan::{Pin, Pinned},
    variables::{Declarations, Values, Variables, provider_variables},
};
use abide_store::{NewRun, Resource, Store};
use serde_json::json;
use tonic::Status;

use super::{Api, Result, org};

const MAX_MESSAGE_BYTES: usize = 4 << 20;
const MAX_METADATA_BYTES: usize = 16 << 10;
const MAX_REQUEST_ID_BYTES: usize = 256;

impl Api {
    pub(super) async fn start(&self, request: StartRunRequest) -> Result<RunId> {
        let (store, org) = (&self.store, org(&request.org));
        let metadata_bytes: usize = request.session_metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
        if metadata_bytes > MAX_METADATA_BYTES || (request.session.is_some() && metadata_bytes > 0) {
            return Err(Status::invalid_argument("only a new session takes metadata, and at most 16 KiB of it").into());
        }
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
        let StartRunRequest { message, model, approve_all, unattended, session_metadata, .. } = &request;
        let values = request.values.clone().unwrap_or_default();
        let input = || {
            let flags = json!([model, values.environments, values.explicit, approve_all, unattended, session_metadata]);
            store.keyed_digest(&json!([slugify(&request.agent), message, session, flags]))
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
        let servers = documents.server_env.iter().map(|(slug, env)| (slug.as_str(), env));
        let variables = self.resolve(org, &documents.agent_env, servers, values).await?;

        let model = model.as_deref().or(documents.agent.spec.chosen_model()).map(str::to_owned);
        let unattended = *unattended || documents.agent.spec.execution_config.approval_mode == ApprovalMode::Unattended;
        let pin =
            Pin { agent: documents.agent, servers: documents.servers, model, approve_all: *approve_all, unattended };
        let (message, session_metadata) = (variables.mask(&Values::new()).text(message), session_metadata.clone());
        let by = self.caller.clone();
        Ok(store
            .create_run(NewRun {
                org: org.into(),
                session,
                request: request_key,
                session_metadata,
                message,
                pin,
                variables,
                by,
            })
            .await?)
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

pub(super) async fn variables(store: &Store, org: &str, kind: Kind, name: &str) -> Result<Vec<String>> {
    let declared = match (store.find_resource(org, kind, name).await?, kind) {
        (Some(_), Kind::Agent) => {
            let documents = Documents::load(store, org, name).await?;
            documents.server_env.into_values().chain([documents.agent_env]).collect()
        }
        (Some(server), Kind::McpServer) => vec![pin_server(store, &server)?.1],
        // Whether a missing agent matters is for the start to say, which may find its request id first.
        _ => Vec::new(),
    };
    let names: BTreeSet<_> =
        declared.iter().flat_map(Declarations::keys).cloned().chain(provider_variables().map(str::to_owned)).collect();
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
