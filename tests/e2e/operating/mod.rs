//! Running abide itself: the local stack, a cluster, telemetry and maintenance.

mod capacity;
mod cluster;
mod customers;
mod doctor;
mod erasure;
mod errors;
mod local_stack;
mod maintenance;
mod telemetry;
mod typed_api;
