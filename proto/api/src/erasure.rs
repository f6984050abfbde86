//! Says in words what an erasure covers, for the command line and the console.

use abide_proto::wording::count;

use crate::ForgetResponse;

impl ForgetResponse {
    pub fn summary(&self) -> String {
        let count = |number: u64, noun| count(number as usize, noun);
        let live = if self.live_runs > 0 { format!(" ({} live)", self.live_runs) } else { String::new() };
        let unknown = match self.unknown_writes {
            0 => String::new(),
            writes => format!(", with {} of unknown outcome", count(writes, "write")),
        };
        format!(
            "{}, {}{live}, {}, {}, {} and {}{unknown}",
            count(self.sessions, "session"),
            count(self.runs, "run"),
            count(self.artifacts, "artifact"),
            count(self.records, "record"),
            count(self.logins, "login"),
            count(self.tokens, "token"),
        )
    }
}
