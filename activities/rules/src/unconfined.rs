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

#[cfg(test)]
mod tests {
    use abide_documents::ToolApprovalOverride;
    use abide_proto::tool::ToolDefinition;
    use serde_json::{from_value, json};

    use super::*;

    /// Returns the tool of an agent that allows these hosts, clears `ls`, and has one override of each kind.
    fn unconfined_tool(allowed_hosts: &[&str]) -> PlannedTool {
        let spec = json!({"workspace": {"allowed_hosts": allowed_hosts}});
        let agent = json!({"slug": "coder", "version": 1, "origin": "/", "spec": spec});
        let definition = ToolDefinition { name: "execute".into(), ..Default::default() };
        let mut tool = PlannedTool::new("", &Default::default(), definition, &Default::default());
        tool.gate = Some((BuiltinGate::CommandsExcept(vec!["ls".into()]), "Run it".into()));
        for requires_approval in [false, true] {
            let tool_name = "execute".into();
            tool.overrides.push(ToolApprovalOverride { tool_name, requires_approval, message: None, when: None });
        }
        ask_where_unconfined(&mut tool, &RunSpec::of(from_value(agent).unwrap()));
        tool
    }

    #[test]
    fn only_an_override_clears_a_command_and_only_if_the_whole_network_is_allowed() {
        for (host, expected) in [("example.com", vec![true]), (ANY_HOST, vec![false, true])] {
            let tool = unconfined_tool(&[host]);
            let overrides: Vec<_> = tool.overrides.iter().map(|rule| rule.requires_approval).collect();
            assert_eq!(overrides, expected, "{host}");
            assert_eq!(tool.gate.unwrap().0, BuiltinGate::CommandsExcept(Vec::new()), "{host}");
        }
    }
}
