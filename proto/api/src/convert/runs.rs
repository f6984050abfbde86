//! The conversions of runs, their trees and graphs, and their recordings.

use abide_documents::recording;
use abide_dsl::graph;
use abide_proto::{control_flow::FlowDirective, failure::Failure, run, tool::ToolDefinition, workspace::Artifact};

use super::{Convert, Result, UnknownApiValue};
use crate as api;

message!(run::Run => api::Run {
    id, session, org, agent, kind, parent, model, state, output, artifacts, reason, usage, last_request, cache_warning,
    waiting, stuck, created_at, ended_at,
});
message!(Failure => api::Reason { code, message });
message!(Artifact => api::Artifact { name, sha256, size });
message!(run::Usage => api::Usage { input_tokens, output_tokens, cost_micros, cached_tokens, cache_write_tokens });
message!(run::RequestParts => api::RequestParts { instructions, definitions, conversation, results });
message!(run::RunTreeNode => api::RunTreeNode { name, kind, state, run, branches, more });

message!(graph::Task => api::GraphTask { name, kind, lanes, exits, state, times, failures });
message!(graph::Lane => api::graph_task::Lane { label, tasks });

impl Convert<api::graph_task::Exit> for (Option<String>, FlowDirective) {
    fn into_api(self) -> api::graph_task::Exit {
        let (label, directive) = self;
        let (directive, task) = match directive {
            FlowDirective::Continue => ("continue", None),
            FlowDirective::Exit => ("exit", None),
            FlowDirective::End => ("end", None),
            FlowDirective::Goto(task) => ("goto", Some(task)),
        };
        api::graph_task::Exit { label, directive: directive.into(), task }
    }

    fn from_api(exit: api::graph_task::Exit) -> Result<Self> {
        let directive = match (exit.directive.as_str(), exit.task) {
            ("continue", _) => FlowDirective::Continue,
            ("exit", _) => FlowDirective::Exit,
            ("end", _) => FlowDirective::End,
            ("goto", Some(task)) => FlowDirective::Goto(task),
            _ => return Err(UnknownApiValue::new(exit.directive)),
        };
        Ok((exit.label, directive))
    }
}

message!(recording::Recording => api::Recording { agent, message, approve_all, replies, tools });
message!(recording::RecordedReply => api::RecordedReply { told, text, calls });
message!(recording::RecordedCall => api::RecordedCall { tool, arguments, source, decision, outcome, result });
message!(recording::RecordedTool => api::RecordedTool { server, classifier_gates, definition });
message!(ToolDefinition => api::ToolDefinition { name, description, input_schema, read_only, destructive, built_in });
