//! A write whose task never learned what became of it. A retry must not send it again.

use std::fmt;

use abide_proto::id::CallId;

#[derive(Clone, Copy, Debug)]
pub struct UnconfirmedWrite {
    pub call: CallId,
    pub status: WriteStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteStatus {
    InFlight,
    /// It got no answer, and nobody has found that it had no effect.
    Unknown,
    /// It succeeded, but its task had been abandoned by then.
    AnsweredLate,
}

impl fmt::Display for UnconfirmedWrite {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what_happened = match self.status {
            WriteStatus::InFlight => "is still being sent",
            WriteStatus::Unknown => "got no answer and may have taken effect; `abide operations` lists it",
            WriteStatus::AnsweredLate => "took effect, and its task was stopped before it could finish",
        };
        write!(formatter, "operation {} {what_happened}", self.call.operation())
    }
}
