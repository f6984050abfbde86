//! The YAML documents that users write, and their reader.
//!
//! Each kind has a module, such as `agent` for `kind: Agent`, and [`Document`] holds one of any kind.
//!
//! [`read()`] has three passes, and each reports all that it finds. `tree` turns bytes into nodes with positions.
//! `conform` checks the nodes against the schema of the types. Each type's `check` covers what a schema cannot say.
//!
//! The doc comments of the types that derive `JsonSchema` are shown to users, in their editors.

mod agent;
pub mod builtin;
mod channel;
mod client_config;
mod conform;
pub mod cron;
mod datastore;
mod datastore_check;
pub mod declarations;
mod diagnostic;
mod document;
mod end_users;
mod environment;
mod fields;
mod front_matter;
mod harness;
mod idempotent_tool;
mod json_comments;
mod kind;
mod mcp_server;
mod metadata;
mod model_use;
mod notify;
mod organization;
mod own_tool_names;
pub mod plugin;
mod read;
pub mod recording;
pub mod records;
mod reference;
pub mod run_inputs;
mod schedule;
mod schema;
pub mod script;
pub mod shell_words;
mod skill;
mod skill_folder;
mod tool_source;
mod toolset;
mod toolset_sources;
mod tree;
mod trigger;
pub mod trigger_status;
pub mod variables;
mod workflow;
mod workspace;

pub use agent::*;
pub use channel::*;
pub use client_config::workspace_folder;
pub use datastore::*;
pub use declarations::VariableSpec;
pub use diagnostic::{Diagnostic, Severity};
pub use document::{API_VERSION, Document, Spec};
pub use end_users::{EndUserSettings, ShownCall};
pub use environment::*;
pub use front_matter::{FrontMatter, FrontMatterSyntax};
pub use harness::{AcpSpec, HarnessSpec, Preset};
pub use idempotent_tool::{IdempotentTool, check_idempotent_tools};
pub use kind::Kind;
pub use mcp_server::*;
pub use metadata::{DEFAULT_ORG, MAX_SLUG_LENGTH, Metadata};
pub use model_use::{ModelUse, is_credential};
pub use notify::Notify;
pub use organization::{BudgetSpec, OrganizationSpec};
pub use own_tool_names::{RESOURCE_TOOLS, own_override_fault};
pub use read::{
    LocatedDocument, ReadResult, duplicates, misspelt_references, read, read_as, read_folder, read_in_project,
    read_value,
};
pub use reference::Reference;
pub use schedule::*;
pub use schema::schema;
pub use skill::*;
pub use skill_folder::*;
pub use tool_source::ToolSource;
pub use toolset::*;
pub use toolset_sources::*;
pub use tree::MAX_FILE_BYTES;
pub use trigger::*;
pub use workflow::*;
pub use workspace::*;
