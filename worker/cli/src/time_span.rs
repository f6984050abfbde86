//! Reads the values of `--since` and `--until`.

use std::ops::Range;

use anyhow::Result;
use jiff::{
    Span, Timestamp, ToSpan, ZonedDateTime,
    civil::{Date, DateTime},
};

use crate::exit::UsageError;

/// Returns the time that a value stands for, so that `--since` can take its start and `--until` its end.
///
/// That is a whole month or day, or else one instant. A value without an offset is in the zone of `now`.
pub fn read(flag: &str, text: &str, now: &ZonedDateTime) -> Result<Range<Timestamp>> {
    let message = format!("{flag} takes a time such as 2027-01, 2027-01-31, 2027-01-31T09:30 or 12h, and not `{text}`");
    Ok(span_of(text, now).ok_or(UsageError(message))?)
}

fn span_of(text: &str, now: &ZonedDateTime) -> Option<Range<Timestamp>> {
    let instant = |time: Timestamp| time..time;
    let in_zone = |time: DateTime| Some(time.to_zoned_datetime(now.time_zone().clone()).ok()?.timestamp());
    let whole =
        |first: Date, length: Span| Some(in_zone(first.into())?..in_zone(first.checked_add(length).ok()?.into())?);
    if let Ok(time) = text.parse::<Timestamp>() {
        return Some(instant(time));
    }
    if let Ok(day) = Date::strptime("%Y-%m-%d", text) {
        return whole(day, 1.day());
    }
    if let Ok(time) = text.parse::<DateTime>() {
        return in_zone(time).map(instant);
    }
    if let Ok(first) = format!("{text}-01").parse::<Date>() {
        return whole(first, 1.month());
    }
    let ago = text.parse::<Span>().ok()?.abs();
    Some(instant(now.checked_sub(ago).ok()?.timestamp()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_or_a_month_is_whole_and_a_length_counts_back() {
        let now: ZonedDateTime = "2027-03-10T12:00+01:00[+01:00]".parse().unwrap();
        let read = |text| span_of(text, &now).map(|span| format!("{} {}", span.start, span.end));
        assert_eq!(read("2027-02").unwrap(), "2027-01-31T23:00:00Z 2027-02-28T23:00:00Z");
        assert_eq!(read("2027-02-03").unwrap(), "2027-02-02T23:00:00Z 2027-02-03T23:00:00Z");
        assert_eq!(read("2027-02-03T09:30").unwrap(), "2027-02-03T08:30:00Z 2027-02-03T08:30:00Z");
        assert_eq!(read("2027-02-03T09:30:00Z").unwrap(), "2027-02-03T09:30:00Z 2027-02-03T09:30:00Z");
        assert_eq!(read("7d").unwrap(), "2027-03-03T11:00:00Z 2027-03-03T11:00:00Z");
        assert_eq!([read("2027-02-30"), read("7"), read("")], [None, None, None]);
    }
}
