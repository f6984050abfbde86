//! The order of people's decisions and the stops of their tasks, at moments that a test of the whole binary cannot aim at.

use abide_contract::{LaneMode, Lanes, TaskPosition, TaskStep, UnixMillis};
use abide_proto::{
    actor::Actor,
    control_flow::NodeRange,
    event::EventKind,
    harness::HarnessPermission,
    id::{CallId, Digest, RunId},
    question::{Action, Answer, Question, Request},
    run::{Approval, CallOutcome, PolicySource},
    tool::ToolResult,
};
use abide_rules::{
    approval::{ApprovalDecision, ApprovalRequest},
    plan::{Frozen, RunSpec},
    tasks::TaskState,
};
use abide_store::{
    Error, NewRun, OutboxMessage, Parent, QueueRows, RunLinks, SaveOutcome, Store, TaskChange, TaskSave,
};
use abide_store_tests::{TestHome, approved};
use serde_json::{Value, json};

const RACE: LaneMode = LaneMode::Branches { compete: true };

/// A store in which the test saves tasks as a workflow's activities do.
struct Fixture {
    store: Store,
    home: TestHome,
}

impl Fixture {
    async fn new() -> Self {
        let home = TestHome::new().await;
        Self { store: home.store().await, home }
    }

    async fn run(&self, parent: Option<Parent>) -> RunId {
        let document = Frozen {
            slug: "flow".into(),
            version: 1,
            origin: "/".into(),
            package: None,
            plugin: None,
            spec: Default::default(),
        };
        let new_run = NewRun::plain("o", RunSpec::of(document), "{}", "ada");
        self.store.create_run(new_run, RunLinks { parent, ..RunLinks::default() }).await.unwrap()
    }

    /// Creates a run, as the child of `starter` if there is one. Returns its root task, which runs lanes.
    async fn root(&self, starter: Option<&TaskStep>, spread: LaneMode) -> TaskStep {
        let parent = starter.map(|step| Parent {
            run: step.run,
            key: "child".into(),
            task: Some((step.task, "start".into())),
            is_sub_agent: false,
        });
        let run = self.run(parent).await;
        self.set_kind(run, "workflow").await;
        let root = TaskStep { run, task: run.root_task(), node: 0, place: None, round: 1, report: None };
        self.save(&root, TaskState::Open, with_lanes(spread, None)).await;
        root
    }

    async fn set_kind(&self, run: RunId, kind: &str) {
        let update = sqlx::query("UPDATE runs SET kind = $2 WHERE id = $1").bind(run.to_string()).bind(kind);
        update.execute(&mut self.home.database().await).await.unwrap();
    }

    async fn begin(&self, parent: &TaskStep, lane: u32, ordinal: u32, checkpoint: Value) -> TaskStep {
        let place = TaskPosition { parent: parent.task, round: 0, lane, ordinal, after: None };
        let step = TaskStep { task: parent.task.child(0, lane, ordinal), place: Some(place), ..*parent };
        self.save(&step, TaskState::Open, checkpoint).await;
        step
    }

    async fn save(&self, step: &TaskStep, state: TaskState, checkpoint: Value) {
        let revision = self.store.task_row(step.run, step.task).await.unwrap().revision;
        let change = TaskChange {
            name: step.place.map_or("root".into(), |place| format!("lane {}", place.lane)),
            state,
            round: u32::from(!checkpoint["lanes"].is_null()),
            checkpoint: checkpoint.to_string(),
            ..TaskChange::default()
        };
        assert!(self.store.save_task(step, revision, change).await.unwrap() == SaveOutcome::Done);
    }

    /// Ends the task as if that had been long ago, so that no decision in it counts as recent.
    async fn end(&self, step: &TaskStep, state: TaskState) {
        let mut checkpoint: Value = self.store.task_row(step.run, step.task).await.unwrap().record.parse().unwrap();
        checkpoint["ended_at"] = 1.into();
        self.save(step, state, checkpoint).await;
    }

    async fn is_delayed(&self, step: &TaskStep) -> bool {
        self.store.stop_other_lanes(step).await.unwrap().is_some()
    }

