//! Waits for a model call's turn at its key's limiter, says why, and decides when a call stops waiting.

use std::time::{Duration, Instant};

use abide_llm::{Endpoint, Error, Model, Permit, QueueStatus, Reply, Request, TokenCounts};
use abide_proto::{event::EventKind, failure::Code, id::RunId};
use abide_rules::run_limits::NO_USAGE;
use tokio::time::timeout;

use crate::{
    Interruption, Result, Services,
    model_call_account::{ClassifierMeter, ModelCallAccount, unless_quitting},
};

/// A shorter wait is not logged.
const REPORT_AFTER: Duration = Duration::from_secs(1);
/// How long a call waits while another model could take over.
const LONGEST_WAIT_WITH_FALLBACK: Duration = Duration::from_secs(5);
/// It does not wait at all if the provider has asked for a longer pause than this.
const LONGEST_PAUSE_WITH_FALLBACK: Duration = Duration::from_millis(2500);
/// A call holds no memory through a longer pause or outage than this, and Temporal retries it. It checks this often.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(60);
/// How often a call that Temporal does not retry is sent, while the provider answers 429.
const TRIES_IN_PLACE: u32 = 5;
const RUN_PAUSED: Interruption = Interruption::Retry { label: "RUN_PAUSED", after: Duration::from_millis(100) };

/// A call that goes through the limiter of its provider and key.
#[derive(Clone, Copy)]
pub struct LimitedCall<'a> {
    pub services: &'a Services,
    pub model: &'a Model,
    pub endpoint: &'a Endpoint,
    pub request: &'a Request<'a>,
    pub org: &'a str,
    /// The run whose log says why the call waits. Without one, the worker's log does.
    pub run: Option<RunId>,
}

/// What the limiter has had to do with a model's latest requests.
#[derive(Default)]
pub struct QueueReport {
    pub waited: Duration,
    /// Whether the call has left the queue without being sent.
    pub has_left: bool,
    /// Why the activity has to end, if that is why it has left.
    pub interruption: Option<Interruption>,
    /// How long ago the model last answered any call that had waited.
    pub since_queued_answer: Option<Duration>,
}

