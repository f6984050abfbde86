//! The compiler for declarative workflows, and the program that it produces.
//!
//! [`compile()`] turns the Open Workflow DSL into a [`Program`]: a flat list of tasks, in which every template is one
//! jq program. Stigmer's task format is first translated into that DSL by [`lower()`].

mod addresses;
pub mod approver_rule;
pub mod argument_types;
mod authentication;
pub mod branching;
mod calls;
mod choices;
mod compile;
pub mod condition;
mod destinations;
pub mod duration;
pub mod expression;
mod fault;
mod fields;
#[cfg(test)]
mod form_tests;
pub mod graph;
pub mod idempotency;
mod jq;
mod loops;
mod lower;
mod outcome_reads;
pub mod outcomes;
pub mod problem;
mod repeatable;
pub mod request;
mod schemas;
pub mod unconfirmed_write;

pub use abide_proto::control_flow::{FlowDirective, NodeRange};
pub use compile::compile;
pub use fault::ValidationError;
pub use lower::lower;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::expression::Expr;

/// The most branches or items that one task runs side by side.
pub const MAX_WIDTH: u32 = 1000;

/// A compiled workflow. The first node is the workflow itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub nodes: Vec<Node>,
    /// The source in the DSL, for `$workflow.definition` and `$task.definition`.
    pub definition: Value,
}

/// One compiled task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// A JSON pointer into the definition.
    pub reference: String,
    /// Such as `set` or `call http`.
    pub kind: String,
    pub condition: Option<Expr>,
    pub input: Filter,
    pub output: Filter,
    pub export: Filter,
    pub timeout: Option<Expr>,
    pub then: FlowDirective,
    pub action: Action,
    /// Whether its author says that it is safe to repeat, with `metadata.repeatable` on it or on a task around it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_repeatable: bool,
    /// Its `metadata.idempotent`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idempotency: Option<idempotency::Idempotency>,
}

/// A task's `input`, `output` or `export`: a transformation, and a schema to check against.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub expr: Option<Expr>,
    pub schema: Option<Value>,
}

/// What a task does.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Do(NodeRange),
    Set(Expr),
    Switch(Vec<(Option<Expr>, FlowDirective)>),
    Raise(Expr),
    Wait(Expr),
    Emit(Expr),
    For(Loop),
    Fork {
        branches: NodeRange,
        compete: bool,
    },
    Try {
        body: NodeRange,
        catch: Box<Catch>,
    },
    Listen(Box<Listen>),
    Function {
        arguments: Option<Expr>,
        body: NodeRange,
    },
    /// A task between the `before` and the `after` of an extension.
    Extended {
        when: Option<Expr>,
        before: NodeRange,
        task: NodeRange,
        after: NodeRange,
    },
    /// `routes` say where to continue after each outcome that a person can choose. The route named [`FALLBACK`] is for
    /// a model's answer that does not fit its schema.
    Call {
        callee: Callee,
        with: Expr,
        routes: Vec<(String, FlowDirective)>,
    },
}

pub const FALLBACK: &str = "fallback";

impl Default for Action {
    fn default() -> Self {
        Self::Do(NodeRange::default())
    }
}

/// What a `call` or a `run` task invokes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Callee {
    Http,
    Openapi,
    Grpc,
    Mcp,
    Agent,
    Llm,
    Human,
    Channel,
    Validate,
    Shell,
    Script,
    Workflow,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loop {
    pub each: String,
    pub at: String,
    pub items: Expr,
    pub condition: Option<Expr>,
    pub body: NodeRange,
    /// If this is set, each iteration gets the loop's input, and the loop's output is the list of their outputs.
    pub parallel: Option<u32>,
    pub on_error: OnError,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    #[default]
    FailFast,
    /// The item's place in the output has its error.
    Continue,
    Skip,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catch {
    pub errors: Value,
    pub name: String,
    pub when: Option<Expr>,
    pub except_when: Option<Expr>,
    pub retry: Option<Retry>,
    pub body: NodeRange,
    pub then: Option<FlowDirective>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Retry {
    pub when: Option<Expr>,
    pub except_when: Option<Expr>,
    pub delay: Option<Expr>,
    pub backoff: Backoff,
    pub jitter: Option<(Expr, Expr)>,
    /// The number of retries after the first attempt.
    pub count: Option<u32>,
    pub attempt_duration: Option<Expr>,
    pub duration: Option<Expr>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backoff {
    #[default]
    Constant,
    Linear,
    Exponential,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Listen {
    pub to: Strategy,
    pub until_true: Option<Expr>,
    pub until_events: Option<Strategy>,
    pub envelopes: bool,
    /// The names of its item and its index, and its task.
    pub foreach: Option<(String, String, NodeRange)>,
}

/// The DSL's event consumption strategy: which events a `listen` task waits for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Strategy {
    pub needs_all: bool,
    /// If there is no filter, any event matches.
    pub filters: Vec<EventFilter>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventFilter {
    /// An expression tests the attribute. Text is a regular expression for all of it.
    pub with: Vec<(String, Expr)>,
    /// A name, what to take from the event, and what that has to be.
    pub correlate: Vec<(String, Expr, Option<Expr>)>,
}

impl Program {
    pub fn runs_commands(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.action, Action::Call { callee: Callee::Shell | Callee::Script, .. }))
    }
}
