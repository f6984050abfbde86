//! The YAML that users write.
//!
//! Reading goes in three passes, each of which reports all that it finds: `tree` turns bytes into nodes with
//! positions, `conform` holds the nodes against the schema of the types here, and `check` on each type covers what a
//! schema cannot say.

mod agent;
pub mod builtin;
mod channel;
mod client_config;
mod conform;
mod datastore;
mod diagnostic;
mod environment;
mod front_matter;
mod harness;
mod json_comments;
mod mcp_server;
mod notify;
mod own_tool_names;
pub mod plugin;
mod read;
pub mod recording;
pub mod records;
pub mod run_inputs;
mod schedule;
mod schema;
pub mod script;
mod skill;
mod tree;
pub mod variables;
mod workflow;
mod workspace;

use std::collections::BTreeMap;

use abide_dsl::Fault;
use abide_proto::{names::did_you_mean, placeholders::Values};
pub use agent::*;
pub use channel::*;
pub use datastore::*;
pub use diagnostic::{Diagnostic, Severity};
pub use environment::*;
pub use front_matter::{Form, FrontMatter};
pub use harness::{AcpSpec, HarnessSpec, Preset};
pub use mcp_server::*;
pub use notify::Notify;
pub use own_tool_names::{RESOURCE_TOOLS, own_override_fault};
pub use read::{Located, Reading, duplicates, misspelt_references, read, read_as, read_folder};
pub use schedule::*;
pub use schema::schema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use skill::*;
use strum::VariantNames;
pub use tree::MAX_FILE_BYTES;
pub use workflow::*;
pub use workspace::*;

use crate::variables::Declarations;

pub const API_VERSION: &str = "agentic.stigmer.ai/v1";
pub const DEFAULT_ORG: &str = "default";
pub const MAX_SLUG_LENGTH: usize = 63;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Document {
    pub metadata: Metadata,
    #[serde(flatten)]
    pub spec: Spec,
}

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
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
    VariantNames,
)]
pub enum Kind {
    Agent,
    McpServer,
    Environment,
    Skill,
    Workflow,
    Schedule,
    Datastore,
    AgentChannel,
}

impl std::str::FromStr for Kind {
    type Err = String;

    /// Takes any spelling that a person might type: `mcp_server`, `mcp-servers`, `server`.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().replace(['_', '-'], "").trim_end_matches('s') {
            "agent" => Ok(Self::Agent),
            "mcpserver" | "server" => Ok(Self::McpServer),
            "environment" | "env" => Ok(Self::Environment),
            "skill" => Ok(Self::Skill),
            "workflow" => Ok(Self::Workflow),
            "schedule" => Ok(Self::Schedule),
            "datastore" => Ok(Self::Datastore),
            "agentchannel" | "channel" => Ok(Self::AgentChannel),
            "plugin" => Err("a plugin is no document; use `abide plugin`".into()),
            _ => {
                let hint = did_you_mean(text, Self::VARIANTS.iter().copied());
                Err(format!(
                    "unknown kind `{text}`{}",
                    hint.unwrap_or(format!("; use one of {}", Self::VARIANTS.join(", ")))
                ))
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    /// What references and commands use. Made from the name if absent.
    pub slug: String,
    /// The organisation. If absent, the command's `--org`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub org: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// Kept, with no effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub visibility: Option<String>,
    /// Set by abide. What a file says here is not used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Set by abide. What a file says here is not used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Value>,
}

/// Another resource. A plain name stands for its slug.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "slug"))]
pub struct Reference {
    pub slug: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub org: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

impl Reference {
    pub fn to(slug: impl Into<String>) -> Self {
        Self { slug: slug.into(), kind: None, org: None, version: None }
    }

    /// The tag or the digest that it asks for, unless it takes the latest version.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref().filter(|version| !matches!(*version, "" | "latest"))
    }

