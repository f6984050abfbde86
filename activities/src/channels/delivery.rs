//! The activity that sends an answer to a channel's sender, or a message that was queued.

use std::{sync::Arc, time::Duration};

use abide_channel::{OUTSIDE_WINDOW, Unsent, pieces};
use abide_dispatch::insist;
use abide_proto::{
    channel::{Content, SendOutcome},
    id::DeliveryId,
};
use abide_store::{Parcel, Progress, RENEW_EVERY, Store, Turn};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::sending::{is_in_time, line};
use crate::{Interruption, Result};

const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(crate) async fn run(store: Store, id: DeliveryId) -> Result<()> {
    loop {
        let parcel: Arc<Parcel> = match store.next_turn(id).await? {
            Turn::Now(parcel) => parcel.into(),
            Turn::After(after) => return Err(Interruption::Retry { label: "NOT_YET", after }),
            Turn::Over => return Ok(()),
        };
        let rest = match &parcel.content {
            Content::Text(text) => pieces(text).into_iter().skip(parcel.pieces_sent).map(Content::Text).collect(),
            template => vec![template.clone()],
        };
        let way = match rest.first() {
            Some(piece) => way(&store, &parcel, piece).await?.map(|line| (line, piece)),
            None => Err("there is no text to send".into()),
        };
        if !store.hold_parcel(&parcel).await? {
            continue;
        }
        let _renewals = AbortOnDropHandle::new(tokio::spawn(renew(store.clone(), parcel.clone())));
        let sent = match way {
            Ok((line, piece)) => line.send(&parcel.address, piece, parcel.run).await,
            Err(why) => Err(Unsent::Refused(why)),
        };
        let progress = match sent {
            Ok(()) if rest.len() > 1 => Progress::Partly,
            Ok(()) => Progress::Ended(SendOutcome::Accepted, None),
            Err(Unsent::Deferred(why, asked)) => {
                let own = Duration::from_secs(1 << parcel.refusals.min(16)).min(LONGEST_WAIT);
                Progress::Deferred(why, asked.unwrap_or_default().max(own))
            }
            Err(Unsent::Refused(why)) => Progress::Ended(SendOutcome::Refused, Some(why)),
            Err(Unsent::Lost(why)) => Progress::Ended(SendOutcome::Unknown, Some(why)),
        };
        if let Progress::Ended(outcome, Some(why)) = &progress {
            tracing::warn!(run = %parcel.run, channel = parcel.address.channel, %outcome, why, "a message is not known to be sent");
        }
        insist(&store, || store.release_parcel(&parcel, &progress)).await?;
    }
}

/// The channel may have changed since the message was written. The inner error says why it cannot go.
async fn way(store: &Store, parcel: &Parcel, piece: &Content) -> Result<Result<abide_channel::Line, String>> {
    let Parcel { org, address, is_answer, .. } = parcel;
    let channel = store.channel(org, &address.channel).await?;
    match channel.filter(|channel| if *is_answer { channel.spec.enabled } else { channel.spec.lets_send(org, None) }) {
        _ if let Some(why) = parcel.lapsed => Ok(Err(why.into())),
        None => Ok(Err("its channel is gone, or switched off".into())),
        Some(channel) if !is_in_time(store, &channel, &address.recipient, piece).await? => {
            Ok(Err(OUTSIDE_WINDOW.into()))
        }
        Some(channel) => line(store, &channel).await,
    }
}

async fn renew(store: Store, parcel: Arc<Parcel>) {
    loop {
        sleep(RENEW_EVERY).await;
        if let Err(error) = store.renew_parcel(&parcel).await {
            tracing::warn!(%error, "cannot renew the lease on a message");
        }
    }
}
