//! Who may use a record, and which constraints it has to meet.

pub mod access;
pub mod constraint;
#[cfg(test)]
mod tests;