    async fn ask(&self, step: &TaskStep) -> Question {
        let request = Request::Form { message: "Pay?".into(), schema: json!({}) };
        let id = self.store.ask_for_task(step, "ask", &request, &Default::default()).await.unwrap().unwrap();
        self.store.find_question("o", &id.to_string()).await.unwrap()
    }

    async fn answer(&self, question: &Question) -> Result<(), Error> {
        self.store.answer(question, &Action::Accept.into(), "ada").await
    }

    async fn gate(&self, step: &TaskStep) -> (CallId, Approval) {
        self.gate_tool(step, ("shop", "charge")).await
    }

    async fn gate_tool(&self, step: &TaskStep, name: (&str, &str)) -> (CallId, Approval) {
        let call = self.store.open_call(step, name, &json!({}), false).await.unwrap().unwrap();
        let request = ApprovalRequest {
            binding: Digest::of_bytes(b""),
            fingerprint: Digest::of_bytes(b""),
            source: PolicySource::Pinned,
            message: "Charge?".into(),
            rules: Vec::new(),
        };
        let id = self.store.ask(call, &request).await.unwrap().unwrap();
        (call, self.store.find_approval("o", &id.to_string()).await.unwrap())
    }

    async fn approve(&self, approval: &Approval) -> Result<(), Error> {
        self.store.decide(approval, approved()).await.map(drop)
    }
}

fn with_lanes(spread: LaneMode, deadline: Option<UnixMillis>) -> Value {
    json!({"lanes": Lanes { round: 0, list: NodeRange { first: 1, len: 3 }, spread, not_before: None, deadline }})
}

#[track_caller]
fn assert_refused(result: Result<(), Error>, stands: &str) {
    assert!(matches!(&result, Err(Error::Refused(why)) if why.contains(stands)), "{result:?}");
}

#[tokio::test]
async fn a_question_of_an_earlier_version_keeps_the_approvers_in_its_form() {
    let fixture = Fixture::new().await;
    let store = &fixture.store;
    let asker = fixture.begin(&fixture.root(None, LaneMode::Once).await, 0, 0, json!({})).await;
    let request = Request::Form { message: "Pay?".into(), schema: json!({"x-approvers": ["grace"]}) };
    let id = store.ask_for_task(&asker, "task ask", &request, &Default::default()).await.unwrap().unwrap().to_string();
    let migration = include_str!("../../activities/store/migrations/0023_approvers.sql");
    let fill = migration.split(";\n").find(|statement| statement.contains("INSERT")).unwrap();
    sqlx::query(fill).execute(&mut fixture.home.database().await).await.unwrap();

    let question = store.find_question("o", &id).await.unwrap();
    let answer = Answer { action: Action::Accept, content: Some(json!({"outcome": "approve"})) };
    let answer_as = async |name| store.answer_as_approver(&question, &answer, &Actor::staff(name), String::new()).await;
    assert!(matches!(answer_as("ada").await, Err(Error::Denied(_))));
    store.review_due_tallies().await.unwrap();
    let progress = store.find_question("o", &id).await.unwrap().progress.unwrap();
    assert_eq!(progress.to_string(), "needs 1 approval from grace");
    answer_as("grace").await.unwrap();
    assert_eq!(store.answer_to(question.id).await.unwrap().as_ref(), Some(&answer));
}

#[tokio::test]
async fn an_earlier_answer_in_a_child_run_wins_the_race_however_long_it_takes_to_get_there() {
    let fixture = Fixture::new().await;
    let race = fixture.root(None, RACE).await;
    let starter = fixture.begin(&race, 0, 0, json!({})).await;
    let rival = fixture.begin(&race, 1, 0, json!({})).await;
    let child = fixture.root(Some(&starter), LaneMode::Once).await;
    let asker = fixture.begin(&child, 0, 0, json!({})).await;
    fixture.answer(&fixture.ask(&asker).await).await.unwrap();

    fixture.end(&rival, TaskState::Completed).await;
    assert!(fixture.is_delayed(&rival).await);
    for task in [&asker, &child, &starter] {
        fixture.end(task, TaskState::Completed).await;
        assert!(fixture.is_delayed(&rival).await);
    }
    assert!(!fixture.is_delayed(&starter).await);
}

