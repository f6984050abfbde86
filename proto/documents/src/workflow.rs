//! `kind: Workflow`, which is also what a plain document of the Open Workflow DSL is read as.

use abide_dsl::{Action, Callee, Program, ValidationError, approver_rule::ApproverRule, expression};
use abide_proto::channel::Provider;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    agent::{AgentSpec, ExecutionConfig},
    declarations::Declarations,
    fields::is_default,
    kind::Kind,
    model_use::ModelUse,
    notify::Notify,
    reference::Reference,
    schedule::ScheduleSpec,
    workspace::WorkflowWorkspace,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkflowSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// `{dsl, namespace, name, version}`.
    #[serde(skip_serializing_if = "is_default")]
    pub document: Value,
    /// The variables that a run needs. Expressions have them as `$env`.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Declarations,
    #[serde(skip_serializing_if = "is_default")]
    pub budget: WorkflowBudget,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Option<Notify>,
    #[serde(skip_serializing_if = "is_default")]
    pub workspace: WorkflowWorkspace,
    #[serde(skip_serializing_if = "is_default")]
    pub input: Value,
    #[serde(rename = "use", skip_serializing_if = "is_default")]
    pub reusable: Value,
    /// The tasks, in the DSL.
    #[serde(rename = "do", skip_serializing_if = "is_default")]
    pub body: Value,
    /// In place of `do`: the tasks, as Stigmer writes them.
    #[serde(skip_serializing_if = "is_default")]
    pub tasks: Value,
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: Value,
    #[serde(skip_serializing_if = "is_default")]
    pub output: Value,
    /// `{cron}` or `{every}`.
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Value,
    #[serde(skip_serializing_if = "is_default")]
    pub evaluate: Value,
}

/// For the run and all of its descendants. Zero is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkflowBudget {
    #[serde(skip_serializing_if = "is_default")]
    pub max_cost_micros: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub max_total_tokens: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub max_duration_seconds: u32,
}

impl WorkflowSpec {
    /// Compiles a document that has passed its check.
    pub fn program(&self) -> Program {
        self.compile(false).0
    }

    /// What a run of it has in common with an agent's: variables, a budget, servers, and whom to notify.
    pub fn as_agent(&self, program: &Program) -> AgentSpec {
        let mut env = self.env.clone();
        for name in self.reusable["secrets"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            env.entry(name.into()).or_default().is_secret = true;
        }
        let servers: std::collections::BTreeSet<_> = references(program)
            .into_iter()
            .filter(|(kind, ..)| *kind == Kind::McpServer)
            .map(|(_, name, _)| abide_proto::names::slugify(name))
            .collect();
        let usage = |slug| serde_json::from_value(json!({"mcp_server_ref": {"slug": slug}})).expect("it is a usage");
        let WorkflowBudget { max_cost_micros, max_total_tokens, .. } = self.budget;
        AgentSpec {
            env,
            notify: self.notify.clone(),
            workspace: program.runs_commands().then(|| self.workspace.clone().into()),
            mcp_server_usages: servers.into_iter().map(usage).collect(),
            builtin_tools: Some(
                program.runs_commands().then_some(crate::builtin::Builtin::Execute).into_iter().collect(),
            ),
            execution_config: ExecutionConfig {
                max_cost_usd: Some(max_cost_micros as f64 / 1e6),
                max_total_tokens: Some(max_total_tokens),
                ..Default::default()
            },
            ..Default::default()
        }
    }

    /// As [`references`], with pointers into this document.
    pub fn references(&self) -> Vec<(Kind, String, String)> {
        let origins = self.origins();
        references(&self.program())
            .into_iter()
            .map(|(kind, name, at)| (kind, name.into(), in_source(&origins, at)))
            .collect()
    }

    /// Returns who has to answer each `call: human` that has this written out, with the pointer to its settings.
    pub fn approver_rules(&self) -> Vec<(String, ApproverRule)> {
        let program = self.program();
        let origins = self.origins();
        let mut rules = Vec::new();
        for node in
            program.nodes.iter().filter(|node| matches!(node.action, Action::Call { callee: Callee::Human, .. }))
        {
            let at = format!("{}/with", node.reference);
            if let Some(rule) = program.definition.pointer(&at).and_then(ApproverRule::approvers_written_in) {
                rules.push((in_source(&origins, at), rule));
            }
        }
        rules
    }

    pub(crate) fn model_uses(&self) -> Vec<ModelUse> {
        let origins = self.origins();
        let (uses, _) = ModelUse::of_program(&self.program());
        uses.into_iter().map(|found| ModelUse { at: in_source(&origins, found.at), ..found }).collect()
    }

    /// For Stigmer's `tasks`, the pointer to each task in the lowered definition and in this document.
    fn origins(&self) -> Vec<(String, String)> {
        if self.tasks.is_null() { Vec::new() } else { abide_dsl::lower(&self.tasks, false).1 }
    }