impl LimitedCall<'_> {
    /// Sends the request once, when its turn comes. `spent` is set to what it has cost, even if it fails.
    pub(super) async fn send(
        self,
        account: &ModelCallAccount<'_>,
        report: &parking_lot::Mutex<QueueReport>,
        spent: &mut TokenCounts,
        on_text: impl FnMut(&str) + Send,
    ) -> Result<Reply, Error> {
        let mut permit = self.enqueue();
        let mut turn = Ok(Ok(()));
        if !permit.is_granted() {
            let began = Instant::now();
            turn = Box::pin(self.wait_for_turn(&mut permit, Some(account))).await;
            report.lock().waited += began.elapsed();
        }
        let has_left = !matches!(turn, Ok(Ok(())));
        let mut outcome = match turn {
            Ok(Ok(())) => self.send_with(&permit, spent, on_text).await,
            Ok(Err(error)) => Err(error),
            Err(interruption) => {
                report.lock().interruption = Some(interruption);
                Err(Error::Transient { message: "the wait for the model was interrupted".into(), retry_after: None })
            }
        };
        if let Err(error) = &mut outcome {
            let status = permit.status();
            // The limiter backs off for all runs, so a run that has met a 429 adds no backoff of its own.
            if let Error::Transient { retry_after, .. } = error
                && permit.was_refused()
            {
                retry_after.get_or_insert(status.paused_for);
            }
            let mut report = report.lock();
            report.has_left = has_left;
            report.since_queued_answer = status.since_queued_answer;
        }
        outcome
    }

    /// Sends a request that Temporal does not retry. After a 429 it queues again, unless another model can take over.
    ///
    /// `time_limit` is for each request, and not for the wait. Each request is charged to the call's run, if it has one.
    pub async fn send_until_accepted(self, time_limit: Option<Duration>) -> Result<Result<Reply, Error>> {
        let model = &self.model.served_at(self.endpoint);
        let mut tries = 1;
        loop {
            Box::pin(self.require_budget()).await?;
            let mut permit = self.enqueue();
            if !permit.is_granted()
                && let Err(error) = Box::pin(self.wait_for_turn(&mut permit, None)).await?
            {
                return Ok(Err(error));
            }
            let tokens = TokenCounts::default();
            let mut meter = ClassifierMeter { services: self.services, run: self.run, model, tokens };
            let time_limit = time_limit.unwrap_or(Duration::MAX);
            let outcome = timeout(time_limit, Box::pin(self.send_with(&permit, &mut meter.tokens, |_| {}))).await;
            meter.charge().await;
            let Ok(outcome) = outcome else {
                let message = format!("{} took over {} minutes", self.model, time_limit.as_secs() / 60);
                return Ok(Err(Code::LlmUnavailable.because(message).into()));
            };
            if !permit.was_refused() || self.endpoint.has_fallback() || tries == TRIES_IN_PLACE {
                return Ok(outcome);
            }
            tries += 1;
        }
    }

    async fn require_budget(self) -> Result<()> {
        if let Some(run) = self.run {
            self.services.store.shared_budgets(run).await?.require_room(NO_USAGE)?;
        }
        Ok(())
    }

    fn enqueue(self) -> Permit {
        self.services.limiters.enqueue(self.model, self.endpoint, self.request, self.org)
    }

    fn send_with(
        self,
        permit: &Permit,
        spent: &mut TokenCounts,
        on_text: impl FnMut(&str) + Send,
    ) -> impl Future<Output = Result<Reply, Error>> {
        self.services.models.complete_with(Some(permit), self.model, self.endpoint, self.request, spent, on_text)
    }

    /// The inner error says why the call has left the queue. A cancellation drops this future.
    async fn wait_for_turn(
        self,
        permit: &mut Permit,
        account: Option<&ModelCallAccount<'_>>,
    ) -> Result<Result<(), Error>> {
        let has_fallback = self.endpoint.has_fallback();
        let began = Instant::now();
        let mut is_reported = false;
        let mut next_check = REPORT_AFTER;
        let mut status = permit.status();
        loop {
            if leaves_queue(&status, began.elapsed(), has_fallback) {
                let retry_after = Some(status.paused_for).filter(|pause| !pause.is_zero());
                return Ok(Err(Error::Transient { message: self.describe_wait(&status), retry_after }));
            }
            if !is_reported && began.elapsed() >= REPORT_AFTER {
                is_reported = true;
                self.report_wait(&status, account).await?;
            }
            let waiting = async { Ok(timeout(next_check, permit.granted()).await) };
            if unless_quitting(self.services, waiting).await?.is_ok() {
                break;
            }
            next_check = if has_fallback { LONGEST_WAIT_WITH_FALLBACK - REPORT_AFTER } else { LONGEST_STANDSTILL };
            status = permit.status();
        }
        // Other runs may have used up a budget meanwhile, and a long queue would otherwise all be sent.
        self.require_budget().await?;
        if is_reported && let (Some(account), Some(run)) = (account, self.run) {
            // The step has checked for a pause before it began to wait.
            if self.services.store.paused(run).await?.is_some() {
                return Err(RUN_PAUSED);
            }
            account.note_sending().await?;
        }
        Ok(Ok(()))
    }

    async fn report_wait(self, status: &QueueStatus, account: Option<&ModelCallAccount<'_>>) -> Result<()> {
        if let Some(account) = account {
            account.note_queued().await?;
        }
        let message = self.describe_wait(status);
        match self.run {
            Some(run) => self.services.store.log(run, EventKind::Progress { message }).await?,
            None => tracing::info!("{message}"),
        }
        Ok(())
    }

    fn describe_wait(self, status: &QueueStatus) -> String {
        match status.reason {
            Some(reason) => format!("waiting for a turn at {}: {reason}", self.model),
            None => format!("waiting for a turn at {}", self.model),
        }
    }
}

/// A queue that moves is no reason to leave, however long it is, unless another model can take over.
fn leaves_queue(status: &QueueStatus, waited: Duration, has_fallback: bool) -> bool {
    if has_fallback {
        return status.paused_for > LONGEST_PAUSE_WITH_FALLBACK || waited >= LONGEST_WAIT_WITH_FALLBACK;
    }
    status.paused_for > LONGEST_STANDSTILL || waited.min(status.refusing_for) >= LONGEST_STANDSTILL
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaves(paused_for: u64, refusing_for: u64, waited: u64, has_fallback: bool) -> bool {
        let status = QueueStatus {
            paused_for: Duration::from_secs(paused_for),
            refusing_for: Duration::from_secs(refusing_for),
            ..QueueStatus::default()
        };
        leaves_queue(&status, Duration::from_secs(waited), has_fallback)
    }

    #[test]
    fn a_call_stays_in_a_queue_that_moves_and_leaves_one_that_stands_still() {
        assert!(!leaves(30, 30, 7200, false));
        assert!(leaves(3000, 0, 0, false));
        assert!(leaves(10, 90, 61, false));
        // A call that has just come back stays, since some call has to find out when the provider accepts again.
        assert!(!leaves(10, 900, 0, false));
    }

    #[test]
    fn a_call_with_a_fallback_waits_only_for_seconds() {
        assert!(!leaves(2, 0, 1, true));
        assert!(leaves(3, 0, 0, true));
        assert!(leaves(0, 0, 5, true));
    }
}
