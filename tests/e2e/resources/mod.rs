//! What users apply, and the manual that tells them how.

mod documents;
mod manual;
mod plugins;
mod records;
mod skills;
