//! Streams a run: its stored events from a cursor, its state, and its text as it comes.

use std::time::Duration;

use abide_api::{WatchRunRequest, WatchRunResponse, watch_run_response::Update};
use abide_proto::event::{EventKind, View};
use abide_store::{EVENTS_PER_PAGE, RunUpdate};
use futures::{StreamExt, TryStreamExt, future::OptionFuture, stream::BoxStream};
use tonic::Status;

use super::{Api, Result, parse, status};

/// How soon a watcher whose sign-in has ended is cut off.
const CHECK_SIGN_IN_EVERY: Duration = Duration::from_secs(2);

enum WakeReason {
    Update(RunUpdate),
    Outage,
    MayHaveExpired,
    Stopping,
}

pub(super) async fn watch(
    api: Api,
    request: WatchRunRequest,
) -> Result<BoxStream<'static, Result<WatchRunResponse, Status>>> {
    if api.stopping.is_cancelled() {
        return Err(stopped().into());
    }
    let id = api.store.find_run(request.org.as_str(), &request.run).await?;
    let view = request.view.as_deref().map(|view| parse::<View>("view", view)).transpose()?;
    let end = request.before.map_or(u64::MAX, |before| before.saturating_sub(1));
    let after = match request.last {
        Some(last) => request.after.max(api.store.event_count(id).await?.min(end).saturating_sub(last.into())),
        None => request.after,
    };
    let end_user_view = api.end_user_view(id).await?;
    let bearer = api.bearer.clone();
    let updates = async_stream::try_stream! {
        let mut watch = if request.follow { api.store.follow(id) } else { api.store.watch(id) };
        let mut outages = api.temporal.outages();
        let mut store_outages = api.activities.store_outages();
        outages.mark_changed();
        let mut cursor = after;
        let mut last_sent = None;
        let mut token_changes = api.bearer.token().map(|token| api.store.token_changes(token));
        let mut sign_in_checks = api.bearer.sign_in.as_ref().map(|_| tokio::time::interval(CHECK_SIGN_IN_EVERY));
        loop {
            // The state is read first, so that all the events that led to it go out ahead of it.
            let run = api.store.run(id).await.map_err(status)?;
            while cursor < end && let Some(view) = view {
                let page = api.store.events(id, cursor).await.map_err(status)?;
                cursor = page.last().map_or(cursor, |last| last.seq);
                let is_last_page = page.len() < EVENTS_PER_PAGE;
                for event in &page {
                    if let EventKind::AssistantMessage { step, .. } = event.kind {
                        watch.skip_text_through(step);
                    }
                }
                for event in page.into_iter().filter(|event| event.seq <= end && view.shows(event)) {
                    let shown = match &end_user_view {
                        Some(view) => Box::pin(view.event(event)).await.map_err(status)?,
                        None => Some(event),
                    };
                    let Some(event) = shown else { continue };
                    yield Update::Event(event.into());
                }
                if is_last_page {
                    break;
                }
            }
            let ended = run.state.is_final();
            let summary = Some((run.state, run.waiting.clone(), run.stuck.clone()));
            if summary != last_sent {
                last_sent = summary;
                yield Update::Run(api.shown_run(run).into());
            }
            if ended || !request.follow {
                break;
            }
            loop {
                let token_changed = OptionFuture::from(token_changes.as_mut().map(|changes| changes.changed()));
                let sign_in_is_due = OptionFuture::from(sign_in_checks.as_mut().map(|checks| checks.tick()));
                let wake = tokio::select! {
                    biased;
                    Some(()) = token_changed => WakeReason::MayHaveExpired,
                    Some(_) = sign_in_is_due => WakeReason::MayHaveExpired,
                    _ = outages.changed() => WakeReason::Outage,
                    _ = store_outages.changed() => WakeReason::Outage,
                    () = api.stopping.cancelled() => WakeReason::Stopping,
                    update = watch.next() => WakeReason::Update(update),
                };
                match wake {
                    WakeReason::Update(RunUpdate::Changed) => break,
                    WakeReason::Update(RunUpdate::Delta(delta)) => yield Update::Delta(delta.into()),
                    WakeReason::Outage if end_user_view.is_some() => {}
                    WakeReason::Outage => {
                        let outage = outages.borrow().clone().or(store_outages.borrow().clone());
                        yield Update::Outage(outage.unwrap_or_default());
                    }
                    WakeReason::MayHaveExpired => {
                        if api.bearer.has_expired(&api.store).await.map_err(status)? {
                            Err(Status::unauthenticated("the token is no longer in force"))?;
                        }
                    }
                    WakeReason::Stopping => Err(stopped())?,
                }
            }
        }
    };
    Ok(updates
        .map_err(move |status| bearer.shown_error(status))
        .map_ok(|update| WatchRunResponse { update: Some(update) })
        .boxed())
}

/// It has a code of its own, so that a follower does not start again what somebody has just stopped.
fn stopped() -> Status {
    Status::aborted("the worker is stopping")
}