#[tokio::test]
async fn a_branch_that_goes_on_after_its_answer_is_stopped_and_cannot_be_answered_again() {
    let fixture = Fixture::new().await;
    let race = fixture.root(None, RACE).await;
    let branch = fixture.begin(&race, 0, 0, with_lanes(LaneMode::Once, None)).await;
    let rival = fixture.begin(&race, 1, 0, json!({})).await;
    let first = fixture.begin(&branch, 0, 0, json!({})).await;
    fixture.answer(&fixture.ask(&first).await).await.unwrap();
    fixture.end(&first, TaskState::Completed).await;
    fixture.end(&rival, TaskState::Completed).await;
    assert!(fixture.is_delayed(&rival).await);

    let second = fixture.begin(&branch, 0, 1, json!({})).await;
    let question = fixture.ask(&second).await;
    assert_refused(fixture.answer(&question).await, "`lane 1` ended");
    assert!(fixture.store.answer_to(question.id).await.unwrap().is_none());
    assert!(!fixture.is_delayed(&rival).await);
}

#[tokio::test]
async fn a_failed_branch_waits_for_an_approved_call_and_later_approvals_are_refused() {
    let fixture = Fixture::new().await;
    let fork = fixture.root(None, LaneMode::Branches { compete: false }).await;
    let early = fixture.begin(&fork, 0, 0, json!({})).await;
    let late = fixture.begin(&fork, 1, 0, json!({})).await;
    let failing = fixture.begin(&fork, 2, 0, json!({})).await;
    let (call, early_approval) = fixture.gate(&early).await;
    let (_, late_approval) = fixture.gate(&late).await;
    fixture.approve(&early_approval).await.unwrap();

    fixture.end(&failing, TaskState::Failed).await;
    assert!(fixture.is_delayed(&failing).await);
    assert_refused(fixture.approve(&late_approval).await, "`lane 2` ended");
    let for_all = ApprovalDecision { grants_blanket_approval: true, ..approved() };
    fixture.store.decide(&early_approval, for_all).await.unwrap();

    fixture.store.settle(call, &ToolResult::text(CallOutcome::Ok, "charged")).await.unwrap();
    assert!(fixture.is_delayed(&failing).await);
    fixture.end(&early, TaskState::Completed).await;
    // If the blanket approval had reached the late call, that would delay the stop now.
    assert!(!fixture.is_delayed(&failing).await);
}

#[tokio::test]
async fn of_two_answers_that_could_each_win_a_race_the_second_is_refused() {
    let fixture = Fixture::new().await;
    let race = fixture.root(None, RACE).await;
    let first = fixture.begin(&race, 0, 0, json!({})).await;
    let second = fixture.begin(&race, 1, 0, json!({})).await;
    let question = fixture.ask(&second).await;
    fixture.answer(&fixture.ask(&first).await).await.unwrap();
    assert_refused(fixture.answer(&question).await, "ada has decided first");

    fixture.end(&first, TaskState::Failed).await;
    fixture.answer(&question).await.unwrap();
}

