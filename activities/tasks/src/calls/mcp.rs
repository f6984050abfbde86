//! `call: mcp`, to an applied server or to one that the task describes.

use abide_dispatch::{CallTarget, ConnectError, ToolConnection};
use abide_documents::McpServerSpec;
use abide_dsl::{duration, idempotency::KeyPlace, problem::ProblemType};
use abide_mcp::{Server, Session, SessionOptions};
use abide_proto::{
    id::Digest,
    message::{Part, text_of},
    names::{did_you_mean, slugify},
    run::CallOutcome,
};
use abide_rules::{
    plan::{Frozen, PlannedTool},
    tool_rules,
};
use abide_runtime::{
    hosting::hosted_run::HostedRun,
    logins::{Connecting, connect_or_ask},
    server_checks,
};
use serde_json::{Value, json};

use super::{CallArguments, CallResult, KEY_IS_GIVEN, items, pairs, plain};
use crate::{Task, TaskResult, now};

/// The slug of a server that a task describes inline. No applied server has it, because a real slug has no space.
const INLINE: &str = "mcp server";

/// Connects to a server through the run's single session with it, so that the server's state lasts from task to task.
struct ServerSession<'a> {
    task: &'a Task<'a>,
    hosted_run: &'a HostedRun,
    server: Server,
    key: Digest,
}

impl CallTarget for ServerSession<'_> {
    type Connection = Session;

    async fn connect(&self, fresh: bool) -> Result<Session, ConnectError> {
        let mut sessions = self.hosted_run.sessions.lock().await;
        if let Some(session) = sessions.get(&self.key)
            && session.prepare(fresh).await?
        {
            return Ok(session.clone());
        }
        let services = self.task.services;
        let context = self.task.context;
        let mask = self.task.mask();
        let executor = services.executor_of(context);
        let opening = SessionOptions { executor: &*executor, mask: &mask, run: Some(context.run), reset: false };
        let session = Session::open(self.server.clone(), opening).await?;
        sessions.insert(self.key.clone(), session.clone());
        Ok(session)
    }
}

