//! Dispatch on a real store, at the moments that a test of the whole binary cannot aim at.

mod approvers;
mod keyed;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use abide_contract::CallProgress;
use abide_dispatch::{
    CallContext, CallTarget, Capture, ConnectError, DispatchOutcome, SendLease, SendReport, Settlement, Ticket,
    ToolConnection, assess, dispatch,
};
use abide_proto::{
    event::EventKind,
    id::{CallId, Digest, StepId},
    run::{CallOutcome, PolicySource, Usage},
    tool::{ToolDefinition, ToolResult},
};
use abide_rules::{
    approval::{ApprovalDecision, gate::GateDecision},
    hosting::{HostEpoch, Hosting},
    plan::{Frozen, PlannedTool, RunSpec},
};
use abide_store::{Error, NewCall, NewRun, NewStep, Store};
use abide_store_tests::{TestHome, approved, eventually};
use serde_json::{Value, json};

use crate::evaluator::InProcessEvaluator;

mod hand_over;

/// Counts what it is sent.
#[derive(Clone)]
struct Server(Arc<Mutex<u32>>, Digest);

impl Server {
    fn calls(&self) -> u32 {
        *self.0.lock().unwrap()
    }
}

impl CallTarget for Server {
    type Connection = Self;

    async fn connect(&self, _: bool) -> Result<Self, ConnectError> {
        Ok(self.clone())
    }
}

impl ToolConnection for Server {
    fn definition(&self, _: &str) -> Option<ToolDefinition> {
        Some(definition())
    }

    fn authority(&self) -> &Digest {
        &self.1
    }

    async fn send(&self, _: Ticket<'_>, _: impl Future<Output = ()> + Send) -> SendReport {
        *self.0.lock().unwrap() += 1;
        SendReport::Answered(ToolResult::text(CallOutcome::Ok, "charged"))
    }
}

fn definition() -> ToolDefinition {
    ToolDefinition { name: "charge".into(), input_schema: json!({}), ..Default::default() }
}

/// A run whose model has asked for one write.
struct Fixture {
    store: Store,
    call: CallId,
    tool: PlannedTool,
    epoch: HostEpoch,
    host: abide_proto::id::HostId,
    approve_all: bool,
    destination: &'static str,
    server: Server,
    home: TestHome,
}

impl Fixture {
    async fn new(approve_all: bool) -> Self {
        Self::calling_with(&json!({}), approve_all).await
    }

    async fn calling_with(arguments: &Value, approve_all: bool) -> Self {
        let home = TestHome::new().await;
        let store = home.store().await;
        let agent = Frozen {
            slug: "clerk".into(),
            version: 1,
            origin: "/".into(),
            package: None,
            plugin: None,
            spec: Default::default(),
        };
        let run = NewRun::plain("o", RunSpec { approve_all, ..RunSpec::of(agent) }, "hi", "ada");
        let step = StepId { run: store.create_run(run, Default::default()).await.unwrap(), ordinal: 1 };
        let host = store.new_host().await.unwrap();
        let Hosting::Here(epoch) = store.claim_run(step.run, host).await.unwrap() else {
            panic!("nobody else hosts it")
        };
        let tool = PlannedTool::new("shop", &Default::default(), definition(), &Default::default());
        let fixture = Self {
            store,
            call: step.call(0),
            tool,
            epoch,
            host,
            approve_all,
            destination: "here",
            server: Server(Arc::default(), Digest::of_bytes(b"")),
            home,
        };

        let gate_decision = assess(&fixture.store, &fixture.context().await, arguments).await.unwrap();
        let call = NewCall {
            provider_id: "c".into(),
            server: "shop".into(),
            tool: "charge".into(),
            arguments: arguments.clone(),
            repeatable: false,
            gate_decision,
        };
        let step = NewStep {
            announces: Vec::new(),
            id: step,
            model: "m".into(),
            notice: None,
            warns_of_budget: false,
            steered_to: 0,
            mail: Vec::new(),
            schema_violation: None,
            stop: None,
            parts: Vec::new(),
            usage: Usage::default(),
            request: None,
            faulty: false,
            calls: vec![call],
            warning: None,
        };
        fixture.store.save_step(step).await.unwrap();
        fixture
    }

