//! The approval rules for commands on a system that cannot confine them.

use abide_documents::builtin::BuiltinGate;
use abide_proto::hosts::ANY_HOST;

use crate::plan::{PlannedTool, RunSpec};

/// Whether the document has accepted that its commands can reach anything.
pub fn allows_whole_network(run_spec: &RunSpec) -> bool {
    run_spec.hosts_for_commands().iter().any(|host| host == ANY_HOST)
}

/// Whoever cleared a command in the document counted on its confinement. So `allowed_commands` no longer clears one, and
/// an override does only where the document allows the whole network anyway.
pub fn ask_where_unconfined(tool: &mut PlannedTool, run_spec: &RunSpec) {
    if let Some((BuiltinGate::CommandsExcept(allowed), _)) = &mut tool.gate {
        allowed.clear();
    }
    if !allows_whole_network(run_spec) {
        tool.overrides.retain(|rule| rule.requires_approval);
    }
}
