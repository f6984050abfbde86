//! The activity that sends an answer to a channel's sender, or a message that was queued.

use std::sync::Arc;

use abide_channel::{Line, OUTSIDE_WINDOW, Unsent, pieces};
use abide_dispatch::insist;
use abide_proto::{
    channel::{Address, Content, SendOutcome, retry_delay},
    id::DeliveryId,
};
use abide_rules::{deliveries::Progress, lease::RENEW_EVERY};
use abide_store::{Channel, PendingMessage, Store, Turn};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{
    recipients::current_address,
    sending::{is_in_time, line},
};
use crate::{Interruption, Result};

pub(crate) async fn run(store: Store, id: DeliveryId) -> Result<()> {
    loop {
        let parcel: Arc<PendingMessage> = match store.next_turn(id).await? {
            Turn::Now(parcel) => parcel.into(),
            Turn::After(after) => return Err(Interruption::Retry { label: "NOT_YET", after }),
            Turn::Over => return Ok(()),
        };
        let rest = match &parcel.content {
            Content::Text(text) => pieces(text).into_iter().skip(parcel.pieces_sent).map(Content::Text).collect(),
            template => vec![template.clone()],
        };
        let way = match rest.first() {
            Some(piece) => way(&store, &parcel, piece).await?.map(|(line, to)| (line, to, piece)),
            None => Err(Unsent::Refused("there is no text to send".into())),
        };
        if !store.hold_parcel(&parcel).await? {
            continue;
        }
        let _renewals = AbortOnDropHandle::new(tokio::spawn(renew(store.clone(), parcel.clone())));
        let sent = match way {
            Ok((line, to, piece)) => line.send(&to, piece, parcel.run).await,
            Err(unsent) => Err(unsent),
        };
        let provider_id = sent.as_ref().ok().cloned().flatten();
        let progress = match sent {
            Ok(_) if rest.len() > 1 => Progress::Partly,
            Ok(_) => Progress::Ended(SendOutcome::Accepted, None),
            Err(Unsent::Deferred(why, asked)) => {
                tracing::warn!(run = %parcel.run, channel = parcel.address.channel, why, "a message is queued");
                Progress::Deferred(why, asked.unwrap_or_default().max(retry_delay(parcel.refusals)))
            }
            Err(Unsent::Refused(why)) => Progress::Ended(SendOutcome::Refused, Some(why)),
            Err(Unsent::Lost(why)) => Progress::Ended(SendOutcome::Unknown, Some(why)),
        };
        if let Progress::Ended(outcome, Some(why)) = &progress {
            tracing::warn!(run = %parcel.run, channel = parcel.address.channel, %outcome, why, "a message is not known to be sent");
        }
        let accepted = provider_id.as_deref().zip(rest.first());
        insist(&store, || store.release_parcel(&parcel, &progress, accepted)).await?;
    }
}

/// Returns the line and the address to send to. The channel and the recipient may have changed since the message was written.
async fn way(store: &Store, parcel: &PendingMessage, piece: &Content) -> Result<Result<(Line, Address), Unsent>> {
    let PendingMessage { org, address, is_answer, .. } = parcel;
    if let Some(why) = parcel.lapsed {
        return Ok(Err(Unsent::Refused(why.into())));
    }
    let is_open = |channel: &Channel| if *is_answer { channel.spec.enabled } else { channel.spec.lets_send(org, None) };
    let Some(channel) = store.channel(org, &address.channel).await?.filter(is_open) else {
        return Ok(Err(Unsent::Refused("its channel is gone, or switched off".into())));
    };
    let caller = store.caller(store.run(parcel.run).await?.session).await?;
    let recipient = match current_address(store, &channel, &caller, &address.recipient).await? {
        Ok(recipient) => recipient,
        Err(why) => return Ok(Err(Unsent::Refused(why))),
    };
    if !is_in_time(store, &channel, &address.recipient, piece).await?
        && !is_in_time(store, &channel, &recipient, piece).await?
    {
        return Ok(Err(Unsent::Refused(OUTSIDE_WINDOW.into())));
    }
    Ok(match line(store, &channel).await? {
        Ok(line) => Ok((line, Address { recipient, ..address.clone() })),
        Err(why) => Err(Unsent::Deferred(why, None)),
    })
}

async fn renew(store: Store, parcel: Arc<PendingMessage>) {
    loop {
        sleep(RENEW_EVERY).await;
        if let Err(error) = store.renew_parcel(&parcel).await {
            tracing::warn!(%error, "cannot renew the lease on a message");
        }
    }
}
