//! Formats token usage and times.

use abide_proto::{run::Usage, wording::dollars};
use jiff::{Timestamp, tz::TimeZone};

/// The length to which untrusted text is cut where it has to fit in a line.
pub const EXCERPT_CHARS: usize = 160;

pub fn usage(usage: Usage) -> String {
    if (usage.input_tokens, usage.output_tokens, usage.cost_micros) == (0, 0, None) {
        return "tokens and cost unknown".into();
    }
    format!("{} tokens in, {} out, cost {}", usage.input_tokens, usage.output_tokens, dollars(usage.cost_micros))
}

pub fn local_time(at: Timestamp) -> String {
    at.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}