impl Task<'_> {
    pub(super) async fn mcp(&self, CallArguments { shown, real }: &CallArguments) -> TaskResult<CallResult> {
        self.refuse_masks(real)?;
        let store = &self.services.store;
        let context = self.context;
        let (frozen, values) = match real["server"].as_str().map(slugify) {
            Some(slug) => {
                let missing =
                    ProblemType::Configuration.because("`server` has to be written out, and not an expression");
                (context.run_spec.servers.get(&slug).ok_or(missing)?.clone(), context.variables.servers[&slug].clone())
            }
            None => self.inline_server(real).await?,
        };
        server_checks::check_stdio_allowed(self.services, &frozen)
            .map_err(|failure| ProblemType::Configuration.because(failure))?;
        let hosted_run = self.services.admit_for(context, frozen.spec.stdio.is_some()).await?;
        let mut server = Server::new(store, &context.org, &frozen, &values, &context.caller)
            .with_login_user(context.login_user.as_deref());
        let client = &real["client"];
        if !client.is_null() {
            server.client_info = Some((plain(&client["name"]), plain(&client["version"])));
        }
        server.protocol_version = real["protocol_version"].as_str().map(Into::into);
        if frozen.slug == INLINE && frozen.spec.http.is_some() && !real["authentication"].is_null() {
            let credentials = json!([real["transport"]["http"]["headers"], real["authentication"]]);
            server.account = Some(store.keyed_digest(&credentials));
        }
        // A task that introduces itself in another way needs a session of its own.
        let key = store.keyed_digest(&json!([frozen.slug, frozen.spec, values, client, server.protocol_version]));
        let destination = server.destination();
        let target = ServerSession { task: self, hosted_run: &hosted_run, server, key };
        let connecting =
            connect_or_ask(store, context.run, Some(self.step.task), &frozen.slug, || target.connect(false));
        let connecting = tokio::select! {
            connecting = Box::pin(connecting) => connecting?,
            () = self.until_abandoned() => return Err(self.timeout()),
        };
        let session = match connecting {
            Connecting::Connected(session) => session,
            Connecting::AwaitsLogin(question) => return Ok(CallResult::Waiting(question.into(), None)),
            Connecting::Failed(error) => {
                return Err(ProblemType::Communication.because(server_checks::failure(error)).into());
            }
        };
        let authority = session.authority().clone();

        if !real["timeout"].is_null() {
            let length = duration::millis(&real["timeout"])
                .map_err(|why| ProblemType::Expression.because(format!("`timeout`: {why}")))?;
            self.call_deadline.get_or_init(|| now() + length);
        }
        let method = plain(&real["method"]);
        if method != "tools/call" {
            return tokio::select! {
                result = session.read(&method, &real["parameters"]) => Ok(CallResult::Done(result.map_err(|why| ProblemType::Communication.because(why))?)),
                () = self.until_abandoned() => Err(self.timeout()),
            };
        }
        // A tool gets its arguments as they are stored, and as a person may have approved them.
        self.refuse_masks(&shown["parameters"]).map_err(|_| {
            ProblemType::Configuration.because("a tool's arguments cannot hold a secret; give it to the server")
        })?;
        let name = plain(&shown["parameters"]["name"]);
        let arguments = shown["parameters"].get("arguments").cloned().unwrap_or(json!({}));
        let listing = session.listing();
        // A call that is stored has passed this check, and may have been sent.
        if self.row.step.is_none()
            && let Some(unmatched) =
                tool_rules::unmatched(&frozen.slug, &listing.catalog, tool_rules::of_server(&frozen.spec))
        {
            return Err(ProblemType::Configuration.because(unmatched).into());
        }
        let definition = session.definition(&name).ok_or_else(|| {
            let hint = did_you_mean(&name, listing.tools().map(|tool| tool.name.as_str())).unwrap_or_default();
            ProblemType::Configuration.because(format!("the server has no tool `{name}`{hint}"))
        })?;
        let verdicts = context.verdicts(&frozen.slug).await?;
        let mut judged = PlannedTool::new(&frozen.slug, &frozen.spec, definition.clone(), &verdicts);
        if let Some(idempotency) = &self.node.idempotency {
            if matches!(idempotency.place, KeyPlace::Header { .. }) && frozen.spec.stdio.is_some() {
                return Err(ProblemType::Configuration
                    .because("a server over stdio takes no key in a `header`")
                    .into());
            }
            judged = PlannedTool { definition, idempotency: None, ..judged }.with_key(idempotency.clone());
            if judged.idempotency.is_none() {
                let why = format!("`metadata.idempotent` names an argument that the tool `{name}` does not have");
                return Err(ProblemType::Configuration.because(why).into());
            }
        }
        if judged.idempotency.as_ref().is_some_and(|idempotency| idempotency.is_given_in(&arguments)) {
            return Err(ProblemType::Configuration.because(KEY_IS_GIVEN).into());
        }
        if let Some(why) = context.evaluator.violations(&judged.definition.input_schema, &arguments, "arguments").await
        {
            return Err(ProblemType::Validation.because(why).into());
        }
        // The author has written the call, so only the server's own pins ask for an approval.
        let gate = Some((abide_documents::builtin::BuiltinGate::None, "Execute {{tool_name}}".into()));
        let declared_repeatable = judged.is_repeatable() || self.node.is_repeatable;
        let tool = PlannedTool { declared_repeatable, gate, ..judged };
        let call_context = context.call_context_at(&tool, destination, authority);
        let result = match self.dispatch(&call_context, &arguments, &target).await? {
            Ok(result) if result.outcome == CallOutcome::Ok => result,
            Ok(result) if result.outcome == CallOutcome::NotRun => {
                return Err(ProblemType::Communication.because(text_of(&result.parts)).into());
            }
            Ok(result) if matches!(result.outcome, CallOutcome::Rejected | CallOutcome::Skipped) => {
                return Err(ProblemType::Refused.because(text_of(&result.parts)).into());
            }
            Ok(result) => return Err(ProblemType::Runtime.because(text_of(&result.parts)).into()),
            Err(waiting) => return Ok(waiting),
        };
        let block = |part: &Part| match part {
            Part::Image { media_type, base64 } => json!({"type": "image", "mimeType": media_type, "data": base64}),
            Part::Document { name, base64 } => {
                let resource =
                    json!({"uri": format!("attachment:///{name}"), "mimeType": "application/pdf", "blob": base64});
                json!({"type": "resource", "resource": resource})
            }
            other => json!({"type": "text", "text": text_of(std::slice::from_ref(other))}),
        };
        let content: Vec<_> = result.parts.iter().map(block).collect();
        let structured = content.iter().rev().find_map(|block| block["text"].as_str()?.parse::<Value>().ok());
        Ok(CallResult::Done(json!({"content": content, "structuredContent": structured, "isError": false})))
    }

    /// Builds the server that a task describes inline. A value that contains `${` becomes a variable of the server, so
    /// that nothing in it is read as a placeholder.
    async fn inline_server(
        &self,
        with: &Value,
    ) -> TaskResult<(Frozen<McpServerSpec>, abide_proto::placeholders::Values)> {
        let http = &with["transport"]["http"];
        let stdio = &with["transport"]["stdio"];
        let mut values = abide_proto::placeholders::Values::new();
        let mut quote = |text: String| match text.contains("${") {
            true => {
                let name = format!("ABIDE_TEXT_{}", values.len());
                values.insert(name.clone(), text);
                format!("${{{name}}}")
            }
            false => text,
        };
        // The task keeps the call's time itself, so the server's limit only has to be longer.
        let timeout_seconds = duration::millis(&with["timeout"]).map_or(0, |length| length / 1000 + 2);
        let spec = if http.is_null() {
            let args: Vec<_> = items(&stdio["arguments"]).map(|argument| quote(plain(argument))).collect();
            let env: Value = pairs(&stdio["environment"]).map(|(name, value)| (name, quote(value))).collect();
            json!({"stdio": {"command": quote(plain(&stdio["command"])), "args": args, "env": env, "timeout_seconds": timeout_seconds}})
        } else {
            let url = self.address(&http["endpoint"], &Value::Null).await?;
            let login = self.authorization(&with["authentication"]).await?;
            let headers: Value =
                pairs(&http["headers"]).chain(login).map(|(name, value)| (name, quote(value))).collect();
            json!({"http": {"url": quote(url.into()), "headers": headers, "timeout_seconds": timeout_seconds}})
        };
        let spec = serde_json::from_value(spec).map_err(|error| ProblemType::Configuration.because(error))?;
        let workflow = &self.context.run_spec.agent;
        Ok((
            Frozen {
                slug: INLINE.into(),
                version: 0,
                origin: workflow.origin.clone(),
                package: workflow.package.clone(),
                plugin: workflow.plugin.clone(),
                spec,
            },
            values,
        ))
    }
}
