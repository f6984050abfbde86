//! The activity that follows an answer: capture the change set, wait for its decisions, and carry them out.

use std::collections::BTreeMap;

use abide_proto::{
    contract::Readiness,
    event::EventKind,
    id::RunId,
    message::clip,
    review::{Change, FileDecision, Leaf},
};
use abide_store::StoredChanges;
use abide_workspace::{Error, Handle};

use crate::{Result, Services, context::RunContext, unless_stopped};

/// Any number of attempts may have come before, and stopped anywhere.
pub(crate) async fn run(services: &Services, run: RunId) -> Result<Readiness<()>> {
    let store = &services.store;
    loop {
        let set = store.change_set(run).await?;
        if set.as_ref().is_some_and(|set| set.reconciled) {
            return Ok(Readiness::Ready(()));
        } else if let Some(pause) = store.paused(run).await? {
            return Ok(Readiness::Waiting(pause));
        } else if let Some(open) = set.as_ref().filter(|set| !set.is_decided()) {
            if store.await_review(run, &[]).await? {
                return Ok(Readiness::Waiting(open.id.into()));
            }
            continue;
        }
        let context = services.contexts.get(run).await?;
        let guest = services.admit(&context).await?;
        let workspace = unless_stopped(store, run, services.workspace(&context, false)).await?;
        if let Some(set) = set {
            reconcile(services, &context, &workspace, set).await?;
            continue;
        }
        let changes = workspace.final_changes().await?;
        if changes.is_empty() {
            return Ok(Readiness::Ready(()));
        }
        let approved_by = match () {
            () if context.pin.approve_all => Some("--approve-all"),
            () => (!context.pin.workspace().reviews()).then_some("`review: false`"),
        };
        store.capture_changes(run, guest.tenure, &changes, approved_by).await?;
    }
}

async fn reconcile(services: &Services, context: &RunContext, workspace: &Handle, set: StoredChanges) -> Result<()> {
    let (store, run) = (&services.store, context.run);
    let decided = |decision| {
        set.changes
            .files
            .iter()
            .filter(|change| set.decision(&change.path) == Some(decision))
            .cloned()
            .collect::<Vec<Change>>()
    };
    let (approved, rejected) = (decided(FileDecision::Approved).len() as u32, decided(FileDecision::Rejected));
    let mut events = vec![EventKind::Reconciled { approved, restored: rejected.len() as u32 }];
    let withheld =
        decided(FileDecision::Approved).into_iter().filter(|change| matches!(change.after, Some(Leaf::Secret { .. })));
    let left_out: Vec<_> = withheld.map(|change| change.path).chain(set.changes.secrets.clone()).take(20).collect();
    let conflicts = workspace.take_back(rejected).await?;
    if !conflicts.is_empty() {
        return Ok(store.await_review(run, &conflicts).await.map(drop)?);
    }
    match workspace.settle().await {
        // The user's own folder may have grown since. Its next run takes a baseline anew.
        Err(Error::Failed(_)) if context.pin.setting.repositories().next().is_none() => {}
        other => other?,
    }
    for (name, source) in
        context.pin.setting.repositories().filter(|_| approved > 0 && context.pin.workspace().write_back)
    {
        let (branch, task) = (format!("abide/{run}"), store.message_of(run).await?.0);
        let subject: String =
            task.trim().lines().next().unwrap_or_default().chars().filter(|c| !c.is_control()).take(72).collect();
        let message = format!("{subject}\n\nBy the agent {}, in run {run}.\n", context.pin.agent.slug);
        let time = store.run(run).await?.created_at.as_second();
        let push = async { Ok(workspace.push(name.into(), source.clone(), branch.clone(), message, time).await?) };
        let commit = unless_stopped(store, run, push).await?;
        events.extend(commit.map(|commit| EventKind::Pushed {
            url: source.url.clone(),
            branch,
            commit,
            left_out: left_out.clone(),
        }));
    }
    Ok(store.record_reconciled(run, events, notice(&set)).await?)
}

/// The model would otherwise take its edits to be there.
fn notice(set: &StoredChanges) -> Option<String> {
    let mut paths = BTreeMap::<_, Vec<&str>>::new();
    for (path, ruling) in set.rulings.iter().filter(|(_, ruling)| ruling.decision != FileDecision::Approved) {
        paths.entry((ruling.decision, &ruling.comment)).or_default().push(path);
    }
    let line = |((decision, comment), paths): ((_, &Option<String>), Vec<&str>)| {
        let fate = if decision == FileDecision::Kept { "changed by hand instead" } else { "taken back" };
        let comment = comment.as_ref().map(|comment| format!(" They said: {comment}")).unwrap_or_default();
        format!("\nRejected, and {fate}: {}.{comment}", clip(paths.join(", "), 4000))
    };
    let lines: String = paths.into_iter().map(line).collect();
    (!lines.is_empty()).then(|| format!("[abide] A person has reviewed your edits.{lines}"))
}