    /// A reference never reaches into another organisation.
    pub fn is_within(&self, org: &str) -> bool {
        self.org.as_deref().is_none_or(|own| own.is_empty() || own == org)
    }
}

impl Document {
    /// What it has Temporal start by the clock.
    pub fn timetable(&self) -> Option<ScheduleSpec> {
        match &self.spec {
            Spec::Schedule(schedule) => Some((**schedule).clone()),
            Spec::Workflow(workflow) => workflow.timetable(&self.metadata.slug),
            _ => None,
        }
    }

    /// The files that it has come with, if it is a plugin's.
    pub fn package(&self) -> Option<abide_proto::id::Digest> {
        self.metadata.labels.get(crate::plugin::VERSION_LABEL)?.parse().ok()
    }

    pub fn kind(&self) -> Kind {
        match self.spec {
            Spec::Agent(_) => Kind::Agent,
            Spec::McpServer(_) => Kind::McpServer,
            Spec::Environment(_) => Kind::Environment,
            Spec::Skill(_) => Kind::Skill,
            Spec::Workflow(_) => Kind::Workflow,
            Spec::Schedule(_) => Kind::Schedule,
            Spec::Datastore(_) => Kind::Datastore,
            Spec::AgentChannel(_) => Kind::AgentChannel,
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
            Spec::Workflow(workflow) => defaults(&mut workflow.env),
            Spec::Skill(_) | Spec::Schedule(_) | Spec::Datastore(_) | Spec::AgentChannel(_) => Vec::new(),
            Spec::Environment(environment) => {
                let secrets = environment.data.iter_mut().filter(|(_, entry)| entry.is_secret);
                secrets.map(|(key, entry)| (key, &mut entry.value)).collect()
            }
        }
    }
}

fn check_condition(rule: String, when: Option<&str>) -> Option<Fault> {
    abide_dsl::condition::check(when?).err().map(|why| Fault::new(rule + "/when", why))
}

fn zone_fault(zone: Option<&str>) -> Option<String> {
    let is_known = |zone: &&str| jiff::tz::TimeZone::get(zone).is_ok_and(|found| found.iana_name() == Some(zone));
    zone.filter(|zone| !is_known(zone)).map(|_| "give a zone such as `Europe/Berlin`".into())
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The names whose flag is set.
fn named<const N: usize>(fields: [(&'static str, bool); N]) -> Vec<&'static str> {
    fields.into_iter().filter_map(|(name, used)| used.then_some(name)).collect()
}

impl Spec {
    pub fn env(&self) -> Option<&Declarations> {
        match self {
            Self::Agent(agent) => Some(&agent.env),
            Self::McpServer(server) => Some(&server.env),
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
                        vec![Kind::McpServer],
                        usage.mcp_server_ref.clone(),
                        format!("/mcp_server_usages/{index}/mcp_server_ref/slug"),
                    ));
                }
                for (index, usage) in agent.datastore_usages.iter().enumerate() {
                    let at = format!("/datastore_usages/{index}/datastore_ref/slug");
                    found.push((vec![Kind::Datastore], usage.datastore_ref.clone(), at));
                }
                let helpers = agent
                    .sub_agents
                    .iter()
                    .enumerate()
                    .map(|(index, helper)| (format!("/sub_agents/{index}"), &helper.skill_refs));
                for (owner, skills) in [(String::new(), &agent.skill_refs)].into_iter().chain(helpers) {
                    let skill = |(index, skill): (usize, &Reference)| {
                        (vec![Kind::Skill], skill.clone(), format!("{owner}/skill_refs/{index}/slug"))
                    };
                    found.extend(skills.iter().enumerate().map(skill));
                }
            }
            Self::Workflow(workflow) => found.extend(
                workflow.references().into_iter().map(|(kind, name, at)| (vec![kind], Reference::to(name), at)),
            ),
            Self::Schedule(schedule) => {
                found.push((schedule.target_kinds(), schedule.target.clone(), "/target/slug".into()))
            }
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

    /// Of what can be run.
    pub fn as_agent(&self) -> Option<AgentSpec> {
        match self {
            Self::Agent(agent) => Some((**agent).clone()),
            Self::Workflow(workflow) => Some(workflow.as_agent(&workflow.program())),
            _ => None,
        }
    }
}
