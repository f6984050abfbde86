//! A document of any kind, and what can be asked of all kinds alike.

use abide_proto::placeholders::Values;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    agent::AgentSpec,
    channel::ChannelSpec,
    datastore::DatastoreSpec,
    declarations::Declarations,
    environment::EnvironmentSpec,
    kind::Kind,
    mcp_server::McpServerSpec,
    metadata::Metadata,
    model_use::ModelUse,
    organization::OrganizationSpec,
    reference::Reference,
    schedule::ScheduleSpec,
    skill::SkillSpec,
    toolset::{OpenApiSource, ToolsetSpec},
    trigger::TriggerSpec,
    workflow::WorkflowSpec,
};

pub const API_VERSION: &str = "agentic.stigmer.ai/v1";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "DocumentFields")]
pub struct Document {
    pub metadata: Metadata,
    #[serde(flatten)]
    pub spec: Spec,
}

/// A document is read through this, because `flatten` can read neither a spec's floats nor its large integers.
#[derive(Deserialize)]
struct DocumentFields {
    metadata: Metadata,
    kind: Value,
    spec: Value,
}

impl TryFrom<DocumentFields> for Document {
    type Error = serde_json::Error;

    fn try_from(DocumentFields { metadata, kind, spec }: DocumentFields) -> serde_json::Result<Self> {
        // The kind comes first, so that serde need not buffer the spec.
        let tagged = Value::from_iter([("kind", kind), ("spec", spec)]);
        Ok(Self { metadata, spec: serde_json::from_value(tagged)? })
    }
}

/// The `kind` of a document, with its `spec`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", content = "spec")]
pub enum Spec {
    Agent(Box<AgentSpec>),
    McpServer(Box<McpServerSpec>),
    Environment(EnvironmentSpec),
    Skill(SkillSpec),
    Workflow(Box<WorkflowSpec>),
    Schedule(Box<ScheduleSpec>),
    Datastore(DatastoreSpec),
    AgentChannel(Box<ChannelSpec>),
    Trigger(Box<TriggerSpec>),
    Toolset(Box<ToolsetSpec>),
    Organization(OrganizationSpec),
}

impl Document {
    /// The document's schedule, if it is a `Schedule` or a workflow that has one.
    pub fn timetable(&self) -> Option<ScheduleSpec> {
        match &self.spec {
            Spec::Schedule(schedule) => Some((**schedule).clone()),
            Spec::Workflow(workflow) => workflow.timetable(&self.metadata.slug),
            _ => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self.spec {
            Spec::Agent(_) => Kind::Agent,
            Spec::McpServer(_) => Kind::McpServer,
            Spec::Toolset(_) => Kind::Toolset,
            Spec::Environment(_) => Kind::Environment,
            Spec::Skill(_) => Kind::Skill,
            Spec::Workflow(_) => Kind::Workflow,
            Spec::Schedule(_) => Kind::Schedule,
            Spec::Datastore(_) => Kind::Datastore,
            Spec::AgentChannel(_) => Kind::AgentChannel,
            Spec::Trigger(_) => Kind::Trigger,
            Spec::Organization(_) => Kind::Organization,
        }
    }

    /// Takes the secret values out, so that the rest can be stored and shown as it is.
    pub fn take_secrets(&mut self) -> Values {
        self.secret_slots().into_iter().filter_map(|(key, slot)| Some((key.clone(), slot.take()?))).collect()
    }

    /// Puts values into the secrets that have none.
    pub fn fill_secrets(&mut self, secrets: &Values) {
        for (key, slot) in self.secret_slots().into_iter().filter(|(_, slot)| slot.is_none()) {
            *slot = secrets.get(key).cloned();
        }
    }

    fn secret_slots(&mut self) -> Vec<(&String, &mut Option<String>)> {
        fn defaults(env: &mut Declarations) -> Vec<(&String, &mut Option<String>)> {
            env.iter_mut().filter(|(_, spec)| spec.is_secret).map(|(key, spec)| (key, &mut spec.default)).collect()
        }
        match &mut self.spec {
            Spec::Agent(agent) => defaults(&mut agent.env),
            Spec::McpServer(server) => defaults(&mut server.env),
            Spec::Toolset(toolset) => defaults(&mut toolset.env),
            Spec::Workflow(workflow) => defaults(&mut workflow.env),
            Spec::Skill(_) | Spec::Schedule(_) | Spec::Datastore(_) | Spec::AgentChannel(_) | Spec::Trigger(_) => {
                Vec::new()
            }
            Spec::Organization(_) => Vec::new(),
            Spec::Environment(environment) => {
                let secrets = environment.data.iter_mut().filter(|(_, entry)| entry.is_secret);
                secrets.map(|(key, entry)| (key, &mut entry.value)).collect()
            }
        }
    }
}

impl Spec {
    pub fn env(&self) -> Option<&Declarations> {
        match self {
            Self::Agent(agent) => Some(&agent.env),
            Self::McpServer(server) => Some(&server.env),
            Self::Toolset(toolset) => Some(&toolset.env),
            Self::Workflow(workflow) => Some(&workflow.env),
            _ => None,
        }
    }

