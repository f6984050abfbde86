//! Compiles `call` and `run` tasks: checks their arguments, and normalizes them.

use abide_proto::names::did_you_mean;
use heck::ToSnakeCase;
use serde_json::{Map, Value};

use super::{
    Action, Callee, Expr, FALLBACK, ValidationError,
    approver_rule::ApproverRule,
    argument_types,
    choices::Choice,
    compile::Compiler,
    expression::whole,
    fields::JsonCursor,
    outcomes::{HOW_TO_NAME_A_REFUSAL, Outcomes},
};

const CALLS: [&str; 9] = ["http", "openapi", "grpc", "mcp", "agent", "llm", "human", "channel", "validate"];
const INTERPOLATED_KEYS: &[&str] = &["prompt", "system_prompt", "message", "text"];
const MODEL_SETTINGS: &str =
    "reasoning_effort max_output_tokens temperature top_p stop parallel_tool_calls extra_body extra_headers";
pub(super) const HUMAN_ARGUMENTS: &str = "prompt! form_schema outcomes approvers quorum exclude_requester \
    confirmed_by_end_user remind_after widen_after widen_to timeout on_timeout payload ui_hint";
const MCP_REVISIONS: [&str; 5] = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"];
const ON_INVALID: &str = "fail retry fallback";

/// The arguments of a call, by their names in snake_case.
#[derive(Default)]
pub(super) struct Arguments(Vec<(String, Expr)>);

impl Arguments {
    pub fn set(&mut self, key: &str, value: Option<Expr>) {
        self.0.extend(value.map(|value| (key.to_owned(), value)));
    }

    fn set_text(&mut self, key: &str, text: Option<&str>) {
        self.set(key, text.map(|text| Expr::Literal(text.into())));
    }

    fn rename(&mut self, key: &str, new_key: &str) {
        if let Some((name, _)) = self.0.iter_mut().find(|(name, _)| name == key) {
            *name = new_key.to_owned();
        }
    }

    /// If two arguments have the same name, the later one wins.
    pub fn into_expr(self) -> Expr {
        let literal = |(key, value): &(String, Expr)| {
            if let Expr::Literal(value) = value { Some((key.clone(), value.clone())) } else { None }
        };
        let field = |(key, value): &(String, Expr)| format!("{}: ({})", Value::from(key.as_str()), value.code());
        match self.0.iter().map(literal).collect::<Option<Map<_, _>>>() {
            Some(fields) => Expr::Literal(fields.into()),
            None => Expr::Jq(format!("{{{}}}", self.0.iter().map(field).collect::<Vec<_>>().join(", "))),
        }
    }
}