    async fn context(&self) -> CallContext<'_> {
        let (session, destination) =
            (self.store.run(self.call.run).await.unwrap().session, Digest::of_bytes(self.destination.as_bytes()));
        CallContext {
            tool: &self.tool,
            run: self.call.run,
            is_from_workflow: false,
            ask_on_unknown: false,
            unattended: false,
            session,
            approve_all: self.approve_all,
            destination,
            authority: Digest::of_bytes(b""),
            evaluator: std::sync::Arc::new(InProcessEvaluator),
        }
    }

    async fn dispatch(&self) -> Result<DispatchOutcome, Error> {
        dispatch(&self.store, self.call, &self.context().await, self.epoch, &self.server).await
    }

    /// What an attempt has done that dies or hangs right after its capture.
    async fn capture(&self) -> Option<SendLease> {
        let digest = || Digest::of_bytes(b"");
        self.store
            .capture(
                self.call,
                &Capture {
                    arguments: digest(),
                    destination: digest(),
                    authority: digest(),
                    observer: None,
                    keyed: None,
                    round: 0,
                },
                self.epoch,
            )
            .await
            .unwrap()
    }

    async fn outcomes(&self) -> Vec<CallOutcome> {
        let events = self.store.events(self.call.run, 0).await.unwrap();
        events
            .into_iter()
            .filter_map(|event| if let EventKind::Result { outcome, .. } = event.kind { Some(outcome) } else { None })
            .collect()
    }
}

#[tokio::test]
async fn of_twenty_racing_attempts_one_sends() {
    let fixture = Fixture::new(true).await;
    for attempt in futures::future::join_all((0..20).map(|_| fixture.dispatch())).await {
        assert_eq!(attempt.unwrap(), DispatchOutcome::Progress(CallProgress::Settled));
    }
    assert_eq!((fixture.server.calls(), fixture.outcomes().await), (1, vec![CallOutcome::Ok]));
}

#[tokio::test]
async fn a_captured_write_is_nobody_elses_to_send_or_to_settle() {
    let fixture = Fixture::new(true).await;
    let lease = fixture.capture().await.unwrap();
    assert!(fixture.capture().await.is_none());
    assert!(!fixture.store.settle(fixture.call, &ToolResult::not_run("no")).await.unwrap());

    // This returns when the lease has run out.
    assert_eq!(fixture.dispatch().await.unwrap(), DispatchOutcome::Progress(CallProgress::Settled));

    assert!(!fixture.store.may_send(&lease).await.unwrap());
    fixture.store.release(&lease, &Settlement::Completed(ToolResult::text(CallOutcome::Ok, "late"))).await.unwrap();
    let operation = fixture.store.operation(fixture.call).await.unwrap();
    assert_eq!((operation.late_reply.as_deref(), operation.resolution.unwrap().happened), (Some("late"), true));
    assert_eq!((fixture.server.calls(), fixture.outcomes().await), (0, vec![CallOutcome::Unknown]));
}

#[tokio::test]
async fn an_attempt_that_gives_up_waits_for_another_that_is_sending() {
    /// It is down, and the other attempt captures the call during the last try.
    struct Overtaken<'a>(&'a Fixture, AtomicU32);

    impl CallTarget for Overtaken<'_> {
        type Connection = Server;

        async fn connect(&self, _: bool) -> Result<Server, ConnectError> {
            if self.1.fetch_add(1, Ordering::Relaxed) == 4 {
                self.0.capture().await.unwrap();
            }
            Err(ConnectError::Down("refused".into()))
        }
    }

    let fixture = Fixture::new(true).await;
    let (context, target) = (fixture.context().await, Overtaken(&fixture, AtomicU32::new(0)));
    let progress = dispatch(&fixture.store, fixture.call, &context, fixture.epoch, &target).await.unwrap();
    assert_eq!(
        (progress, fixture.outcomes().await),
        (DispatchOutcome::Progress(CallProgress::Settled), vec![CallOutcome::Unknown])
    );
}

#[tokio::test]
async fn each_capture_of_a_write_has_a_longer_log_to_tell_temporal_of() {
    let fixture = Fixture::new(true).await;
    let latest = async || fixture.store.latest_capture(abide_store::Writer::Call(fixture.call)).await.unwrap();
    assert_eq!(latest().await, None);
    let lease = fixture.capture().await.unwrap();
    let (holder, events) = latest().await.unwrap();
    assert_eq!((&holder, events), (&lease.holder, fixture.store.event_count(fixture.call.run).await.unwrap()));

    fixture.store.release(&lease, &Settlement::Postponed(Duration::ZERO)).await.unwrap();
    eventually("the second capture", async || fixture.capture().await.is_some()).await;
    let (next_holder, next_events) = latest().await.unwrap();
    assert!(next_holder != holder && next_events > events);
}

#[tokio::test]
async fn a_host_that_has_lost_its_run_captures_nothing() {
    let fixture = Fixture::new(true).await;
    fixture.store.retire_host(fixture.host).await.unwrap();
    let successor = fixture.store.new_host().await.unwrap();
    assert!(matches!(fixture.store.claim_run(fixture.call.run, successor).await.unwrap(), Hosting::Here(_)));

    assert!(matches!(fixture.dispatch().await, Err(Error::Fenced)));
    assert_eq!(fixture.server.calls(), 0);
}

