//! The inbox: an organisation's open waits, a page at a time.
//!
//! The table `inbox_index` lists each wait, in the order of time, under a key for each filter that finds it. So a page is a
//! range of that table, and costs the same however many waits there are.

mod index;
mod keys;
mod pages;

pub use pages::{InboxPage, InboxQuery};