    fn check_model_uses(&self, program: &Program) -> Vec<ValidationError> {
        let (uses, mut faults) = ModelUse::of_program(program);
        faults.extend(uses.iter().flat_map(ModelUse::check_in_workflow));
        let origins = self.origins();
        faults.into_iter().map(|fault| ValidationError::new(in_source(&origins, fault.at), fault.message)).collect()
    }

    /// The workflow's own `schedule`, as the spec of a `Schedule`.
    pub fn timetable(&self, slug: &str) -> Option<ScheduleSpec> {
        let cron = self.schedule.get("cron").map(abide_proto::json::plain);
        let every = self.schedule.get("every").cloned();
        let target = Reference { slug: slug.into(), kind: Some("Workflow".into()), org: None, version: None };
        (!self.schedule.is_null()).then(|| ScheduleSpec { cron, every, ..ScheduleSpec::of(target) })
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let (program, mut faults) = self.compile(true);
        faults.extend(self.check_model_uses(&program));
        let agent = AgentSpec { mcp_server_usages: Vec::new(), ..self.as_agent(&program) };
        // The names in `use.secrets` are variables too, and the compiler has checked those.
        let is_own = |name: &str| self.env.keys().any(|own| name.split('/').next() == Some(own));
        faults.extend(
            agent.check().into_iter().filter(|fault| {
                self.reusable["secrets"].is_null() || fault.at.strip_prefix("/env/").is_none_or(is_own)
            }),
        );
        match self
            .schedule
            .as_object()
            .and_then(|schedule| schedule.keys().find(|key| !matches!(key.as_str(), "cron" | "every")))
        {
            Some(key) => faults.push(ValidationError::new(
                format!("/schedule/{key}"),
                format!("abide does not support `schedule.{key}`; it has `cron` and `every`"),
            )),
            None => {
                let own = self.timetable("").into_iter().flat_map(|schedule| schedule.check());
                faults.extend(own.map(|fault| ValidationError::new(format!("/schedule{}", fault.at), fault.message)));
            }
        }
        faults
    }

    fn compile(&self, checks_code: bool) -> (Program, Vec<ValidationError>) {
        // Only the names of `env` are kept, since a default may be a secret.
        let names: Value = self.env.keys().map(|name| (name.clone(), json!({}))).collect();
        let mut definition = json!(Self {
            env: Declarations::new(),
            notify: None,
            workspace: WorkflowWorkspace::default(),
            tasks: Value::Null,
            ..self.clone()
        });
        definition["env"] = names;
        if self.tasks.is_null() {
            return abide_dsl::compile(&definition, checks_code, false);
        }
        let (body, origins, mut faults) = abide_dsl::lower(&self.tasks, checks_code);
        faults.extend((!self.body.is_null()).then(|| ValidationError::new("/tasks", "give `tasks` or `do`, not both")));
        definition["do"] = body;
        let (program, more) = abide_dsl::compile(&definition, false, true);
        let in_source = |fault: ValidationError| ValidationError::new(in_source(&origins, fault.at), fault.message);
        // After a fault of its own, the lowering's output says nothing new.
        (program, if faults.is_empty() { more.into_iter().map(in_source).collect() } else { faults })
    }
}

/// Where a place in the lowered definition has come from.
fn in_source(origins: &[(String, String)], at: String) -> String {
    match origins.iter().rfind(|(lowered, _)| format!("{at}/").starts_with(&format!("{lowered}/"))) {
        Some((lowered, source)) => format!(
            "{source}/task_config{}",
            at[lowered.len()..]
                .trim_start_matches("/do/0/send")
                .trim_start_matches("/with")
                .replace("/run/workflow/name", "/workflow")
        ),
        None => at,
    }
}

/// The resources that its calls name, where those are written out: each with its kind, and the pointer to the name.
fn references(program: &Program) -> Vec<(Kind, &str, String)> {
    let places = program.nodes.iter().filter_map(|node| match node.action {
        Action::Call { callee: Callee::Agent, .. } => Some((Kind::Agent, format!("{}/with/agent", node.reference))),
        Action::Call { callee: Callee::Mcp, .. } => Some((Kind::McpServer, format!("{}/with/server", node.reference))),
        Action::Call { callee: Callee::Channel, .. } => {
            Some((Kind::AgentChannel, format!("{}/with/channel", node.reference)))
        }
        Action::Call { callee: Callee::Workflow, .. } => {
            Some((Kind::Workflow, format!("{}/run/workflow/name", node.reference)))
        }
        _ => None,
    });
    let named = places.filter_map(|(kind, at)| Some((kind, program.definition.pointer(&at)?.as_str()?, at)));
    let is_provider = |kind, name: &str| kind == Kind::AgentChannel && name.parse::<Provider>().is_ok();
    named.filter(|(kind, name, _)| expression::whole(name).is_none() && !is_provider(*kind, name)).collect()
}
