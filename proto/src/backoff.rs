//! Delays that double from one retry to the next.

use std::time::Duration;

/// It has no jitter and reads no clock, so a workflow may use it too.
#[derive(Clone, Copy, Debug)]
pub struct ExponentialBackoff {
    pub first_delay: Duration,
    pub max_delay: Duration,
}

impl ExponentialBackoff {
    /// Returns the delay before a retry, given how many retries came before it.
    pub fn delay(self, earlier_retries: u32) -> Duration {
        let factor = 2_u32.saturating_pow(earlier_retries);
        self.first_delay.saturating_mul(factor).min(self.max_delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_the_maximum_and_stays_there() {
        let backoff = ExponentialBackoff { first_delay: Duration::from_secs(1), max_delay: Duration::from_secs(15) };
        let seconds = [0, 1, 2, 3, 4, 32, u32::MAX].map(|retries| backoff.delay(retries).as_secs());
        assert_eq!(seconds, [1, 2, 4, 8, 15, 15, 15]);
    }
}
