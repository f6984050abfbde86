//! Keyed writes on a real store.

use std::{collections::VecDeque, sync::Mutex, time::Duration};

use abide_contract::{CallProgress, RunEnding};
use abide_dispatch::{CallTarget, ConnectError, DispatchOutcome, SendReport, Ticket, ToolConnection, dispatch};
use abide_proto::{
    id::Digest,
    run::CallOutcome,
    tool::{ToolDefinition, ToolResult},
};
use abide_rules::{keyed_writes::ErrorDetails, plan::PlannedTool};
use serde_json::json;

use super::{Fixture, definition};

const SETTLED: DispatchOutcome = DispatchOutcome::Progress(CallProgress::Settled);

/// Gives these reports in order, and notes the key of each send.
struct Scripted {
    reports: Mutex<VecDeque<SendReport>>,
    keys: Mutex<Vec<String>>,
    definition: ToolDefinition,
    authority: Digest,
    is_down: bool,
}

impl Scripted {
    fn new(reports: impl Into<VecDeque<SendReport>>) -> Self {
        let reports = Mutex::new(reports.into());
        Self {
            reports,
            keys: Mutex::default(),
            definition: definition(),
            authority: Digest::of_bytes(b""),
            is_down: false,
        }
    }

    fn keys(&self) -> Vec<String> {
        self.keys.lock().unwrap().clone()
    }
}

impl CallTarget for &Scripted {
    type Connection = Self;

    async fn connect(&self, _: bool) -> Result<Self, ConnectError> {
        if self.is_down { Err(ConnectError::Down("it is down".into())) } else { Ok(*self) }
    }
}

impl ToolConnection for &Scripted {
    fn definition(&self, _: &str) -> Option<ToolDefinition> {
        Some(self.definition.clone())
    }

    fn authority(&self) -> &Digest {
        &self.authority
    }

    async fn send(&self, ticket: Ticket<'_>, _: impl Future<Output = ()> + Send) -> SendReport {
        self.keys.lock().unwrap().extend(ticket.key_for_meta());
        self.reports.lock().unwrap().pop_front().expect("no more sends are expected")
    }
}

impl Fixture {
    /// A keyed write whose first send has got no answer.
    async fn with_lost_write() -> Self {
        Self::with_lost_write_of(json!({"meta": true, "window": "1h"})).await
    }

    async fn with_lost_write_of(declaration: serde_json::Value) -> Self {
        let mut fixture = Self::new(true).await;
        let server = json!({"idempotent_tools": {"charge": declaration}});
        let server = serde_json::from_value(server).unwrap();
        fixture.tool = PlannedTool::new("shop", &server, definition(), &Default::default());
        // The long wait keeps a slow machine from reaching the first resend here.
        let details = ErrorDetails::of_http(504, Some(Duration::from_secs(60)), |_| None);
        let lost = SendReport::AnsweredWithError(ToolResult::text(CallOutcome::Error, "it was dropped"), details);
        let outcome = fixture.dispatch_to(&Scripted::new([lost])).await;
        assert!(matches!(outcome, DispatchOutcome::ResendLater(_)), "{outcome:?}");
        fixture
    }

    /// Dispatches the call as if its wait had passed.
    async fn dispatch_to(&self, server: &Scripted) -> DispatchOutcome {
        self.execute("UPDATE operations SET lease_until = 0 WHERE awaits_resend").await;
        dispatch(&self.store, self.call, &self.context().await, self.epoch, &server).await.unwrap()
    }

    async fn execute(&self, statement: &'static str) {
        sqlx::query(statement).execute(&mut self.home.database().await).await.unwrap();
    }

    async fn assert_is_unknown(&self, cause: &str) {
        assert_eq!(self.outcomes().await, [CallOutcome::Unknown]);
        let operation = self.store.operation(self.call).await.unwrap();
        assert!(operation.cause.contains(cause) && operation.resolution.is_none(), "{operation:?}");
    }
}

