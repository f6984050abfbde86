//! `call: llm`: one reply of a model, with no tools.

use abide_dsl::{FALLBACK, problem::ProblemType};
use abide_llm::{CachedMessage, Error, Request, TokenCounts};
use abide_proto::{
    failure::{Code, Failure},
    id::StepId,
    message::{Message, Role, text_of},
    run::Usage,
};
use abide_rules::tasks::TaskState;
use serde_json::{Value, json};

use super::{CallResult, plain};
use crate::{
    Interruption,
    dsl::{Task, TaskError, TaskResult},
    llm_call::{models, models::retry},
    reply::{CORRECTIONS, schema_violation},
    unless_stopped,
};

const MAX_TOKENS: u64 = 4096;

impl Task<'_> {
    pub(super) async fn llm(&mut self, with: &Value) -> TaskResult<CallResult> {
        let result = match serde_json::from_value(self.record.memo["result"].clone()) {
            Ok(stored) => self.load(&stored).await?,
            Err(_) => {
                let (result, usage) = tokio::select! {
                    asked = unless_stopped(&self.services.store, self.step.run, async { Ok(self.ask_model(with).await) }) => asked??,
                    () = self.until_abandoned() => return Err(self.timeout()),
                };
                // The reply is saved before anything can fail, so that it is not paid for twice. A reply that violates
                // its schema is not worth saving.
                let stored =
                    if result["parse_error"].is_null() { Some(self.store_value(result.clone())?) } else { None };
                self.record.memo = json!({"result": stored});
                self.record.usage = Some(usage);
                self.change.usage = Some(usage);
                if stored.is_some() {
                    self.save(TaskState::Open).await?;
                }
                result
            }
        };
        match (result["parse_error"].as_str(), with["on_invalid"].as_str()) {
            (None, _) | (_, None) => Ok(CallResult::Done(result)),
            (_, Some(FALLBACK)) => Ok(CallResult::Routed(result, FALLBACK.into())),
            (Some(why), _) => Err(ProblemType::Validation
                .because(format!("{}: the reply does not fit `response_schema`: {why}", Code::LlmSchemaValidation))
                .into()),
        }
    }

    async fn ask_model(&self, with: &Value) -> TaskResult<(Value, Usage)> {
        let services = self.services;
        let context = self.context;
        let (model, script) =
            match models::choose(services, context, with["model"].as_str().or(context.run_spec.model.as_deref())).await
            {
                Err(Interruption::Failed(failure)) => return Err(fault(failure)),
                other => other?,
            };
        let system = plain(&with["system_prompt"]);
        let schema = with.get("schema");
        let corrects = matches!(with["on_invalid"].as_str(), Some("retry" | FALLBACK));
        let corrections = with["max_retries"].as_u64().unwrap_or(CORRECTIONS.into()) * u64::from(corrects);
        let mut messages = vec![CachedMessage::user(plain(&with["prompt"]))];
        let mut usage = model.usage(TokenCounts::default());
        loop {
            let request = Request {
                system: &system,
                messages: messages.iter().collect(),
                reply_schema: schema,
                temperature: Some(with["temperature"].as_number().cloned().unwrap_or(0.into())),
                max_output: Some(with["max_tokens"].as_u64().unwrap_or(MAX_TOKENS) as u32),
                run: Some(context.run),
                ..Request::default()
            };
            let mut spent = TokenCounts::default();
            let reply =
                models::complete(services, context, (&model, script.as_ref()), &request, &mut spent, |_| {}).await;
            let mut reply = match reply {
                Ok(reply) => reply,
                Err(error) => {
                    services.store.add_usage(context.run, usage + model.usage(spent)).await?;
                    return Err(self.handle_model_error(error).await?);
                }
            };
            usage = usage + model.usage(reply.tokens);
            let why = match schema {
                Some(schema) => schema_violation(&*context.evaluator, schema, &mut reply.parts).await,
                None => None,
            };
            if let Some(why) = &why
                && (messages.len() as u64 / 2) < corrections
            {
                messages
                    .push(Message { role: Role::Assistant { model: model.to_string() }, parts: reply.parts }.into());
                messages.push(CachedMessage::user(format!(
                    "Your answer does not fit the required JSON Schema: {why}. Answer again, with the JSON alone."
                )));
                continue;
            }
            let text = text_of(&reply.parts);
            let name = model.to_string();
            let structured = if schema.is_some() && why.is_none() { text.parse::<Value>().ok() } else { None };
            let (provider, name) = name.split_once('/').unwrap_or_default();
            let mut result = json!({
                "result": structured.clone().unwrap_or(text.clone().into()), "text": text, "structured": structured, "model": name, "provider": provider,
                "input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost_micros": usage.cost_micros,
            });
            if let Some(why) = why {
                result["parse_error"] = why.into();
            }
            return Ok((result, usage));
        }
    }

    /// A provider's transient error is retried for 15 minutes, unless the task times out first.
    async fn handle_model_error(&self, error: Error) -> TaskResult<TaskError> {
        Ok(match error.masked(&self.context.mask) {
            Error::Fatal(failure) => fault(failure),
            Error::Transient { message, .. } if let Some(failure) = self.attempt.gives_up(&message) => fault(failure),
            Error::Transient { message, retry_after } => {
                retry(self.services, StepId { run: self.step.run, ordinal: 0 }, self.attempt, message, retry_after)
                    .await?
                    .into()
            }
        })
    }
}

fn fault(Failure { code, message }: Failure) -> TaskError {
    let error_kind = match code {
        Code::LlmAuthenticationError | Code::LlmPermissionDenied => ProblemType::Authentication,
        Code::LlmUnavailable | Code::LlmQuotaExhausted => ProblemType::Communication,
        Code::LlmRefused | Code::LlmContextOverflow | Code::LlmBadRequest => ProblemType::Runtime,
        _ => ProblemType::Configuration,
    };
    error_kind.because(format!("{code}: {message}")).into()
}
