//! Sees to it that a model call is made by one worker, and that all its requests are charged to its run.
//!
//! 1. The caller claims the call before its first request.
//! 2. Each request gets a [`Meter`], which notes its cost however it ends.
//! 3. The caller says which of that it has stored with a reply, and closing the account charges the rest.
//!
//! The classifier's requests belong to no step, and so have no claim. Each gets a [`ClassifierMeter`].

use std::{collections::BTreeMap, time::Duration};

use abide_llm::{Model, TokenCounts};
use abide_proto::{
    id::{HostId, RunId},
    run::Usage,
};
use abide_rules::{run_limits::NO_USAGE, spending::ModelUsage};
use abide_store::{ModelCall, ModelCallClaim};
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::{Interruption, Result, Services, hosting::lease::LeaseGuard, unless_stopped};

const STORE_RETRY: Duration = Duration::from_secs(1);
/// A stored reply wakes those who wait for it. That its holder has given up or died, they have to look for.
const CHECK_HOLDER_EVERY: Duration = Duration::from_secs(2);
pub const WORKER_STOPPING: Interruption =
    Interruption::Retry { label: "WORKER_STOPPING", after: Duration::from_millis(200) };

/// The claim and the costs of one attempt at a model call. It has to be closed.
pub struct ModelCallAccount<'a> {
    services: &'a Services,
    call: ModelCall,
    claim: Mutex<Option<OwnClaim>>,
    uncharged: Mutex<UsageByModel>,
}

type UsageByModel = BTreeMap<String, Usage>;

struct OwnClaim {
    _lease: LeaseGuard,
    prompt: Usage,
    /// The claim may be stored even if the store has answered with an error.
    is_confirmed: bool,
    /// Whether the commit of a reply has settled the claim.
    is_settled: bool,
}

/// Counts the tokens of one request, and adds them to its account when it is dropped.
pub struct Meter<'a> {
    uncharged: &'a Mutex<UsageByModel>,
    model: &'a Model,
    pub tokens: TokenCounts,
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if self.tokens != TokenCounts::default() {
            let mut uncharged = self.uncharged.lock();
            let of_model = uncharged.entry(self.model.to_string()).or_insert(NO_USAGE);
            *of_model = *of_model + self.model.usage(self.tokens);
        }
    }
}

/// Counts the tokens of one of the classifier's requests, and charges them to its run even if it is dropped.
pub(crate) struct ClassifierMeter<'a> {
    pub services: &'a Services,
    /// A request that no run has caused is charged to nobody.
    pub run: Option<RunId>,
    pub model: &'a Model,
    pub tokens: TokenCounts,
}

impl ClassifierMeter<'_> {
    /// Returns once the run's usage has the request.
    pub async fn charge(mut self) {
        if let Some(charging) = self.begin_charge() {
            let _ = charging.await;
        }
    }

    fn begin_charge(&mut self) -> Option<JoinHandle<()>> {
        let run = self.run.take()?;
        if self.tokens == TokenCounts::default() {
            return None;
        }
        let spent = ModelUsage::new(self.model, self.model.usage(self.tokens));
        let store = self.services.store.clone();
        Some(self.services.calls.spawn(async move {
            if let Err(error) = store.add_classifier_usage(run, &spent).await {
                tracing::warn!(%run, %error, "cannot charge a run for its classifier");
            }
        }))
    }
}

impl Drop for ClassifierMeter<'_> {
    fn drop(&mut self) {
        self.begin_charge();
    }
}

impl<'a> ModelCallAccount<'a> {
    pub fn new(services: &'a Services, call: ModelCall) -> Self {
        Self { services, call, claim: Mutex::default(), uncharged: Mutex::default() }
    }

    /// `prompt_tokens` is charged to the run if this worker dies. A script costs nothing, and needs no claim.
    pub async fn claim(&self, model: &Model, prompt_tokens: u64) -> Result<ModelCallClaim> {
        let is_claimed = self.claim.lock().as_ref().is_some_and(|claim| claim.is_confirmed);
        if is_claimed || model.script().is_some() {
            return Ok(ModelCallClaim::Granted);
        }
        let Services { store, host, .. } = self.services;
        let lease = host.hold_lease().await?;
        let prompt = model.usage(TokenCounts { input: prompt_tokens, ..TokenCounts::default() });
        let outcome = store.claim_model_call(self.call, host.id, &ModelUsage::new(model, prompt)).await;
        if !matches!(outcome, Ok(ModelCallClaim::HeldElsewhere)) {
            let is_confirmed = outcome.is_ok();
            *self.claim.lock() = Some(OwnClaim { _lease: lease, prompt, is_confirmed, is_settled: false });
        }
        Ok(outcome?)
    }

    /// A call that waits for a rate limit has sent nothing, so its run is not charged if this worker dies.
    pub async fn note_queued(&self) -> Result<()> {
        let Services { store, host, .. } = self.services;
        Ok(store.set_model_call_estimate(self.call, host.id, NO_USAGE).await?)
    }

    /// Undoes [`Self::note_queued`].
    pub async fn note_sending(&self) -> Result<()> {
        let Services { store, host, .. } = self.services;
        let prompt = self.claim.lock().as_ref().map_or(NO_USAGE, |claim| claim.prompt);
        Ok(store.set_model_call_estimate(self.call, host.id, prompt).await?)
    }