#[tokio::test]
async fn another_attempt_waits_out_a_rate_limit_and_then_sends_once() {
    let fixture = Fixture::new(true).await;
    let wait = Duration::from_millis(200);
    let lease = fixture.capture().await.unwrap();
    let began = Instant::now();
    fixture.store.release(&lease, &Settlement::Postponed(wait)).await.unwrap();

    futures::future::try_join_all((0..3).map(|_| fixture.dispatch())).await.unwrap();
    assert!(began.elapsed() >= wait);
    assert_eq!((fixture.server.calls(), fixture.outcomes().await), (1, vec![CallOutcome::Ok]));
    let throttling = fixture.store.call(fixture.call).await.unwrap().throttling;
    assert_eq!((throttling.waits, throttling.total_wait), (1, wait));
}

#[tokio::test]
async fn a_write_that_waits_for_a_rate_limit_cannot_be_captured_and_can_be_cancelled() {
    let fixture = Fixture::new(true).await;
    let lease = fixture.capture().await.unwrap();
    fixture.store.release(&lease, &Settlement::Postponed(Duration::from_secs(600))).await.unwrap();
    assert!(fixture.capture().await.is_none());

    let (dispatched, cancelled) = tokio::join!(fixture.dispatch(), fixture.store.cancel(fixture.call.run, "ada"));
    cancelled.unwrap();
    assert!(matches!(dispatched, Err(Error::Stopped)));
    assert_eq!(fixture.server.calls(), 0);
}

#[tokio::test]
async fn nothing_is_sent_once_the_run_is_cancelled() {
    let fixture = Fixture::new(true).await;
    let lease = fixture.capture().await.unwrap();
    fixture.store.cancel(fixture.call.run, "ada").await.unwrap();
    assert!(!fixture.store.may_send(&lease).await.unwrap());
    fixture.store.release(&lease, &Settlement::NotSent).await.unwrap();

    assert!(matches!(fixture.dispatch().await, Err(Error::Stopped)));
    assert_eq!(fixture.server.calls(), 0);
}

#[tokio::test]
async fn a_pause_holds_no_call_that_has_its_result_or_whose_run_is_cancelled() {
    for cancels in [false, true] {
        let fixture = Fixture::new(true).await;
        let (store, call) = (&fixture.store, fixture.call);
        store.pause(call.run, "ada").await.unwrap();
        assert_eq!(
            fixture.dispatch().await.unwrap(),
            DispatchOutcome::Progress(CallProgress::Gated(store.paused(call.run).await.unwrap().unwrap()))
        );
        if cancels {
            store.cancel(call.run, "ada").await.unwrap();
            assert!(matches!(fixture.dispatch().await, Err(Error::Stopped)));
        } else {
            store.settle(call, &ToolResult::not_run("no")).await.unwrap();
            assert_eq!(fixture.dispatch().await.unwrap(), DispatchOutcome::Progress(CallProgress::Settled));
        }
        assert_eq!(fixture.server.calls(), 0);
    }
}

/// They are read with their call's row, from another row, and from the object store.
#[tokio::test]
async fn arguments_of_any_size_come_back_whole() {
    let mut rng = fastrand::Rng::with_seed(1);
    for length in [100, 100_000, 1_000_000] {
        let arguments = json!({"text": (0..length).map(|_| rng.alphanumeric()).collect::<String>()});
        let fixture = Fixture::calling_with(&arguments, true).await;
        assert!(fixture.store.call(fixture.call).await.unwrap().arguments == arguments, "{length}");
        let events = fixture.store.events(fixture.call.run, 0).await.unwrap();
        assert!(events.last().unwrap().arguments == Some(arguments), "{length}");
    }
}

