//! The names that an agent's own `tool_approval_overrides` may have. A server's tools are known only once it is connected.

use abide_peers::PeerTool;
use abide_proto::{attached::AttachedTool, harness::HarnessPermission, names::did_you_mean};
use strum::VariantArray;

use crate::builtin::Builtin;

/// The tools through which abide offers a server's resources.
pub const RESOURCE_TOOLS: [&str; 2] = ["list_resources", "read_resource"];

/// Why an override of this name, in the agent's own list, could never apply. None if it could.
pub fn own_override_fault(name: &str) -> Option<String> {
    if name.parse::<AttachedTool>().is_ok() {
        let why = "this tool never waits for approval; its datastore's grants, or its channel, say what it may do";
        return Some(why.into());
    }
    if name.parse() == Ok(Builtin::Sessions) {
        return Some("`sessions` stands for several tools; name each that you mean, such as `session_create`".into());
    }
    let builtins = Builtin::VARIANTS.iter().filter(|tool| **tool != Builtin::Sessions);
    let mut known: Vec<String> = builtins.map(ToString::to_string).collect();
    known.extend(PeerTool::VARIANTS.iter().map(ToString::to_string));
    known.extend(HarnessPermission::VARIANTS.iter().map(ToString::to_string));
    known.extend(RESOURCE_TOOLS.map(String::from));
    if known.iter().any(|known| known == name) {
        return None;
    }
    let hint = did_you_mean(name, known.iter().map(String::as_str)).unwrap_or_default();
    Some(format!(
        "`{name}` is no built-in tool that can be overridden (a server's tools are overridden in its usage){hint}"
    ))
}

#[cfg(test)]
mod tests {
    use super::own_override_fault;

    #[test]
    fn only_a_tool_that_meets_the_gate_can_be_overridden() {
        for name in ["execute", "task", "session_create", "harness_edit", "read_resource"] {
            assert_eq!(own_override_fault(name), None, "{name}");
        }
        for name in ["", "refund", "sessions", "insert_record", "result_read", "Execute"] {
            assert!(own_override_fault(name).is_some(), "{name}");
        }
        assert!(own_override_fault("harness_exec").unwrap().ends_with("did you mean `harness_execute`?"));
    }
}