impl<'a> Compiler<'a> {
    pub fn call(&mut self, task: &JsonCursor<'a>) -> Action {
        let call = task.get("call");
        let with = task.get("with");
        let name = call.text().unwrap_or_default();
        let callee = match name.parse() {
            Ok(callee) if CALLS.contains(&name) && !self.is_replaced_by_function(name) => callee,
            _ => return self.function(&call, &with).unwrap_or_else(|| self.refuse(&call)),
        };
        let keys = match callee {
            Callee::Http => "method! endpoint! headers body query output redirect",
            Callee::Openapi => "document! operation_id! parameters authentication output redirect",
            Callee::Grpc => "proto! service! method! arguments",
            Callee::Mcp => "method! server transport parameters timeout protocol_version client",
            Callee::Agent => "agent! message! env environment_refs run_config workspace_entries output",
            Callee::Llm => {
                "model fallback_models model_settings prompt! system_prompt response_schema temperature max_tokens \
                 on_invalid max_retries fallback_task"
            }
            Callee::Human => HUMAN_ARGUMENTS,
            Callee::Channel => "channel! recipient! text template",
            _ => "input schema rules",
        };
        self.reader.map(&with, keys);
        self.check_argument_types(callee, &with);
        let interpolated_keys = if matches!(callee, Callee::Agent | Callee::Llm | Callee::Human | Callee::Channel) {
            INTERPOLATED_KEYS
        } else {
            &[]
        };
        let mut arguments = self.arguments(&with, interpolated_keys);
        let mut routes = Vec::new();
        match callee {
            Callee::Http | Callee::Openapi => {
                arguments.set_text("output", self.reader.choice(&with.get("output"), "content response raw"));
                self.reader.flag(&with.get("redirect"));
                let policy = if callee == Callee::Http {
                    self.endpoint(&with.get("endpoint"));
                    with.get("endpoint").get("authentication")
                } else {
                    arguments.set("document", self.external_resource(&with.get("document")));
                    with.get("authentication")
                };
                arguments.set("authentication", self.authentication(&policy));
            }
            Callee::Grpc => {
                self.reader.map(&with.get("service"), "name! host! port authentication");
                arguments.set("proto", self.external_resource(&with.get("proto")));
                arguments.set("authentication", self.authentication(&with.get("service").get("authentication")));
            }
            Callee::Mcp => self.mcp(&with, &mut arguments),
            Callee::Agent | Callee::Llm => {
                let (rules, schema) = if callee == Callee::Agent {
                    (with.get("output"), "schema")
                } else {
                    (with.clone(), "response_schema")
                };
                if callee == Callee::Agent {
                    self.reader.map(&rules, "schema on_invalid max_retries fallback_task");
                    let limits =
                        "model model_name max_cost_usd max_total_tokens max_tool_rounds approve_all unattended";
                    self.reader.map(&with.get("run_config"), limits);
                    arguments.set("run_config", Some(self.arguments(&with.get("run_config"), &[]).into_expr()));
                    self.reader
                        .list(&with.get("workspace_entries"))
                        .iter()
                        .for_each(|entry| self.reader.map(entry, "name git path"));
                } else {
                    arguments.set("model_settings", self.model_settings(&with));
                }
                arguments.set("schema", self.reader.schema(&rules.get(schema)).map(Expr::Literal));
                arguments.set(
                    "max_retries",
                    self.reader.number(&rules.get("max_retries"), 10).map(|count| Expr::Literal(count.into())),
                );
                let on_invalid = self.reader.choice(&rules.get("on_invalid"), ON_INVALID);
                arguments.set_text("on_invalid", on_invalid);
                routes.extend(self.flow(&rules.get("fallback_task")).map(|flow| (FALLBACK.to_owned(), flow)));
                if on_invalid == Some(FALLBACK) && routes.is_empty() {
                    self.reader.fault(&rules.get("on_invalid"), "a fallback needs `fallback_task`");
                }
            }
            Callee::Human => {
                self.reader.schema(&with.get("form_schema"));
                self.reader.duration(&with.get("timeout"));
                // An expression that gives nothing would let anybody answer, so only the names may be expressions.
                self.reader.list(&with.get("approvers"));
                let on_timeout = self.reader.choice(&with.get("on_timeout"), "fail approve deny escalate");
                arguments.set_text("on_timeout", on_timeout);
                self.check_timeout_outcome(&with, on_timeout);
                self.check_approver_rule(&with, on_timeout);
                for outcome in self.reader.list(&with.get("outcomes")).iter().filter(|outcome| outcome.text().is_none())
                {
                    self.reader.map(outcome, "name! label then");
                    routes.extend(
                        self.flow(&outcome.get("then"))
                            .map(|flow| (outcome.get("name").text().unwrap_or_default().into(), flow)),
                    );
                }
                let listed = with.get("outcomes");
                let choice = Choice { outcomes: Outcomes::of(listed.value), pointer: listed.pointer };
                self.choices.insert(task.pointer.clone(), choice);
            }
            Callee::Channel => {
                let template = with.get("template");
                if with.get("text").given().is_some() == template.given().is_some() {
                    self.reader.fault(&with, "give either `text` or `template`");
                } else if template.value.is_object() {
                    self.reader.map(&template, "name! language parameters header_image_link");
                }
            }
            _ => drop(self.reader.schema(&with.get("schema"))),
        }
        Action::Call { callee, with: arguments.into_expr(), routes }
    }