    /// The resources that it names: each with the kinds that it may be of, and the pointer to the name.
    pub fn references(&self) -> Vec<(Vec<Kind>, Reference, String)> {
        let mut found = Vec::new();
        match self {
            Self::Agent(agent) => {
                for (index, usage) in agent.mcp_server_usages.iter().enumerate() {
                    found.push((
                        vec![usage.kind()],
                        usage.mcp_server_ref.clone(),
                        format!("/mcp_server_usages/{index}/mcp_server_ref/slug"),
                    ));
                }
                for (index, usage) in agent.toolset_usages.iter().enumerate() {
                    let at = format!("/toolset_usages/{index}/toolset_ref/slug");
                    found.push((vec![Kind::Toolset], usage.toolset_ref.clone(), at));
                }
                for (index, usage) in agent.datastore_usages.iter().enumerate() {
                    let at = format!("/datastore_usages/{index}/datastore_ref/slug");
                    found.push((vec![Kind::Datastore], usage.datastore_ref.clone(), at));
                }
                let sub_agents = agent
                    .sub_agents
                    .iter()
                    .enumerate()
                    .map(|(index, sub_agent)| (format!("/sub_agents/{index}"), &sub_agent.skill_refs));
                for (owner, skills) in [(String::new(), &agent.skill_refs)].into_iter().chain(sub_agents) {
                    let skill = |(index, skill): (usize, &Reference)| {
                        (vec![Kind::Skill], skill.clone(), format!("{owner}/skill_refs/{index}/slug"))
                    };
                    found.extend(skills.iter().enumerate().map(skill));
                }
            }
            Self::Workflow(workflow) => found.extend(
                workflow.references().into_iter().map(|(kind, name, at)| (vec![kind], Reference::to(name), at)),
            ),
            Self::Toolset(toolset) => {
                for (index, name) in toolset.workflows.iter().enumerate() {
                    found.push((vec![Kind::Workflow], Reference::to(name.clone()), format!("/workflows/{index}")));
                }
            }
            Self::Schedule(schedule) => {
                found.push((schedule.target_kinds(), schedule.target.clone(), "/target/slug".into()))
            }
            Self::Organization(organization) => {
                for (index, budget) in organization.budgets.iter().enumerate() {
                    let Some(agent) = &budget.agent else { continue };
                    let at = format!("/budgets/{index}/agent");
                    found.push((vec![Kind::Agent, Kind::Workflow], Reference::to(agent.clone()), at));
                }
            }
            Self::Trigger(trigger) => found.extend(trigger.references()),
            Self::AgentChannel(channel) => {
                found.push((vec![Kind::Agent], channel.agent_ref.clone(), "/agent_ref/slug".into()));
                let listed = channel.environment_refs.iter().enumerate();
                let listed = listed.map(|(index, it)| (it, format!("/environment_refs/{index}/slug")));
                let all = listed.chain(channel.app_ref.iter().map(|it| (it, "/app_ref/slug".into())));
                found.extend(all.map(|(reference, at)| (vec![Kind::Environment], reference.clone(), at)));
            }
            _ => {}
        }
        found
    }

    pub fn model_uses(&self) -> Vec<ModelUse> {
        match self {
            Self::Agent(agent) => agent.model_uses(),
            Self::Workflow(workflow) => workflow.model_uses(),
            _ => Vec::new(),
        }
    }

    /// The settings of a server, or of a toolset in the form of a server. Other kinds have none.
    pub fn as_server(&self) -> Option<McpServerSpec> {
        match self {
            Self::McpServer(server) => Some((**server).clone()),
            Self::Toolset(toolset) => Some(toolset.as_server()),
            _ => None,
        }
    }

    pub fn openapi_source(&self) -> Option<&OpenApiSource> {
        if let Self::Toolset(toolset) = self { toolset.openapi.as_ref() } else { None }
    }

    /// The settings of an agent, or those that a workflow has in common with one. Other kinds have none.
    pub fn as_agent(&self) -> Option<AgentSpec> {
        match self {
            Self::Agent(agent) => Some((**agent).clone().with_toolsets_as_servers()),
            Self::Workflow(workflow) => Some(workflow.as_agent(&workflow.program())),
            _ => None,
        }
    }
}
