//! Counts what each token uses of this worker: requests a second, open streams, and bodies that are still arriving.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::error::ApiError;

/// The bodies that a token sends at the same time may together be this many times as large as one.
const BODIES_AT_ONCE: usize = 4;
/// The table is not searched for idle tokens while it is smaller.
const SMALLEST_SWEEP: usize = 1024;

#[derive(Clone, Copy)]
pub struct TokenLimits {
    pub max_body_bytes: usize,
    pub max_streams: NonZeroU32,
    /// A token that has been idle may make a whole second's requests at once.
    pub requests_per_second: NonZeroU32,
}

/// A keyed hash of a token, so that the table holds no secret and nothing of a size that a client chooses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TokenKey(u64);

pub(crate) struct Limiter {
    pub limits: TokenLimits,
    hasher: RandomState,
    table: Mutex<UsageTable>,
}

#[derive(Default)]
struct UsageTable {
    tokens: HashMap<TokenKey, Usage>,
    sweep_at_size: usize,
}

struct Usage {
    /// Each request moves this on by its share of a second. One that would move it over a second ahead is refused.
    busy_until: Instant,
    streams: u32,
    body_bytes: usize,
}

impl UsageTable {
    fn of(&mut self, token: TokenKey, now: Instant) -> &mut Usage {
        if self.tokens.len() >= self.sweep_at_size {
            self.tokens.retain(|_, usage| usage.busy_until > now || usage.streams > 0 || usage.body_bytes > 0);
            self.sweep_at_size = (self.tokens.len() * 2).max(SMALLEST_SWEEP);
        }
        self.tokens.entry(token).or_insert(Usage { busy_until: now, streams: 0, body_bytes: 0 })
    }
}

impl Limiter {
    pub fn new(limits: TokenLimits) -> Arc<Self> {
        Arc::new(Self { limits, hasher: RandomState::new(), table: Mutex::default() })
    }

    pub fn key_of(&self, token: &str) -> TokenKey {
        TokenKey(self.hasher.hash_one(token))
    }

    pub fn count_request(&self, token: TokenKey, now: Instant) -> Result<(), ApiError> {
        let second = Duration::from_secs(1);
        let limit = self.limits.requests_per_second.get();
        let mut table = self.table.lock();
        let usage = table.of(token, now);
        let busy_until = usage.busy_until.max(now) + second / limit;
        if busy_until > now + second {
            let message = format!("a token may make {limit} requests a second, which is `http.requests_per_second`");
            return Err(ApiError::over_limit("TOO_MANY_REQUESTS", message));
        }
        usage.busy_until = busy_until;
        Ok(())
    }

    pub fn reserve_stream(self: &Arc<Self>, token: TokenKey) -> Result<StreamPermit, ApiError> {
        let limit = self.limits.max_streams.get();
        let mut table = self.table.lock();
        let usage = table.of(token, Instant::now());
        if usage.streams >= limit {
            let message = format!("a token may have {limit} open streams, which is `http.max_streams`");
            return Err(ApiError::over_limit("TOO_MANY_STREAMS", message));
        }
        usage.streams += 1;
        Ok(StreamPermit { limiter: self.clone(), token })
    }

    pub fn begin_body(&self, token: TokenKey) -> BodyPermit<'_> {
        BodyPermit { limiter: self, token, bytes: 0 }
    }
}

/// One of a token's streams. It is given back when this is dropped.
pub struct StreamPermit {
    limiter: Arc<Limiter>,
    token: TokenKey,
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.limiter.table.lock().of(self.token, Instant::now()).streams -= 1;
    }
}

/// The memory that one body takes while it arrives. It is given back when this is dropped.
pub(crate) struct BodyPermit<'a> {
    limiter: &'a Limiter,
    token: TokenKey,
    bytes: usize,
}

impl BodyPermit<'_> {
    pub fn grow(&mut self, bytes: usize) -> Result<(), ApiError> {
        let limit = self.limiter.limits.max_body_bytes.saturating_mul(BODIES_AT_ONCE);
        let mut table = self.limiter.table.lock();
        let usage = table.of(self.token, Instant::now());
        if usage.body_bytes + bytes > limit {
            let message = format!("a token may send {BODIES_AT_ONCE} times `http.max_body_mb` at the same time");
            return Err(ApiError::over_limit("TOO_MANY_REQUESTS", message));
        }
        usage.body_bytes += bytes;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for BodyPermit<'_> {
    fn drop(&mut self) {
        self.limiter.table.lock().of(self.token, Instant::now()).body_bytes -= self.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limiter() -> Arc<Limiter> {
        Limiter::new(TokenLimits {
            max_body_bytes: 100,
            max_streams: NonZeroU32::new(2).unwrap(),
            requests_per_second: NonZeroU32::new(10).unwrap(),
        })
    }

    #[test]
    fn a_token_gets_a_seconds_requests_at_once_and_then_its_rate() {
        let limiter = limiter();
        let start = Instant::now();
        let accepted = |token: &str, after_ms: u64| {
            let now = start + Duration::from_millis(after_ms);
            (0..50).filter(|_| limiter.count_request(limiter.key_of(token), now).is_ok()).count()
        };
        assert_eq!(accepted("ann", 0), 10);
        assert_eq!(accepted("bob", 0), 10);
        assert_eq!(accepted("ann", 300), 3);
        assert_eq!(accepted("ann", 60_000), 10);
    }

    #[test]
    fn a_closed_stream_makes_room_for_another() {
        let limiter = limiter();
        let ann = limiter.key_of("ann");
        let first = limiter.reserve_stream(ann).unwrap();
        let _second = limiter.reserve_stream(ann).unwrap();
        assert_eq!(limiter.reserve_stream(ann).err().unwrap().code, "TOO_MANY_STREAMS");
        assert!(limiter.reserve_stream(limiter.key_of("bob")).is_ok());
        drop(first);
        assert!(limiter.reserve_stream(ann).is_ok());
    }

    #[test]
    fn the_bodies_of_one_token_share_a_limit() {
        let limiter = limiter();
        let ann = limiter.key_of("ann");
        let mut bodies: Vec<_> = (0..5).map(|_| limiter.begin_body(ann)).collect();
        let accepted: Vec<_> = bodies.iter_mut().map(|body| body.grow(100).is_ok()).collect();
        assert_eq!(accepted, [true, true, true, true, false]);
        bodies.remove(0);
        assert!(limiter.begin_body(ann).grow(100).is_ok());
    }

    #[test]
    fn idle_tokens_are_forgotten_and_one_with_a_stream_is_not() {
        let limiter = limiter();
        let ann = limiter.key_of("ann");
        let _streams = [limiter.reserve_stream(ann).unwrap(), limiter.reserve_stream(ann).unwrap()];
        let start = Instant::now();
        for visitor in 0..10_000 {
            let now = start + Duration::from_millis(visitor * 10);
            limiter.count_request(limiter.key_of(&visitor.to_string()), now).unwrap();
        }
        assert!(limiter.table.lock().tokens.len() <= SMALLEST_SWEEP);
        assert!(limiter.reserve_stream(ann).is_err());
    }
}
