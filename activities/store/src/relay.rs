//! Carries pulses between the workers on one PostgreSQL, by `NOTIFY`. One that is lost only makes a watcher late.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use abide_proto::{event::Delta, id::RunId};
use sqlx::{PgPool, postgres::PgListener};
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::{Pulse, from_json, live::Hub, to_json};

const CHANNEL: &str = "abide";
/// A payload may have 8,000 bytes, and a character takes up to 6 in JSON.
const PIECE_CHARS: usize = 1000;
const BACKLOG: usize = 4096;
/// Each batch is one transaction, and PostgreSQL commits those that notify one at a time.
const PAUSE: Duration = Duration::from_millis(10);

/// Its sender, its place in the batch since equal ones would be folded, and what it says.
type Message = (Uuid, usize, RunId, Pulse);

pub(crate) fn start(pool: PgPool) -> Arc<Hub> {
    let ((sender, pulses), me) = (mpsc::channel(BACKLOG), Uuid::new_v4());
    let hub = Arc::new(Hub::relaying(sender));
    tokio::spawn(send(pool.clone(), me, pulses));
    tokio::spawn(receive(pool, me, Arc::downgrade(&hub)));
    hub
}

async fn send(pool: PgPool, me: Uuid, mut pulses: mpsc::Receiver<(RunId, Pulse)>) {
    let mut batch = Vec::new();
    while pulses.recv_many(&mut batch, BACKLOG).await > 0 {
        let messages =
            batch.drain(..).flat_map(|(run, pulse)| pieces(pulse).into_iter().map(move |piece| (run, piece)));
        let payloads: Vec<_> =
            messages.enumerate().map(|(place, (run, pulse))| to_json(&(me, place, run, pulse))).collect();
        let notify = sqlx::query("SELECT pg_notify($1, payload) FROM unnest($2::text[]) AS payload");
        let _ = notify.bind(CHANNEL).bind(payloads).execute(&pool).await;
        tokio::time::sleep(PAUSE).await;
    }
}

fn pieces(pulse: Pulse) -> Vec<Pulse> {
    let Pulse::Delta(Delta::Text { step, text }) = pulse else { return vec![pulse] };
    let chars: Vec<_> = text.chars().collect();
    chars.chunks(PIECE_CHARS).map(|piece| Pulse::Delta(Delta::Text { step, text: piece.iter().collect() })).collect()
}

async fn receive(pool: PgPool, me: Uuid, hub: Weak<Hub>) {
    while hub.strong_count() > 0 {
        if let Ok(mut listener) = PgListener::connect_with(&pool).await
            && listener.listen(CHANNEL).await.is_ok()
        {
            while let Ok(notification) = listener.recv().await
                && let Some(hub) = hub.upgrade()
            {
                if let Ok((sender, _, run, pulse)) = from_json::<Message>(notification.payload())
                    && sender != me
                {
                    hub.tell_watchers(run, pulse);
                }
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
