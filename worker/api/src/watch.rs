//! Streams a run: its stored events from a cursor, its state, and its text as it comes.

use std::time::{Duration, Instant};

use abide_api::{WatchRunRequest, WatchRunResponse, watch_run_response::Update};
use abide_proto::event::View;
use abide_store::{EVENTS_A_PAGE, Pulse};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tonic::Status;

use super::{Api, Result, parse, status};

/// How soon a watcher whose token has been revoked is cut off.
const CHECK_EVERY: Duration = Duration::from_secs(2);

enum Wake {
    Pulse(Pulse),
    Outage,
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
    let updates = async_stream::try_stream! {
        let (mut watch, mut outages) = (api.store.watch(id), api.temporal.outages());
        let mut troubles = api.activities.store_trouble();
        outages.mark_changed();
        let (mut cursor, mut last_told, mut checked_at) = (after, None, Instant::now());
        loop {
            if checked_at.elapsed() > CHECK_EVERY {
                checked_at = Instant::now();
                if api.bearer.has_lapsed(&api.store).await.map_err(status)? {
                    Err(Status::unauthenticated("the token is no longer in force"))?;
                }
            }
            // The state is read first, so that all the events that led to it go out ahead of it.
            let run = api.store.run(id).await.map_err(status)?;
            while let Some(view) = view.filter(|_| cursor < end) {
                let page = api.store.events(id, cursor).await.map_err(status)?;
                cursor = page.last().map_or(cursor, |last| last.seq);
                for event in page.iter().filter(|event| event.seq <= end && view.shows(event)) {
                    yield Update::EventJson(serde_json::to_string(event).expect("events serialise"));
                }
                if page.len() < EVENTS_A_PAGE {
                    break;
                }
            }
            let ended = run.state.is_final();
            let standing = Some((run.state, run.waiting.clone(), run.stuck.clone()));
            if standing != last_told {
                last_told = standing;
                yield Update::Run(run.into());
            }
            if ended || !request.follow {
                break;
            }
            loop {
                let wake = tokio::select! {
                    pulse = watch.next() => Wake::Pulse(pulse),
                    _ = outages.changed() => Wake::Outage,
                    _ = troubles.changed() => Wake::Outage,
                    () = api.stopping.cancelled() => Wake::Stopping,
                };
                match wake {
                    Wake::Pulse(Pulse::Changed) => break,
                    Wake::Pulse(Pulse::Delta(delta)) => yield Update::Delta(delta.into()),
                    Wake::Outage => {
                        let outage = outages.borrow().clone().or(troubles.borrow().clone());
                        yield Update::Outage(outage.unwrap_or_default());
                    }
                    Wake::Stopping => Err(stopped())?,
                }
            }
        }
    };
    Ok(updates.map_ok(|update| WatchRunResponse { update: Some(update) }).boxed())
}

/// It has a code of its own, so that a follower does not start again what somebody has just stopped.
fn stopped() -> Status {
    Status::aborted("the worker is stopping")
}
