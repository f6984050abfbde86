//! Limits the rate of a server's messages with a token bucket, so that one session cannot starve the others.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

const MAX_BURST: f64 = 20_000.0;
const MESSAGES_PER_SECOND: f64 = 200.0;

pub(crate) const FLOOD_MESSAGE: &str = "the server sent a flood (over 20,000 messages or lines beyond 200 a second, or a line of over 256 MiB), so its session was closed";

#[derive(Clone)]
pub(crate) struct RateLimiter {
    /// How many messages may come right now, and when that was computed.
    allowance: Arc<Mutex<(f64, Instant)>>,
    pub flooded: CancellationToken,
}

impl RateLimiter {
    pub fn new() -> Self {
        Self { allowance: Arc::new(Mutex::new((MAX_BURST, Instant::now()))), flooded: CancellationToken::new() }
    }

    /// Counts one message. Once the limit has been exceeded, it always returns false.
    pub fn try_acquire(&self) -> bool {
        let (left, at) = &mut *self.allowance.lock();
        let since = std::mem::replace(at, Instant::now());
        *left = (*left + (*at - since).as_secs_f64() * MESSAGES_PER_SECOND).min(MAX_BURST) - 1.0;
        if *left < 0.0 {
            self.flooded.cancel();
        }
        !self.flooded.is_cancelled()
    }
}