    /// Returns once the worker that holds the call has stored its reply, given up, or died.
    pub async fn wait_for_holder(&self) -> Result<()> {
        let store = &self.services.store;
        let waiting = async {
            let mut changes = store.changes(self.call.run());
            while store.is_model_call_under_way(self.call).await? {
                let _ = tokio::time::timeout(CHECK_HOLDER_EVERY, changes.changed()).await;
            }
            Ok(())
        };
        unless_quitting(self.services, unless_stopped(store, self.call.run(), waiting)).await
    }

    pub fn meter<'m>(&'m self, model: &'m Model) -> Meter<'m> {
        Meter { uncharged: &self.uncharged, model, tokens: TokenCounts::default() }
    }

    /// Notes that a transaction of the caller's has added this to the run's usage.
    pub fn note_charged(&self, charged: &ModelUsage) {
        if let Some(uncharged) = self.uncharged.lock().get_mut(&charged.model) {
            *uncharged = remainder(*uncharged, charged.usage);
        }
    }

    /// Returns this worker if it has claimed the call. The transaction that stores the reply has to settle that claim.
    pub fn claim_holder(&self) -> Option<HostId> {
        self.claim.lock().is_some().then_some(self.services.host.id)
    }

    /// Notes that a transaction of the caller's has charged the reply and settled the claim.
    pub fn note_reply_charged(&self, charged: &[ModelUsage]) {
        for of_model in charged {
            self.note_charged(of_model);
        }
        if let Some(claim) = self.claim.lock().as_mut() {
            claim.is_settled = true;
        }
    }

    /// Asks the store whether such a transaction has committed, after its answer was lost. Returns None if it has no claim.
    pub async fn is_reply_charged(&self) -> Result<Option<bool>> {
        let Services { store, host, .. } = self.services;
        Ok(store.is_model_call_settled(self.call, host.id).await?)
    }

    /// Charges the run for the requests that have brought nothing to store.
    pub async fn charge(&self) -> Result<()> {
        let uncharged = self.uncharged.lock().clone();
        for (model, usage) in uncharged {
            if usage != NO_USAGE {
                let spent = ModelUsage { model, usage };
                self.services.store.add_usage(self.call.run(), &spent).await?;
                self.note_charged(&spent);
            }
        }
        Ok(())
    }

    /// Ends an attempt that has stored its reply. The claim stays, so that no late attempt pays again.
    pub async fn close_with_reply(self) {
        self.close(false).await;
    }

    /// Ends an attempt that has stored no reply, and lets any worker make the next.
    pub async fn close_without_reply(self) {
        self.close(true).await;
    }

    /// Other workers would wait for a claim that is not released, so this outlasts an outage of the store.
    async fn close(self, releases: bool) {
        loop {
            match self.try_close(releases).await {
                Ok(()) => return,
                Err(Interruption::StoreDown(why)) if wait_for_store(self.services, &why).await => {}
                Err(_) => return tracing::warn!(run = %self.call.run(), "cannot charge a run for a model call"),
            }
        }
    }

    async fn try_close(&self, releases: bool) -> Result<()> {
        let Services { store, host, .. } = self.services;
        self.charge().await?;
        let is_settled = self.claim.lock().as_ref().map(|claim| claim.is_settled);
        let Some(is_settled) = is_settled else { return Ok(()) };
        if releases {
            store.release_model_call(self.call, host.id).await?;
        } else if !is_settled {
            // The stored reply is another worker's.
            store.settle_model_call(self.call, host.id).await?;
        }
        Ok(store.refund_lost_model_call(self.call, host.id).await?)
    }
}

/// Reports an outage of the store, and waits before the next try. Returns false if the worker is stopping.
pub async fn wait_for_store(services: &Services, why: &str) -> bool {
    if services.store_outage.send_replace(Some(format!("waits, since {why}"))).is_none() {
        tracing::warn!("the outcome of a model call is kept in memory, since {why}");
    }
    services.quitting.run_until_cancelled(tokio::time::sleep(STORE_RETRY)).await.is_some()
}

/// Hands the work back to Temporal when the worker is stopping.
pub async fn unless_quitting<T>(services: &Services, work: impl Future<Output = Result<T>>) -> Result<T> {
    services.quitting.run_until_cancelled(work).await.unwrap_or(Err(WORKER_STOPPING))
}

fn remainder(total: Usage, charged: Usage) -> Usage {
    let input_tokens = total.input_tokens.saturating_sub(charged.input_tokens);
    let output_tokens = total.output_tokens.saturating_sub(charged.output_tokens);
    if input_tokens + output_tokens == 0 {
        return NO_USAGE;
    }
    let cost_micros = total.cost_micros.map(|cost| cost.saturating_sub(charged.cost_micros.unwrap_or(0)));
    let cached_tokens = total.cached_tokens.saturating_sub(charged.cached_tokens);
    let cache_write_tokens = total.cache_write_tokens.saturating_sub(charged.cache_write_tokens);
    Usage { input_tokens, output_tokens, cost_micros, cached_tokens, cache_write_tokens }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_reply_leaves_only_the_failed_requests_to_charge() {
        let reply = Usage { input_tokens: 100, output_tokens: 10, cost_micros: Some(7), cached_tokens: 60, ..NO_USAGE };
        let broken = Usage { input_tokens: 90, cost_micros: Some(2), cache_write_tokens: 30, ..NO_USAGE };
        assert_eq!(remainder(broken + reply, reply), broken);
        let unpriced = Usage { cost_micros: None, ..reply };
        assert_eq!(remainder(unpriced, unpriced), NO_USAGE);
    }
}
