//! What crosses a boundary in abide: documents, ids, events, the API and the activity contracts. No I/O.

pub mod access;
pub mod api;
pub mod builtin;
pub mod caller;
pub mod catalog;
pub mod condition;
pub mod contract;
pub mod document;
pub mod event;
pub mod failure;
pub mod flow;
pub mod guard;
pub mod id;
pub mod mask;
pub mod message;
pub mod operation;
pub mod plan;
pub mod plugin;
pub mod question;
pub mod recording;
pub mod review;
pub mod run;
pub mod script;
pub mod tool;
pub mod variables;
pub mod workspace;
