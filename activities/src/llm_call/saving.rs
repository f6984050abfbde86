//! Stores a model's reply. It has been paid for, so it is kept in memory for as long as the store is down.

use abide_contract::{ModelStep, ReplySummary};
use abide_llm::{Model, Reply};
use abide_proto::event::EventKind;
use abide_rules::{
    prompt_cache::LastRequest,
    request_prefix::RequestPrefix,
    run_limits::{NO_USAGE, Notices},
    spending::ModelUsage,
};
use abide_runtime::{
    Interruption, Result, Services,
    context::RunContext,
    model_call_account::{ModelCallAccount, wait_for_store},
    reply,
};
use abide_store::StepInputs;

/// A reply, with all that is stored along with it.
pub(super) struct UnsavedReply<'a> {
    pub context: &'a RunContext,
    pub step: ModelStep,
    pub model: &'a Model,
    pub reply: Reply,
    pub inputs: &'a StepInputs,
    pub notices: Notices,
    pub warnings: Vec<String>,
    pub request: LastRequest,
    /// The event for the results that this step was the first to go without.
    pub clearing: Option<EventKind>,
    /// This is None if the request began as the last one did.
    pub changed_prefix: Option<&'a RequestPrefix>,
}

impl UnsavedReply<'_> {
    pub async fn save(mut self, services: &Services, account: &ModelCallAccount<'_>) -> Result<ReplySummary> {
        let mut outcome = self.try_save(services, account).await;
        while let Err(Interruption::StoreDown(why)) = &outcome
            && wait_for_store(services, why).await
        {
            outcome = self.save_after_outage(services, account).await;
        }
        services.store.warn_of_shared_budgets(self.step.id.run, &self.inputs.shared_budgets, NO_USAGE).await;
        outcome
    }

    async fn save_after_outage(&mut self, services: &Services, account: &ModelCallAccount<'_>) -> Result<ReplySummary> {
        let Some(summary) = services.store.reply_summary(self.step.id).await? else {
            return self.try_save(services, account).await;
        };
        // Either the commit has gone through and only its answer was lost, or the reply is another worker's.
        // The run's end deletes only settled claims, so a missing claim counts as settled.
        if account.is_reply_charged().await?.unwrap_or(true) {
            account.note_reply_charged(&[ModelUsage::new(self.model, self.model.usage(self.reply.tokens))]);
        }
        Ok(summary)
    }

    async fn try_save(&mut self, services: &Services, account: &ModelCallAccount<'_>) -> Result<ReplySummary> {
        let store = &services.store;
        if let Some(event) = &self.clearing {
            store.log(self.step.id.run, event.clone()).await?;
            self.clearing = None;
        }
        while let Some(message) = self.warnings.first() {
            store.log(self.step.id.run, EventKind::Warning { message: message.clone() }).await?;
            self.warnings.remove(0);
        }
        let Self { context, step, model, inputs, .. } = *self;
        let mut new_step =
            reply::to_step(store, context, step, model, self.reply.clone(), inputs, self.notices.clone()).await?;
        new_step.request = Some(self.request.clone());
        let usage = new_step.usage;
        let saved = store.save_claimed_step(new_step, self.changed_prefix, account.claim_holder()).await;
        if matches!(saved, Ok(_) | Err(abide_store::Error::Stopped)) {
            account.note_reply_charged(&[ModelUsage::new(model, usage)]);
        }
        Ok(saved?)
    }
}
