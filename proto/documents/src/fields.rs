//! Helpers for fields that several kinds of document have.

use abide_dsl::ValidationError;

pub(crate) fn check_condition(rule: String, when: Option<&str>) -> Option<ValidationError> {
    abide_dsl::condition::check(when?).err().map(|why| ValidationError::new(rule + "/when", why))
}

pub(crate) fn zone_fault(zone: Option<&str>) -> Option<String> {
    let is_known = |zone: &&str| jiff::tz::TimeZone::get(zone).is_ok_and(|found| found.iana_name() == Some(zone));
    zone.filter(|zone| !is_known(zone)).map(|_| "give a zone such as `Europe/Berlin`".into())
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
