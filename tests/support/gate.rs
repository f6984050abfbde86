//! Holds a stand-in at a chosen point, so that a test can act at exactly that moment.

use std::sync::Arc;

use tokio::sync::watch;

use crate::within;

#[derive(Clone, Default)]
pub struct Gate(Arc<watch::Sender<State>>);

#[derive(Default)]
struct State {
    arrivals: usize,
    open: bool,
}

impl Gate {
    pub async fn pass(&self) {
        self.0.send_modify(|state| state.arrivals += 1);
        self.0.subscribe().wait_for(|state| state.open).await.unwrap();
    }

    pub async fn reached_by(&self, arrivals: usize) {
        let mut state = self.0.subscribe();
        within("an arrival at the gate", async { state.wait_for(|state| state.arrivals >= arrivals).await.is_ok() })
            .await;
    }

    pub async fn reached(&self) {
        self.reached_by(1).await;
    }

    pub fn is_open(&self) -> bool {
        self.0.borrow().open
    }

    pub fn open(&self) {
        self.0.send_modify(|state| state.open = true);
    }
}
