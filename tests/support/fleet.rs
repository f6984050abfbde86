//! Several workers on one store, and a client that is served by whichever answers.

use abide_store_tests::new_store;
use rustix::process::Signal;
use tokio::process::Child;

use crate::{
    Model, Stack, eventually, send_signal,
    services::{SharedStore, Temporal},
    within,
};

pub struct Fleet {
    pub workers: Vec<Child>,
    /// One for each worker of a cluster, and else one for all.
    pub homes: Vec<Stack>,
    cluster: Option<(SharedStore, Temporal)>,
}

impl Fleet {
    /// With the client.
    pub async fn start(binary: &str, model: &Model, cluster: bool) -> (Self, Stack) {
        let mut fleet = Self { workers: Vec::new(), homes: Vec::new(), cluster: None };
        let mut settings = std::collections::BTreeMap::from([("ABIDE_AUTOSTART".into(), "0".into())]);
        if cluster {
            let (store, temporal) = fleet.cluster.insert((SharedStore::start().await, Temporal::start("").await));
            settings.extend(
                new_store(&store.env).await.into_iter().chain([("TEMPORAL_ADDRESS".into(), temporal.address.clone())]),
            );
        }
        for _ in 0..if cluster { 3 } else { 1 } {
            let mut home = Stack::new(binary).await;
            home.use_model(model);
            home.env.extend(settings.clone());
            fleet.homes.push(home);
        }
        // Together, so that they race to migrate.
        let workers =
            futures::future::join_all((0..if cluster { 3 } else { 2 }).map(|index| fleet.worker(index))).await;
        fleet.workers = workers.into_iter().map(|worker| worker.expect("a worker starts")).collect();

        let mut client = Stack::new(binary).await;
        client.set("ABIDE_TOKEN", fleet.homes[0].token("default", "ada", "admin").await);
        client.set(
            "ABIDE_ADDRESS",
            (0..fleet.workers.len()).map(|index| fleet.socket(index)).collect::<Vec<_>>().join(","),
        );
        (fleet, client)
    }

    pub fn socket(&self, index: usize) -> String {
        self.homes[0].folder().join(format!("worker-{index}")).display().to_string()
    }

    pub fn store(&mut self) -> &mut SharedStore {
        &mut self.cluster.as_mut().expect("it is a cluster").0
    }

    pub async fn replace(&mut self, index: usize, signal: Signal) {
        send_signal(self.workers[index].id().unwrap().into(), signal);
        within("a worker's end", self.workers[index].wait()).await.unwrap();
        let mut next = None;
        eventually("a worker's start", async || {
            next = self.worker(index).await;
            next.is_some()
        })
        .await;
        self.workers[index] = next.unwrap();
    }

    async fn worker(&self, index: usize) -> Option<Child> {
        self.homes[index % self.homes.len()].worker(&["--listen", &self.socket(index)]).await
    }
}
