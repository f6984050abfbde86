//! Waits that fail with a name instead of hanging.

use std::time::Duration;

/// No test should come near this. It only turns a hang into a failure with a name.
const HANG: Duration = Duration::from_secs(300);

pub async fn within<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(HANG, work).await.unwrap_or_else(|_| panic!("{what} did not happen"))
}

/// For what announces itself in no other way, such as the end of a stranger's process.
pub async fn eventually(what: &str, mut happened: impl AsyncFnMut() -> bool) {
    within(what, async {
        while !happened().await {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    })
    .await;
}
