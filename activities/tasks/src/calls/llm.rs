//! `call: llm`: one reply of a model, with no tools.

use std::collections::BTreeMap;

use abide_dsl::{Expr, FALLBACK, problem::ProblemType};
use abide_llm::{CachedMessage, Error, Request, TokenCounts};
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    id::StepId,
    message::{Message, Role, text_of},
    model_settings::ModelSettings,
};
use abide_rules::{
    run_limits::{NO_USAGE, spent_budget},
    shared_budgets::SharedBudgets,
    spending::{ModelUsage, total_usage},
    tasks::TaskState,
};
use abide_runtime::{
    Interruption,
    model_call_account::{ModelCallAccount, wait_for_store},
    models,
    models::{
        fallbacks::{ModelChain, check_models},
        retry,
        settings::ResolvedSettings,
    },
    reply::{CORRECTIONS, schema_violation},
    unless_stopped,
};
use abide_store::{ModelCall, ModelCallClaim};
use serde_json::{Value, json};

use super::{CallResult, pairs, plain};
use crate::{Task, TaskError, TaskResult};

impl Task<'_> {
    /// `with` is the value of `expression`, with secrets masked.
    pub(super) async fn llm(&mut self, expression: &Expr, with: &Value) -> TaskResult<CallResult> {
        let result = match serde_json::from_value(self.checkpoint.memo["result"].clone()) {
            Ok(stored) => self.load(&stored).await?,
            Err(_) => {
                let call = ModelCall::Task { run: self.step.run, task: self.step.task, revision: self.row.revision };
                let account = ModelCallAccount::new(self.services, call);
                let outcome = Box::pin(self.ask_and_save(expression, with, &account)).await;
                match &outcome {
                    Ok(result) if result["parse_error"].is_null() => account.close_with_reply().await,
                    _ => account.close_without_reply().await,
                }
                outcome?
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

    /// The reply is saved before anything can fail, so that it is not paid for twice. A reply that violates its schema is
    /// not worth saving.
    async fn ask_and_save(
        &mut self,
        expression: &Expr,
        with: &Value,
        account: &ModelCallAccount<'_>,
    ) -> TaskResult<Value> {
        let asking = async { Ok(self.ask_model(expression, with, account).await) };
        let (result, spent, budgets) = tokio::select! {
            asked = unless_stopped(&self.services.store, self.step.run, asking) => asked??,
            () = self.until_abandoned() => return Err(self.timeout()),
        };
        let stored = if result["parse_error"].is_null() { Some(self.store_value(result.clone())?) } else { None };
        self.checkpoint.memo = json!({"result": stored});
        self.checkpoint.usage = Some(total_usage(&spent));
        if stored.is_some() {
            self.change.usage.clone_from(&spent);
            self.change.claim_holder = account.claim_holder();
            Box::pin(self.save_reply(account)).await?;
            account.note_reply_charged(&spent);
        }
        let uncharged = if stored.is_some() { NO_USAGE } else { total_usage(&spent) };
        self.services.store.warn_of_shared_budgets(self.step.run, &budgets, uncharged).await;
        Ok(result)
    }

    /// The reply has been paid for, so it is kept in memory for as long as the store is down.
    async fn save_reply(&mut self, account: &ModelCallAccount<'_>) -> TaskResult<()> {
        let change = self.change.clone();
        let values = self.values.clone();
        let mut outcome = self.save(TaskState::Open).await;
        while let Err(TaskError::Interrupted(Interruption::StoreDown(why))) = &outcome
            && wait_for_store(self.services, why).await
        {
            self.change = change.clone();
            self.values = values.clone();
            outcome = self.save(TaskState::Open).await;
            if outcome.is_ok() {
                break;
            }
            match account.is_reply_charged().await {
                // An earlier commit has gone through, and only its answer was lost.
                Ok(Some(true)) => {
                    self.row.revision += 1;
                    return Ok(());
                }
                Ok(_) => {}
                Err(interruption) => outcome = Err(interruption.into()),
            }
        }
        outcome
    }

    /// Returns the task's result, what its requests have used, and the shared budgets without that.
    async fn ask_model(
        &self,
        expression: &Expr,
        with: &Value,
        account: &ModelCallAccount<'_>,
    ) -> TaskResult<(Value, Vec<ModelUsage>, SharedBudgets)> {
        let services = self.services;
        let context = self.context;
        let mut chain = self.model_chain(expression, with).await?;
        let mask = self.mask();
        let system = plain(&with["system_prompt"]);
        let schema = with.get("schema");
        let corrects = matches!(with["on_invalid"].as_str(), Some("retry" | FALLBACK));
        let corrections = with["max_retries"].as_u64().unwrap_or(CORRECTIONS.into()) * u64::from(corrects);
        let prompt = plain(&with["prompt"]);
        // The text is in the task's arguments, in the message, in its JSON and in the request's body.
        let _surcharge = services.capacity.surcharge(&context.org, 4 * (system.len() + prompt.len()));
        let mut messages = vec![CachedMessage::user(prompt)];
        let mut requests = Vec::new();
        loop {
            let (own_budgets, shared_budgets) = Box::pin(services.store.all_budgets(context.run)).await?;
            if let Some(failure) = spent_budget(&own_budgets, total_usage(&requests)) {
                return Err(Interruption::Failed(failure).into());
            }
            shared_budgets.require_room(total_usage(&requests)).map_err(Interruption::Failed)?;
            let candidate = chain.current();
            let model = &candidate.model;
            let request = Request {
                system: &system,
                messages: messages.iter().collect(),
                reply_schema: schema,
                settings: candidate.settings.clone(),
                run: Some(context.run),
                ..Request::default()
            };
            if account.claim(model, request.estimated_tokens()).await? == ModelCallClaim::HeldElsewhere {
                account.wait_for_holder().await?;
                return Err(TaskError::Stale);
            }
            let mut meter = account.meter(model);
            let outcome =
                models::complete(services, context, account, &candidate, &request, &mut meter.tokens, |_| {}).await;
            let spent = meter.tokens;
            drop(meter);
            let mut reply = match outcome {
                Ok(reply) => reply,
                Err(error) => {
                    if spent != TokenCounts::default() {
                        requests.push(ModelUsage::new(model, model.usage(spent)));
                    }
                    let Some(error) = chain.fall_back(services, context, error.masked(&mask)).await? else { continue };
                    return Err(self.handle_model_error(&chain, error).await?);
                }
            };
            chain.note_answer(services, context).await;
            requests.push(ModelUsage::new(model, model.usage(reply.tokens)));
            mask.parts(&mut reply.parts);
            let why = match (schema, reply.incompleteness()) {
                (None, None) => None,
                (None, Some(failure)) => return Err(fault(failure)),
                (Some(_), Some(failure)) => Some(failure.message),
                (Some(schema), None) => schema_violation(&*context.evaluator, schema, &mut reply.parts).await,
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
            let usage = total_usage(&requests);
            let mut result = json!({
                "result": structured.clone().unwrap_or(text.clone().into()), "text": text, "structured": structured, "model": name, "provider": provider,
                "input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost_micros": usage.cost_micros,
            });
            if let Some(why) = why {
                result["parse_error"] = why.into();
            }
            return Ok((result, requests, shared_budgets));
        }
    }

    /// Fails the task if its model or a fallback cannot be used.
    async fn model_chain(&self, expression: &Expr, with: &Value) -> TaskResult<ModelChain> {
        let services = self.services;
        let context = self.context;
        let name = with["model"].as_str().or(context.run_spec.model.as_deref());
        let (model, script) = models::choose(services, context, name).await.map_err(task_error)?;
        let fallbacks: Option<Vec<String>> = serde_json::from_value(with["fallback_models"].clone())
            .map_err(|_| ProblemType::Configuration.because("`fallback_models` must be a list of models"))?;
        let fallbacks = fallbacks.unwrap_or_default();

        let mut shared = model_settings(with)?;
        let secret_headers = self.take_secret_headers(expression, &mut shared).await?;
        let settings = ResolvedSettings { shared, secret_headers, written_for: model.clone() };
        let warnings = check_models(services, context, &model, &fallbacks, &settings).await.map_err(task_error)?;
        for message in warnings {
            let is_new = context.model_health.lock().note_warning(&message);
            if is_new {
                services.store.log(context.run, EventKind::Warning { message }).await?;
            }
        }
        let step = StepId { run: context.run, ordinal: 0 };
        Ok(ModelChain::new(services, context, (model, script), &fallbacks, settings, step, self.attempt).await?)
    }

    /// Takes out the headers that are computed from a secret, and returns them with their real values.
    /// No other argument of the call has the values of secrets.
    async fn take_secret_headers(
        &self,
        expression: &Expr,
        settings: &mut ModelSettings,
    ) -> TaskResult<BTreeMap<String, String>> {
        let mut secret_headers = BTreeMap::new();
        if settings.extra_headers.is_empty() {
            return Ok(secret_headers);
        }
        let real = self.evaluate_with_secrets(expression).await?.unwrap_or_default();
        for (header, value) in pairs(&real["model_settings"]["extra_headers"]) {
            if settings.extra_headers.get(&header) != Some(&value) {
                settings.extra_headers.remove(&header);
                self.credentials.lock().push(value.clone());
                secret_headers.insert(header, value.trim().to_owned());
            }
        }
        self.refuse_masks(&json!([settings.extra_headers, secret_headers]))?;
        Ok(secret_headers)
    }

    /// A provider's transient error is retried for 15 minutes, unless the task times out first.
    async fn handle_model_error(&self, chain: &ModelChain, error: Error) -> TaskResult<TaskError> {
        Ok(match error {
            Error::Fatal(failure) => fault(failure),
            Error::Transient { message, .. } if let Some(failure) = chain.gives_up(&message) => fault(failure),
            Error::Transient { message, retry_after } => {
                retry(self.services, StepId { run: self.step.run, ordinal: 0 }, self.attempt, message, retry_after)
                    .await?
                    .into()
            }
        })
    }
}

/// Reads `model_settings`, with the task's own `temperature` and `max_tokens`. A setting that is null is left out.
fn model_settings(with: &Value) -> TaskResult<ModelSettings> {
    let mut fields = with["model_settings"].as_object().cloned().unwrap_or_default();
    fields.retain(|_, value| !value.is_null());
    if let Some(headers) = fields.get_mut("extra_headers").filter(|headers| headers.is_object()) {
        *headers = pairs(headers).collect();
    }
    let mut settings: ModelSettings = abide_proto::json::read(&fields.into())
        .map_err(|error| ProblemType::Configuration.because(format!("`model_settings` cannot be read: {error}")))?;
    let max_tokens = with["max_tokens"].as_u64().map(|count| u32::try_from(count).unwrap_or(u32::MAX));
    settings.max_output_tokens = settings.max_output_tokens.or(max_tokens);
    settings.temperature = settings.temperature.or(with["temperature"].as_f64());
    Ok(settings)
}

fn task_error(interruption: Interruption) -> TaskError {
    match interruption {
        Interruption::Failed(failure) => fault(failure),
        other => other.into(),
    }
}

fn fault(Failure { code, message }: Failure) -> TaskError {
    let error_kind = match code {
        Code::LlmAuthenticationError | Code::LlmPermissionDenied => ProblemType::Authentication,
        Code::LlmUnavailable | Code::LlmQuotaExhausted => ProblemType::Communication,
        Code::LlmRefused | Code::LlmContextOverflow | Code::LlmBadRequest | Code::LlmIncompleteAnswer => {
            ProblemType::Runtime
        }
        _ => ProblemType::Configuration,
    };
    error_kind.because(format!("{code}: {message}")).into()
}