    fn mcp(&mut self, with: &JsonCursor<'a>, arguments: &mut Arguments) {
        let methods =
            "tools/list tools/call prompts/list prompts/get resources/list resources/read resources/templates/list";
        arguments.set_text("method", self.reader.choice(&with.get("method"), methods));
        let transport = with.get("transport");
        let http = transport.get("http");
        let stdio = transport.get("stdio");
        self.reader.map(&transport, "http stdio options");
        if [&with.get("server"), &http, &stdio].iter().filter(|way| way.given().is_some()).count() != 1 {
            let message = "give one of `server` (the name of an McpServer), `transport.http` and `transport.stdio`";
            self.reader.fault(with, message);
        }
        let client = with.get("client");
        for (part, keys) in
            [(&http, "endpoint! headers"), (&stdio, "command! arguments environment"), (&client, "name! version!")]
        {
            if part.given().is_some() && part.text().and_then(whole).is_none() {
                self.reader.map(part, keys);
            }
        }
        let options = transport.get("options");
        if options.given().is_some() && options.value.as_object().is_none_or(|options| !options.is_empty()) {
            self.reader.unsupported(&options, "`transport.options`; an McpServer has the settings of a connection");
        }
        self.reader.exact_choice(&with.get("protocol_version"), &MCP_REVISIONS);
        self.reader.duration(&with.get("timeout"));
        self.endpoint(&http.get("endpoint"));
        arguments.set("authentication", self.authentication(&http.get("endpoint").get("authentication")));
    }

    pub fn run(&mut self, at: &JsonCursor<'a>) -> Action {
        self.reader.map(at, "shell script workflow container await return");
        if let Some(container) = at.get("container").given() {
            self.reader.unsupported(container, "containers (`run.container`); use `run.shell`");
            return Action::default();
        }
        let given = [Callee::Shell, Callee::Script, Callee::Workflow]
            .into_iter()
            .filter(|kind| at.get(&kind.to_string()).given().is_some());
        let [callee] = given.collect::<Vec<_>>()[..] else {
            self.reader.fault(at, "`run` needs one of shell, script and workflow");
            return Action::default();
        };
        let what = at.get(&callee.to_string());
        let waits = at.get("await").given().is_none_or(|at| self.reader.flag(at));
        self.check_argument_types(callee, &what);
        let mut arguments = self.arguments(&what, &[]);
        match callee {
            Callee::Shell => self.reader.map(&what, "command! stdin arguments environment"),
            Callee::Workflow => {
                self.reader.map(&what, "name! namespace version input");
                // A stored program may have a `namespace` that its run must not go by.
                arguments.rename("namespace", "child_namespace");
            }
            _ => {
                self.reader.map(&what, "language! code source stdin arguments environment");
                arguments.set_text("language", self.reader.choice(&what.get("language"), "js javascript python"));
                arguments.set("source", self.external_resource(&what.get("source")));
                if what.get("code").given().is_some() == what.get("source").given().is_some() {
                    self.reader.fault(&what, "a script needs either `code` or `source`");
                }
            }
        }
        if !waits && callee != Callee::Workflow {
            self.reader.unsupported(&at.get("await"), "`await: false` for a command; put it into a branch of a fork");
        }
        let returns = if callee == Callee::Workflow { "stdout none" } else { "stdout stderr code all none" };
        arguments.set_text("return", self.reader.choice(&at.get("return"), returns));
        arguments.set("await", Some(Expr::Literal(waits.into())));
        Action::Call { callee, with: arguments.into_expr(), routes: Vec::new() }
    }