#[tokio::test]
async fn a_deadline_in_a_parent_run_waits_for_an_earlier_approval_and_refuses_a_later_one() {
    let fixture = Fixture::new().await;
    let outer = fixture.root(None, LaneMode::Once).await;
    let starter = fixture.begin(&outer, 0, 0, json!({})).await;
    let child = fixture.root(Some(&starter), LaneMode::Branches { compete: false }).await;
    let early = fixture.begin(&child, 0, 0, json!({})).await;
    let late = fixture.begin(&child, 1, 0, json!({})).await;
    let (_, early_approval) = fixture.gate(&early).await;
    let (_, late_approval) = fixture.gate(&late).await;
    assert!(!fixture.store.has_unfinished_decision(&outer, 0).await.unwrap());

    // A timeout that was about to be saved has to look again.
    let revision = fixture.store.task_row(outer.run, outer.task).await.unwrap().revision;
    fixture.approve(&early_approval).await.unwrap();
    let timeout = TaskChange { state: TaskState::Failed, stops: true, ..TaskChange::default() };
    assert!(fixture.store.save_task(&outer, revision, timeout).await.unwrap() == SaveOutcome::Stale);

    fixture.save(&outer, TaskState::Open, with_lanes(LaneMode::Once, Some(1000))).await;
    assert_refused(fixture.approve(&late_approval).await, "the time of `root` ran out");
    assert!(fixture.store.has_unfinished_decision(&outer, UnixMillis::MAX).await.unwrap());
    fixture.end(&early, TaskState::Completed).await;
    assert!(fixture.store.has_unfinished_decision(&outer, 0).await.unwrap());
    assert!(!fixture.store.has_unfinished_decision(&outer, 1).await.unwrap());
}

#[tokio::test]
async fn a_stop_waits_until_a_harness_has_used_its_permission() {
    let fixture = Fixture::new().await;
    let outer = fixture.root(None, LaneMode::Once).await;
    let starter = fixture.begin(&outer, 0, 0, json!({})).await;
    // The child's tasks serve to add steps to it, and end without delaying anything themselves.
    let child = fixture.root(Some(&starter), LaneMode::Once).await;
    fixture.set_kind(child.run, "agent").await;
    let first_step = fixture.begin(&child, 0, 0, json!({})).await;
    let (call, approval) = fixture.gate_tool(&first_step, ("", &HarnessPermission::Execute.to_string())).await;
    fixture.save(&first_step, TaskState::Cancelled, json!({})).await;
    let is_pending = async || fixture.store.has_unfinished_decision(&outer, UnixMillis::MAX).await.unwrap();

    assert!(!is_pending().await);
    fixture.approve(&approval).await.unwrap();
    assert!(is_pending().await);
    fixture.store.settle(call, &ToolResult::text(CallOutcome::Ok, "Allowed.")).await.unwrap();
    assert!(is_pending().await);
    fixture.gate(&fixture.begin(&child, 0, 1, json!({})).await).await;
    assert!(!is_pending().await);
    assert!(fixture.store.has_unfinished_decision(&outer, 0).await.unwrap());
}

#[tokio::test]
async fn a_stop_does_not_wait_for_an_approved_sub_agent_or_for_a_call_that_goes_on_waiting() {
    let fixture = Fixture::new().await;
    let outer = fixture.root(None, LaneMode::Once).await;
    let starter = fixture.begin(&outer, 0, 0, json!({})).await;
    let agent = fixture.root(Some(&starter), LaneMode::Once).await;
    fixture.set_kind(agent.run, "agent").await;
    let approve_call = async |ordinal, tool| {
        let step = fixture.begin(&agent, 0, ordinal, json!({})).await;
        let (call, approval) = fixture.gate_tool(&step, ("", tool)).await;
        fixture.save(&step, TaskState::Cancelled, json!({})).await;
        fixture.approve(&approval).await.unwrap();
        call
    };
    let is_pending = async || fixture.store.has_unfinished_decision(&outer, UnixMillis::MAX).await.unwrap();

    let call = approve_call(0, "task").await;
    assert!(is_pending().await);
    fixture.run(Some(Parent { run: agent.run, key: call.child_key(), task: None, is_sub_agent: true })).await;
    assert!(!is_pending().await);

    // An old approval still counts until a worker has waited for it.
    approve_call(1, "session_wait").await;
    sqlx::query("UPDATE approvals SET decided_at = 1").execute(&mut fixture.home.database().await).await.unwrap();
    assert!(is_pending().await);
    let mut extended_long_ago = with_lanes(LaneMode::Once, None);
    extended_long_ago["first_extended_at"] = 2.into();
    fixture.save(&outer, TaskState::Open, extended_long_ago).await;
    assert!(!is_pending().await);
}

