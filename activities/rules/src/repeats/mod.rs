//! Decides whether a call may repeat an earlier write whose outcome the model does not know.

mod difference;
mod time;

use abide_documents::builtin::Builtin;
use abide_proto::{
    harness::HarnessPermission,
    id::{Digest, OperationId},
    run::CallOutcome,
};
use difference::are_clearly_different;
use serde_json::Value;

use crate::{ledger::State, plan::PlannedTool, tool_kind::ToolKind};

/// An earlier write whose outcome the model does not know.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownOperation {
    pub id: OperationId,
    pub server: String,
    /// A digest of where it was sent.
    pub destination: Digest,
    pub arguments: Value,
    pub doubt: RepeatRisk,
}

/// Why the model may repeat a write by mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RepeatRisk {
    /// No answer came, and nobody has found out whether the write took effect.
    Unresolved,
    /// The write took effect, which came out after the model had been told otherwise.
    TookEffect,
    /// A fork, or the session that this one was forked from, is sending it.
    InFlight,
    /// Its run was erased. All that is left of its arguments is their digest, which stands in their place as a text.
    Erased,
}

/// What is recorded of a write in this session, or in one that shares a beginning with it.
#[derive(Clone, Copy, Debug)]
pub struct EarlierWrite {
    pub state: State,
    /// Whether it took effect, once its unknown outcome has been resolved.
    pub happened: Option<bool>,
    /// The outcome that the model was told.
    pub reported_outcome: Option<CallOutcome>,
    /// Whether its run is in the same tree as one of this session's runs.
    pub is_of_this_session: bool,
}

impl EarlierWrite {
    /// Returns None if the model cannot repeat the write by mistake.
    pub fn doubt(&self) -> Option<RepeatRisk> {
        let was_misreported = matches!(self.reported_outcome, Some(CallOutcome::Unknown | CallOutcome::NotRun));
        match (self.state, self.happened) {
            (State::Sending, _) if !self.is_of_this_session => Some(RepeatRisk::InFlight),
            (State::Unknown, None) => Some(RepeatRisk::Unresolved),
            (State::Unknown, Some(true)) if was_misreported => Some(RepeatRisk::TookEffect),
            _ => None,
        }
    }
}

/// A call that is about to meet the gate.
pub(crate) struct LaterCall<'a> {
    pub tool: &'a PlannedTool,
    pub arguments: &'a Value,
    pub destination: &'a Digest,
    pub approve_all: bool,
}

/// `earlier` is a call of a tool with the same name, on any server.
pub(crate) fn may_repeat(later: &LaterCall<'_>, earlier: &UnknownOperation) -> bool {
    let kind = later.tool.kind();
    let arguments = later.arguments;
    if earlier.doubt == RepeatRisk::Erased {
        return earlier.arguments == Digest::of_json(arguments).as_str();
    }
    let is_same_server = earlier.server == later.tool.server || earlier.destination == *later.destination;
    let can_wait_for_person = !matches!(kind, ToolKind::Attached(_));
    if earlier.doubt == RepeatRisk::Unresolved && is_same_server && can_wait_for_person && !later.approve_all {
        return true;
    }
    if kind != ToolKind::Mcp {
        // A command or a message is all free text. A write that took effect stays on record for the whole session, so
        // the general rule would stop every later command, and every later message to that recipient, for good.
        if earlier.doubt == RepeatRisk::TookEffect {
            return has_same_content(&earlier.arguments, arguments);
        }
        // The other arguments of a command say only how it is run.
        if matches!(kind, ToolKind::Builtin(Builtin::Execute) | ToolKind::HarnessPermission(HarnessPermission::Execute))
        {
            return true;
        }
    }
    !are_clearly_different(&earlier.arguments, arguments)
}

/// Whether two calls of one of abide's own tools have the same command, or else the same arguments.
fn has_same_content(earlier: &Value, later: &Value) -> bool {
    match (command_of(earlier), command_of(later)) {
        (Some(earlier), Some(later)) => earlier.split_whitespace().eq(later.split_whitespace()),
        _ => earlier == later,
    }
}

/// Some harnesses give a command only as the title of its call.
fn command_of(arguments: &Value) -> Option<&str> {
    arguments["command"].as_str().or(arguments["title"].as_str())
}

#[cfg(test)]
mod tests {
    use abide_proto::tool::ToolDefinition;
    use serde_json::json;

    use super::*;

    const ID: &str = "00000000-0000-0000-0000-000000000000";

    /// A later call, and the earlier one that it is compared with. Each server is its name and its address.
    struct Case {
        tool: &'static str,
        earlier_server: (&'static str, &'static str),
        later_server: (&'static str, &'static str),
        earlier_arguments: Value,
        doubt: RepeatRisk,
        approve_all: bool,
    }

    impl Case {
        fn charge() -> Self {
            Self {
                tool: "charge",
                earlier_server: ("shop", "https://shop.example"),
                later_server: ("shop", "https://shop.example"),
                earlier_arguments: json!({"order": 7}),
                doubt: RepeatRisk::Unresolved,
                approve_all: true,
            }
        }

        fn own_tool(tool: &'static str, earlier_arguments: Value) -> Self {
            Self { tool, earlier_server: ("", ""), later_server: ("", ""), earlier_arguments, ..Self::charge() }
        }

