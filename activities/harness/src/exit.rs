//! Describes how a harness's process has ended, with the last of its stderr.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    io::AsyncReadExt,
    sync::{oneshot, watch},
    time::timeout,
};

use crate::{LoginMask, QUOTED_CHARS};

/// How long a harness gets to save its session and exit.
pub(crate) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);
const KEPT_STDERR_BYTES: usize = 16 << 10;

/// Waits until the harness has ended, and returns the description of how it ended.
pub(crate) async fn wait_for_exit(ended: &mut watch::Receiver<Option<String>>) -> String {
    ended.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default()
}

/// Reads the harness's stderr until it exits or closes its output, and describes how it ended.
pub(crate) async fn describe_exit(
    mut status: oneshot::Receiver<i32>,
    mut stderr: impl tokio::io::AsyncRead + Unpin,
    connection_closed: oneshot::Receiver<Option<agent_client_protocol::Error>>,
    mask: &LoginMask,
) -> String {
    let printed = Mutex::new(Vec::new());
    let mut reading = std::pin::pin!(futures::FutureExt::fuse(async {
        let mut piece = vec![0; 4096];
        while let Ok(length @ 1..) = stderr.read(&mut piece).await {
            let mut printed = printed.lock();
            printed.extend(&piece[..length]);
            let excess = printed.len().saturating_sub(KEPT_STDERR_BYTES);
            printed.drain(..excess);
        }
    }));
    let mut exit = std::pin::pin!(async {
        let (error, status) = tokio::select! {
            biased;
            error = connection_closed => (error.ok().flatten(), timeout(SHUTDOWN_TIMEOUT, &mut status).await.ok().and_then(Result::ok)),
            status = &mut status => (None, status.ok()),
        };
        match (error.and_then(|error| error.data), status) {
            (Some(error), None | Some(0)) => {
                format!("its connection broke ({})", mask.current().excerpt(&error.to_string(), QUOTED_CHARS))
            }
            (_, Some(status)) => format!("it exited with status {status}"),
            (None, None) => "it closed its output".into(),
        }
    });
    let how = tokio::select! {
        how = &mut exit => {
            let _ = timeout(SHUTDOWN_TIMEOUT / 10, &mut reading).await;
            how
        }
        () = &mut reading => exit.await,
    };
    let printed: Vec<_> = mask.current().text(String::from_utf8_lossy(&printed.lock()).trim()).chars().collect();
    let last: String = printed[printed.len().saturating_sub(QUOTED_CHARS)..].iter().collect();
    if last.is_empty() { how } else { format!("{how}, and last printed: {last}") }
}