#[tokio::test]
async fn a_batch_of_tasks_is_saved_whole_or_not_at_all() {
    let fixture = Fixture::new().await;
    let store = &fixture.store;
    let root = fixture.root(None, LaneMode::Once).await;
    let run = root.run;
    let completed = |round, ordinal| {
        let place = TaskPosition { parent: root.task, round, lane: 0, ordinal, after: None };
        let change = TaskChange {
            state: TaskState::Completed,
            checkpoint: "{}".into(),
            events: vec![EventKind::Warning { message: "saved".into() }],
            ..TaskChange::default()
        };
        let step = TaskStep { task: root.task.child(round, 0, ordinal), place: Some(place), ..root };
        TaskSave { step, revision: 0, change }
    };
    let save_with = async |second| store.save_tasks(run, vec![completed(0, 1), second]).await;
    assert!(store.save_tasks(run, vec![completed(0, 0)]).await.unwrap() == SaveOutcome::Done);

    // Another attempt has saved the second task, its parent is in another round, or another branch has exported.
    assert!(save_with(completed(0, 0)).await.unwrap() == SaveOutcome::Stale);
    assert!(save_with(completed(1, 0)).await.unwrap() == SaveOutcome::Unwanted);
    let mut export = completed(0, 2);
    export.change.context = Some((Some(Digest::of_bytes(b"read")), Digest::of_bytes(b"exported")));
    assert!(save_with(export).await.unwrap() == SaveOutcome::Stale);
    store.pause(run, "ada").await.unwrap();
    assert!(save_with(completed(0, 2)).await.unwrap() == SaveOutcome::Stale);
    store.resume(run, "ada").await.unwrap();
    assert_eq!(store.task_row(run, completed(0, 1).step.task).await.unwrap().revision, 0);

    let logged = store.event_count(run).await.unwrap();
    assert!(save_with(completed(0, 2)).await.unwrap() == SaveOutcome::Done);
    assert_eq!(store.event_count(run).await.unwrap(), logged + 2);
}

#[tokio::test]
async fn racing_batches_of_two_runs_with_the_same_values_in_opposite_orders_are_both_saved() {
    let fixture = Fixture::new().await;
    let batch_of = async |values: Vec<Value>| {
        let root = fixture.root(None, LaneMode::Once).await;
        let place = TaskPosition { parent: root.task, round: 0, lane: 0, ordinal: 0, after: None };
        let step = TaskStep { task: root.task.child(0, 0, 0), place: Some(place), ..root };
        let change = TaskChange { checkpoint: "{}".into(), values, ..TaskChange::default() };
        (root.run, vec![TaskSave { step, revision: 0, change }])
    };
    let (first_run, first) = batch_of((0..200).map(Value::from).collect()).await;
    let (second_run, second) = batch_of((0..200).rev().map(Value::from).collect()).await;

    let store = &fixture.store;
    let outcomes = tokio::try_join!(store.save_tasks(first_run, first), store.save_tasks(second_run, second));
    assert!(outcomes.unwrap() == (SaveOutcome::Done, SaveOutcome::Done));
}

#[tokio::test]
async fn the_workflow_hears_of_an_open_approval_that_another_replaces() {
    let fixture = Fixture::new().await;
    let root = fixture.root(None, LaneMode::Once).await;
    let (call, first) = fixture.gate(&fixture.begin(&root, 0, 0, json!({})).await).await;
    let start = fixture.store.take_outgoing(QueueRows::Untried, 1, std::time::Duration::ZERO).await.unwrap();
    fixture.store.delivered(&start[0]).await.unwrap();

    let request = ApprovalRequest {
        binding: Digest::of_bytes(b"another"),
        fingerprint: Digest::of_bytes(b""),
        source: PolicySource::Pinned,
        message: "Charge again?".into(),
        rules: Vec::new(),
    };
    assert_ne!(fixture.store.ask(call, &request).await.unwrap(), Some(first.id));
    let posted = fixture.store.take_outgoing(QueueRows::Untried, 1, std::time::Duration::ZERO).await.unwrap();
    assert_eq!(posted[0].message, OutboxMessage::Decided(first.id.into()));
}
