//! Reads a request's body, within its token's limits of size and of time.

use std::time::Duration;

use axum::{
    body::{BodyDataStream, Bytes, HttpBody},
    http::StatusCode,
};
use futures::StreamExt;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Status;

use crate::{
    error::ApiError,
    limits::{Limiter, TokenKey},
};

/// No more of a body is read before its token is known to be in force.
const UNAUTHENTICATED_BYTES: usize = 64 << 10;
pub const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Without this, a body that trickles in would keep its connection for days.
const SLOWEST_BYTES_PER_SECOND: u32 = 4 << 10;
const DISCARD_REFUSED_BODY_FOR: Duration = Duration::from_secs(5);

pub struct BodyReader<'a> {
    pub limiter: &'a Limiter,
    pub token: TokenKey,
    pub longest_pause: Duration,
}

impl BodyReader<'_> {
    /// `authentication` is awaited only for a long body.
    pub async fn read(
        &self,
        mut pieces: BodyDataStream,
        authentication: impl Future<Output = Result<(), Status>>,
    ) -> Result<Bytes, ApiError> {
        let read = self.read_pieces(&mut pieces, authentication).await;
        if read.is_err() {
            // Closing the connection at once would reset it, and a client that is still sending would not see the error.
            let discard = async move { while let Some(Ok(_)) = pieces.next().await {} };
            tokio::spawn(timeout(DISCARD_REFUSED_BODY_FOR, discard));
        }
        read
    }

    async fn read_pieces(
        &self,
        pieces: &mut BodyDataStream,
        authentication: impl Future<Output = Result<(), Status>>,
    ) -> Result<Bytes, ApiError> {
        let limit = self.limiter.limits.max_body_bytes;
        if HttpBody::size_hint(pieces).lower() > limit as u64 {
            return Err(too_large(limit));
        }
        let mut authentication = Some(authentication);
        let mut permit = self.limiter.begin_body(self.token);
        let mut body = Vec::new();
        let mut deadline = Instant::now() + self.longest_pause;
        while let Some(piece) = timeout_at(deadline, pieces.next()).await.map_err(|_| too_slow())? {
            let piece = piece.map_err(|error| ApiError::invalid(format!("the body cannot be read: {error}")))?;
            let length = body.len() + piece.len();
            if length > limit {
                return Err(too_large(limit));
            }
            if length > UNAUTHENTICATED_BYTES
                && let Some(authentication) = authentication.take()
            {
                authentication.await?;
            }
            permit.grow(piece.len())?;
            body.extend_from_slice(&piece);

            let earned = Duration::from_secs(piece.len() as u64) / SLOWEST_BYTES_PER_SECOND;
            deadline = (deadline + earned).min(Instant::now() + self.longest_pause);
        }
        Ok(body.into())
    }
}

fn too_large(limit: usize) -> ApiError {
    let message = format!("a request's body may have {} MiB, which is `http.max_body_mb`", limit >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "BODY_TOO_LARGE", message)
}

fn too_slow() -> ApiError {
    ApiError::new(
        StatusCode::REQUEST_TIMEOUT,
        "REQUEST_TIMEOUT",
        "the body has stopped arriving, or arrives too slowly",
    )
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, future::ready, num::NonZeroU32};

    use axum::body::Body;
    use futures::{Stream, stream};

    use super::*;
    use crate::TokenLimits;

    /// Each item is the length of a piece. Returns the body's length, or the error's code.
    async fn read(
        lengths: impl Stream<Item = usize> + Send + 'static,
        authentication: Result<(), Status>,
    ) -> Result<usize, String> {
        let one = NonZeroU32::MIN;
        let limiter = Limiter::new(TokenLimits { max_body_bytes: 1 << 20, max_streams: one, requests_per_second: one });
        let longest_pause = Duration::from_millis(50);
        let reader = BodyReader { limiter: &limiter, token: limiter.key_of("ann"), longest_pause };
        let body = Body::from_stream(lengths.map(|length| Ok::<_, Infallible>(vec![b'a'; length])));
        let read = reader.read(body.into_data_stream(), ready(authentication)).await;
        read.map(|body| body.len()).map_err(|error| error.code)
    }

    #[tokio::test]
    async fn a_body_that_pauses_or_trickles_is_given_up() {
        let paused = stream::iter([500_000]).chain(stream::pending());
        assert_eq!(read(paused, Ok(())).await.unwrap_err(), "REQUEST_TIMEOUT");
        let trickle = stream::repeat(1).take(500).then(async |length| {
            tokio::time::sleep(Duration::from_millis(10)).await;
            length
        });
        assert_eq!(read(trickle, Ok(())).await.unwrap_err(), "REQUEST_TIMEOUT");
    }

    #[tokio::test]
    async fn a_body_that_does_not_announce_its_length_has_the_same_limits() {
        assert_eq!(read(stream::repeat(1024).take(1024), Ok(())).await, Ok(1 << 20));
        assert_eq!(read(stream::repeat(1024), Ok(())).await.unwrap_err(), "BODY_TOO_LARGE");
        let refused = Err(Status::unauthenticated(""));
        assert_eq!(read(stream::repeat(1024).take(65), refused).await.unwrap_err(), "UNAUTHENTICATED");
    }
}