        fn is_held(&self, arguments: Value) -> bool {
            let definition = ToolDefinition { name: self.tool.into(), ..Default::default() };
            let tool = PlannedTool::new(self.later_server.0, &Default::default(), definition, &Default::default());
            let destination = Digest::of_bytes(self.later_server.1.as_bytes());
            let later = LaterCall {
                tool: &tool,
                arguments: &arguments,
                destination: &destination,
                approve_all: self.approve_all,
            };
            let earlier = UnknownOperation {
                id: ID.parse().unwrap(),
                server: self.earlier_server.0.into(),
                destination: Digest::of_bytes(self.earlier_server.1.as_bytes()),
                arguments: self.earlier_arguments.clone(),
                doubt: self.doubt,
            };
            may_repeat(&later, &earlier)
        }
    }

    #[test]
    fn an_erased_write_holds_only_the_same_arguments() {
        let digest = Digest::of_json(&json!({"order": 7}));
        let case = Case { doubt: RepeatRisk::Erased, earlier_arguments: digest.as_str().into(), ..Case::charge() };
        assert!(case.is_held(json!({"order": 7})));
        assert!(!case.is_held(json!({"order": 8})));
    }

    #[test]
    fn an_unknown_write_is_in_doubt_until_it_had_no_effect_or_the_model_knows_that_it_had() {
        let doubt = |happened, outcome| {
            EarlierWrite { state: State::Unknown, happened, reported_outcome: Some(outcome), is_of_this_session: true }
                .doubt()
        };
        assert_eq!(doubt(None, CallOutcome::Unknown), Some(RepeatRisk::Unresolved));
        assert_eq!(doubt(Some(true), CallOutcome::Unknown), Some(RepeatRisk::TookEffect));
        assert_eq!(doubt(Some(true), CallOutcome::NotRun), Some(RepeatRisk::TookEffect));
        assert_eq!(doubt(Some(true), CallOutcome::Ok), None);
        assert_eq!(doubt(Some(false), CallOutcome::Unknown), None);
    }

    #[test]
    fn a_write_in_flight_is_in_doubt_only_for_another_session() {
        let own =
            EarlierWrite { state: State::Sending, happened: None, reported_outcome: None, is_of_this_session: true };
        assert_eq!(own.doubt(), None);
        assert_eq!(EarlierWrite { is_of_this_session: false, ..own }.doubt(), Some(RepeatRisk::InFlight));
    }

    #[test]
    fn a_near_repeat_is_held_whatever_the_doubt_and_whatever_the_server_is_called() {
        let servers =
            [("shop", "https://moved.example"), ("store", "https://shop.example"), ("eu", "https://eu.example")];
        for doubt in [RepeatRisk::Unresolved, RepeatRisk::TookEffect, RepeatRisk::InFlight] {
            for later_server in servers {
                let case = Case { doubt, later_server, ..Case::charge() };
                assert!(case.is_held(json!({"order": "7", "note": "again"})), "{doubt:?} {later_server:?}");
                assert!(!case.is_held(json!({"order": 8})), "{doubt:?} {later_server:?}");
            }
        }
    }

    #[test]
    fn without_approve_all_an_unresolved_write_holds_every_call_to_its_server() {
        let is_held =
            |later_server| Case { later_server, approve_all: false, ..Case::charge() }.is_held(json!({"order": 8}));
        assert!(is_held(("shop", "https://shop.example")));
        assert!(is_held(("store", "https://shop.example")));
        assert!(!is_held(("eu", "https://eu.example")));
    }

    #[test]
    fn an_unresolved_command_holds_all_commands_and_one_that_took_effect_holds_only_itself() {
        let unresolved = Case::own_tool("execute", json!({"command": "make deploy", "yield_time_ms": 1000}));
        assert!(unresolved.is_held(json!({"command": "make -j2 deploy", "yield_time_ms": 5000})));

        let took_effect = Case { doubt: RepeatRisk::TookEffect, ..unresolved };
        assert!(took_effect.is_held(json!({"command": "make  deploy", "yield_time_ms": 5000})));
        assert!(!took_effect.is_held(json!({"command": "make test"})));
    }

    #[test]
    fn the_command_of_a_harness_is_held_like_abides_own() {
        let command = |title: &str, id: u32| json!({"title": title, "input": {"call_id": id}});
        let unresolved = Case::own_tool("harness_execute", command("./deploy", 1));
        assert!(unresolved.is_held(command("bin/deploy", 2)));

        let took_effect = Case { doubt: RepeatRisk::TookEffect, ..unresolved };
        assert!(took_effect.is_held(command("./deploy", 2)));
        assert!(!took_effect.is_held(command("make test", 2)));
    }

    #[test]
    fn an_unresolved_message_holds_only_those_to_the_same_recipient() {
        let message = |recipient: &str, text: &str| json!({"recipient": recipient, "text": text});
        let unresolved =
            Case { approve_all: false, ..Case::own_tool("send_channel_message", message("C1", "At ten.")) };
        assert!(unresolved.is_held(message("C1", "See you at ten.")));
        assert!(!unresolved.is_held(message("C2", "At ten.")));

        let took_effect = Case { doubt: RepeatRisk::TookEffect, ..unresolved };
        assert!(took_effect.is_held(message("C1", "At ten.")));
        assert!(!took_effect.is_held(message("C1", "Bring your card.")));
    }
}