#[tokio::test]
async fn arguments_that_were_changed_in_the_database_are_not_sent() {
    let fixture = Fixture::calling_with(&json!({"cents": 1}), true).await;
    let change = sqlx::query("UPDATE contents SET zstd = $1 WHERE digest = (SELECT arguments FROM calls)");
    let others = zstd::bulk::compress(br#"{"cents":9}"#, 0).unwrap();
    change.bind(others).execute(&mut fixture.home.database().await).await.unwrap();

    assert!(matches!(fixture.dispatch().await, Err(Error::Corrupt(_))));
    assert_eq!(fixture.server.calls(), 0);
}

#[tokio::test]
async fn a_blanket_approval_does_not_reach_another_server() {
    let mut fixture = Fixture::new(false).await;
    let approval = fixture
        .store
        .inbox("o", &abide_store::InboxQuery { limit: 1, ..Default::default() })
        .await
        .unwrap()
        .waiting
        .approvals
        .remove(0);
    let approve_all = ApprovalDecision { grants_blanket_approval: true, ..approved() };
    fixture.store.decide(&approval, approve_all).await.unwrap();
    let same_server = assess(&fixture.store, &fixture.context().await, &json!({})).await.unwrap();
    assert!(matches!(same_server, GateDecision::Free(PolicySource::BlanketApproval)));

    fixture.tool.server = "till".into();
    let other_server = assess(&fixture.store, &fixture.context().await, &json!({})).await.unwrap();
    assert!(matches!(other_server, GateDecision::Gated(_)));
}

#[tokio::test]
async fn an_approval_is_good_for_one_destination() {
    let mut fixture = Fixture::new(false).await;
    let approval = fixture
        .store
        .inbox("o", &abide_store::InboxQuery { limit: 1, ..Default::default() })
        .await
        .unwrap()
        .waiting
        .approvals
        .remove(0);
    assert_eq!(fixture.dispatch().await.unwrap(), DispatchOutcome::Progress(CallProgress::Gated(approval.id.into())));
    fixture.store.decide(&approval, approved()).await.unwrap();

    fixture.destination = "elsewhere";
    assert!(
        matches!(fixture.dispatch().await.unwrap(), DispatchOutcome::Progress(CallProgress::Gated(again)) if again != approval.id.into())
    );
    assert_eq!(fixture.server.calls(), 0);
}

#[tokio::test]
async fn nothing_is_sent_under_another_login_than_the_one_that_was_judged() {
    let mut fixture = Fixture::new(true).await;
    fixture.server.1 = Digest::of_bytes(b"somebody else");
    assert_eq!((fixture.dispatch().await.unwrap(), fixture.server.calls()), (DispatchOutcome::ToolChanged, 0));
}

#[tokio::test]
async fn a_lease_that_ran_out_while_the_store_was_locked_does_not_make_a_write_unknown() {
    let fixture = Fixture::new(true).await;
    let lease = fixture.capture().await.unwrap();
    let mut database = fixture.home.database().await;
    let is_shared = fixture.home.is_on_postgres();
    let lock = if is_shared { "BEGIN; LOCK TABLE runs IN EXCLUSIVE MODE" } else { "BEGIN IMMEDIATE" };
    let mut lock = sqlx::Connection::begin_with(&mut database, lock).await.unwrap();
    let unlock = async {
        let expired = || sqlx::query("SELECT 1 FROM operations, clock WHERE lease_until < now");
        eventually("the lease's end", async || expired().fetch_optional(&mut *lock).await.unwrap().is_some()).await;
        lock.rollback().await.unwrap();
    };
    // Another attempt is first in line when the store comes back.
    let given_up = ToolResult::not_run("the run was cancelled.");
    let (is_settled, ()) = tokio::join!(fixture.store.settle(fixture.call, &given_up), unlock);
    assert!(!is_settled.unwrap());

    let answer = Settlement::Completed(ToolResult::text(CallOutcome::Ok, "charged"));
    fixture.store.release(&lease, &answer).await.unwrap();
    assert_eq!(fixture.outcomes().await, [CallOutcome::Ok]);
}

#[tokio::test]
async fn a_write_whose_capture_was_lost_in_a_failover_is_not_sent_again() {
    let fixture = Fixture::new(true).await;
    let lease = fixture.capture().await.unwrap();
    sqlx::query("DELETE FROM operations").execute(&mut fixture.home.database().await).await.unwrap();
    let answer = Settlement::Completed(ToolResult::text(CallOutcome::Ok, "charged"));
    assert!(matches!(fixture.store.release(&lease, &answer).await, Err(Error::Stopped)));

    let _ = fixture.dispatch().await;
    assert_eq!(fixture.server.calls(), 0);
    let listed = async |after| fixture.store.operations("o", false, after, 10).await.unwrap();
    let [unknown] = &listed(None).await[..] else { panic!("one write is unknown") };

    // A page goes on after a time and an id, newest first.
    let a_moment = std::time::Duration::from_millis(1);
    let lowest = uuid::Uuid::nil().into();
    let highest = uuid::Uuid::max().into();
    assert_eq!(listed(Some((unknown.captured_at, unknown.id))).await.len(), 0);
    assert_eq!(listed(Some((unknown.captured_at, highest))).await.len(), 1);
    assert_eq!(listed(Some((unknown.captured_at + a_moment, lowest))).await.len(), 1);
    assert_eq!(listed(Some((unknown.captured_at - a_moment, highest))).await.len(), 0);
}