    /// Gives the settings their names in snake_case. The document's check reads their values.
    fn model_settings(&mut self, with: &JsonCursor<'_>) -> Option<Expr> {
        let settings = with.get("model_settings");
        self.reader.map(settings.given()?, MODEL_SETTINGS);
        for (shorthand, setting) in [("temperature", "temperature"), ("max_tokens", "max_output_tokens")] {
            if with.get(shorthand).given().is_some() && settings.get(setting).given().is_some() {
                let message = format!("`model_settings` has `{setting}` already; keep one of the two");
                self.reader.fault(&with.get(shorthand), message);
            }
        }
        // Its expressions have been checked with the other arguments.
        let faults = self.reader.faults.len();
        let settings = self.arguments(&settings, &[]).into_expr();
        self.reader.faults.truncate(faults);
        Some(settings)
    }

    fn check_timeout_outcome(&mut self, with: &JsonCursor<'_>, on_timeout: Option<&str>) {
        let outcomes = Outcomes::of(with.get("outcomes").value);
        let why = match on_timeout {
            Some("deny") if outcomes.refusal().is_none() => {
                format!(
                    "`deny` takes the outcome that refuses, and it is unclear which that is; {HOW_TO_NAME_A_REFUSAL}"
                )
            }
            Some("approve") if outcomes.approval().is_none() => {
                "`approve` needs an outcome that does not refuse".into()
            }
            _ => return,
        };
        self.reader.fault(&with.get("on_timeout"), why);
    }

    /// Settings that are expressions are checked when the task runs.
    fn check_approver_rule(&mut self, with: &JsonCursor<'_>, on_timeout: Option<&str>) {
        let mut settings = Value::Object(Map::new());
        for (key, setting) in with.entries() {
            let field = key.to_snake_case();
            if !ApproverRule::FIELDS.contains(&field.as_str()) {
                continue;
            }
            let is_expression = |at: &JsonCursor<'_>| at.text().and_then(whole).is_some();
            if !self.reader.checks_code || is_expression(&setting) || setting.items().any(|name| is_expression(&name)) {
                return;
            }
            settings[field] = setting.value.clone();
        }
        settings["on_timeout"] = on_timeout.into();
        for fault in ApproverRule::of_task(&settings).err().unwrap_or_default() {
            let field = fault.at.split('/').nth(1).unwrap_or_default();
            self.reader.fault(&with.get(field), fault.message);
        }
    }

    fn refuse(&mut self, call: &JsonCursor<'_>) -> Action {
        match call.text().unwrap_or_default() {
            "asyncapi" => self.reader.unsupported(call, "AsyncAPI (`call: asyncapi`)"),
            "a2a" => self.reader.unsupported(call, "A2A (`call: a2a`)"),
            name if name.contains(['@', '/']) => {
                self.reader.unsupported(call, "functions from a catalog; put it into `use.functions`")
            }
            name => {
                let functions = self.root.get("use").get("functions");
                let hint =
                    did_you_mean(name, CALLS.into_iter().chain(functions.entries().map(|(name, _)| name.as_str())));
                let hint =
                    hint.unwrap_or(format!("; give one of {}, or a function of `use.functions`", CALLS.join(", ")));
                self.reader.fault(call, format!("there is no call `{name}`{hint}"));
            }
        }
        Action::default()
    }

    fn arguments(&mut self, with: &JsonCursor<'_>, interpolated_keys: &[&str]) -> Arguments {
        let argument = |(key, value): (&String, JsonCursor<'_>)| {
            let key = key.to_snake_case();
            let interpolated_keys = if interpolated_keys.contains(&&*key) { interpolated_keys } else { &[] };
            (key, self.reader.template(&value, interpolated_keys))
        };
        Arguments(with.entries().map(argument).collect())
    }

    /// An argument that is an expression is checked when its task runs.
    fn check_argument_types(&mut self, callee: Callee, with: &JsonCursor<'_>) {
        for mismatch in argument_types::mismatches(callee, with.value) {
            if with.value.pointer(&mismatch.at).and_then(Value::as_str).and_then(whole).is_none() {
                let at = format!("{}{}", with.pointer, mismatch.at);
                self.reader.faults.push(ValidationError::new(at, mismatch.message));
            }
        }
    }
}