#[tokio::test]
async fn a_keyed_write_outlasts_refusals_and_a_dead_sender() {
    let fixture = Fixture::with_lost_write().await;
    let down = Scripted { is_down: true, ..Scripted::new([]) };
    assert!(matches!(fixture.dispatch_to(&down).await, DispatchOutcome::ResendLater(_)));
    let server = Scripted::new([
        SendReport::NotSent("401".into()),
        SendReport::Throttled { retry_after: Some(Duration::from_secs(100)) },
        SendReport::Answered(ToolResult::text(CallOutcome::Ok, "charged")),
    ]);
    while !matches!(fixture.dispatch_to(&server).await, DispatchOutcome::ResendLater(wait) if wait.as_secs() > 60) {
        assert!(server.keys().len() < 2);
    }

    fixture.execute("UPDATE operations SET lease_until = 0").await;
    let (dead_sender, _) = fixture.store.reclaim(fixture.call, fixture.epoch).await.unwrap().unwrap();
    fixture.execute("UPDATE operations SET lease_until = 0").await;
    assert_eq!(fixture.dispatch_to(&server).await, SETTLED);

    assert!(!fixture.store.may_send(&dead_sender).await.unwrap());
    assert_eq!(server.keys(), vec![fixture.call.operation().to_string(); 3]);
    assert_eq!(fixture.outcomes().await, [CallOutcome::Ok]);
    let kept = sqlx::query("SELECT 1 FROM operations WHERE keyed_request IS NOT NULL");
    assert!(kept.fetch_optional(&mut fixture.home.database().await).await.unwrap().is_none());
}

#[tokio::test]
async fn a_keyed_write_goes_to_no_other_address_account_or_tool() {
    let mut moved = Fixture::with_lost_write().await;
    moved.destination = "elsewhere";
    assert_eq!(moved.dispatch_to(&Scripted::new([])).await, SETTLED);
    moved.assert_is_unknown("its address or its login has changed").await;

    let changed_tool = ToolDefinition { description: "Charges twice.".into(), ..definition() };
    for (server, cause) in [
        (Scripted { authority: Digest::of_bytes(b"another"), ..Scripted::new([]) }, "its login has changed"),
        (Scripted { definition: changed_tool, ..Scripted::new([]) }, "its tool has changed"),
    ] {
        let fixture = Fixture::with_lost_write().await;
        assert_eq!(fixture.dispatch_to(&server).await, SETTLED);
        fixture.assert_is_unknown(cause).await;
    }
}

#[tokio::test]
async fn resends_end_as_unknown_at_the_deadline_at_a_lasting_refusal_and_at_a_cancellation() {
    let late = Fixture::with_lost_write().await;
    late.execute("UPDATE operations SET resend_deadline = 1").await;
    assert_eq!(late.dispatch_to(&Scripted::new([])).await, SETTLED);
    late.assert_is_unknown("it was dropped; the time for sending it again").await;

    let refused = Fixture::with_lost_write().await;
    // The sends that get no answer do not use up the errors that a write may get.
    let lost = vec![SendReport::Lost("it was dropped".into()); 6];
    let server = Scripted::new([lost, vec![SendReport::Refused("HTTP 403".into()); 5]].concat());
    while refused.dispatch_to(&server).await != SETTLED {}
    assert_eq!(server.keys().len(), 11);
    refused.assert_is_unknown("HTTP 403").await;

    let cancelled = Fixture::with_lost_write().await;
    let run = cancelled.call.run;
    cancelled.store.cancel(run, "ada").await.unwrap();
    cancelled.store.close(cancelled.store.incarnation(run).await.unwrap(), RunEnding::Cancelled).await.unwrap();
    cancelled.assert_is_unknown("the call ended before it could be sent again").await;
}

#[tokio::test]
async fn a_lost_error_is_the_result_if_the_server_is_declared_to_replay_errors() {
    let fixture = Fixture::with_lost_write_of(json!({"meta": true, "window": "1h", "replays_errors": true})).await;
    let declined = SendReport::Answered(ToolResult::text(CallOutcome::Error, "The card was declined."));
    let server = Scripted::new([SendReport::Refused("HTTP 404".into()), declined]);
    assert_ne!(fixture.dispatch_to(&server).await, SETTLED);
    assert_eq!(fixture.dispatch_to(&server).await, SETTLED);
    assert_eq!(fixture.outcomes().await, [CallOutcome::Error]);
}

#[tokio::test]
async fn an_erased_write_of_unknown_outcome_is_known_to_a_session_of_the_same_id() {
    let Fixture { store, call, home: _home, .. } = Fixture::with_lost_write().await;
    let session = store.run(call.run).await.unwrap().session;
    store.terminate(call.run, "ada").await.unwrap();
    assert_eq!(store.customer_session(session).await.unwrap().unwrap().unknown_writes, 1);
    assert!(store.erase_sessions("o", &[session]).await.unwrap());

    let links = abide_store::RunLinks { session: Some(session), ..Default::default() };
    store.create_run(abide_store_tests::plain_run("o"), links).await.unwrap();
    let known = store.unknown_operations(session, "charge").await.unwrap();
    assert_eq!(known[0].arguments, Digest::of_json(&json!({})).as_str());
}
