//! Tests that need a store but no worker. They run on SQLite, and under `with-shared-store` on PostgreSQL and a bucket.

mod blobs;
mod cluster;
mod customers;
mod dispatch;
mod erasure;
#[path = "../simulation/evaluator.rs"]
mod evaluator;
mod inbox;
mod leases;
mod logins;
mod model_calls;
mod ownership;
mod queues;
mod records;
mod round_trips;
mod task_stops;
