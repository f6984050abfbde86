//! `kind: Schedule`: when to start an agent or a workflow.

use abide_dsl::{ValidationError, duration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    fields::{is_default, zone_fault},
    kind::Kind,
    reference::Reference,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleSpec {
    /// An agent or a workflow.
    pub target: Reference,
    /// For an agent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// For a workflow.
    #[serde(default, skip_serializing_if = "is_default")]
    pub input: Option<Value>,
    /// Five fields, or such as `@daily`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cron: Option<String>,
    /// In place of `cron`, such as `15m`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub every: Option<Value>,
    /// Such as `Europe/Berlin`. Default UTC.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timezone: Option<String>,
    /// The Environment that has its variables.
    #[serde(default, skip_serializing_if = "is_default")]
    pub environment: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub overlap: Overlap,
    /// How late a time that was missed is still made up for, such as `1h`. `true` is a year. Default a minute.
    #[serde(default, skip_serializing_if = "is_default")]
    pub catch_up: Option<Value>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
}

/// What happens when the last run has not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    #[default]
    Skip,
    Allow,
    Buffer,
    Cancel,
}

/// The least and the most of each field, and the names of its values.
const FIELDS: [(u32, u32, &str); 5] = [
    (0, 59, ""),
    (0, 23, ""),
    (1, 31, ""),
    (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    (0, 7, "sun mon tue wed thu fri sat"),
];

impl ScheduleSpec {
    pub fn of(target: Reference) -> Self {
        Self {
            target,
            message: None,
            input: None,
            cron: None,
            every: None,
            timezone: None,
            environment: None,
            overlap: Overlap::default(),
            catch_up: None,
            description: String::new(),
        }
    }

    pub fn target_kinds(&self) -> Vec<Kind> {
        self.target
            .kind
            .as_ref()
            .and_then(|kind| kind.parse().ok())
            .map_or(vec![Kind::Agent, Kind::Workflow], |kind| vec![kind])
    }

    pub fn catch_up_millis(&self) -> Result<i64, String> {
        match &self.catch_up {
            None | Some(Value::Bool(false)) => Ok(60_000),
            Some(Value::Bool(true)) => Ok(365 * 86_400_000),
            Some(length) => duration::millis(length),
        }
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        if self.cron.is_some() == self.every.is_some() {
            faults.push(ValidationError::new("", "a schedule needs either `cron` or `every`"));
        }
        if self.message.is_some() && self.input.is_some() {
            faults.push(ValidationError::new("/input", "give `message` or `input`, not both"));
        }
        if self.cron.as_deref().is_some_and(|cron| !is_cron(cron)) {
            let message =
                "give the minute, hour, day, month and weekday of a time that comes, such as `30 9 * * mon-fri`";
            faults.push(ValidationError::new("/cron", message));
        }
        match self.every.as_ref().map(duration::millis) {
            Some(Err(why)) => faults.push(ValidationError::new("/every", why)),
            Some(Ok(millis)) if millis < 1000 => {
                faults.push(ValidationError::new("/every", "the shortest is a second"))
            }
            _ => {}
        }
        if let Err(why) = self.catch_up_millis() {
            faults.push(ValidationError::new("/catch_up", why));
        }
        if let Some(why) = zone_fault(self.timezone.as_deref()) {
            faults.push(ValidationError::new("/timezone", why));
        }
        if let Some(kind) = &self.target.kind
            && !matches!(kind.parse(), Ok(Kind::Agent | Kind::Workflow))
        {
            faults.push(ValidationError::new("/target/kind", "a target is an Agent or a Workflow"));
        }
        faults
    }
}

/// This accepts only what Temporal accepts too.
fn is_cron(cron: &str) -> bool {
    let is_field = |(field, (least, most, names)): (&str, (u32, u32, &str))| {
        let value = |text: &str| {
            let named = names.split(' ').position(|name| !name.is_empty() && name.eq_ignore_ascii_case(text));
            named.map(|index| index as u32 + least).or(text.parse().ok()).filter(|value| (least..=most).contains(value))
        };
        field.split(',').all(|part| {
            let (range, step) = part.split_once('/').unwrap_or((part, "1"));
            let (from, to) = range.split_once('-').unwrap_or((range, range));
            step.parse::<u8>().is_ok_and(|step| step > 0)
                && (range == "*" || value(from).zip(value(to)).is_some_and(|(from, to)| from <= to))
        })
    };
    let never_comes = matches!(
        cron.split_whitespace().collect::<Vec<_>>()[..],
        [_, _, "30" | "31", "2" | "feb", "*"] | [_, _, "31", "4" | "6" | "9" | "11", "*"]
    );
    matches!(cron, "@hourly" | "@daily" | "@midnight" | "@weekly" | "@monthly" | "@yearly" | "@annually")
        || (!never_comes
            && cron.split_whitespace().count() == FIELDS.len()
            && cron.split_whitespace().zip(FIELDS).all(is_field))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cron_line_has_five_fields_in_range() {
        assert!(["* * * * *", "*/15 9-17 1,15 JAN-jun mon-fri", "@daily"].into_iter().all(super::is_cron));
        for wrong in [
            "",
            "* * * *",
            "60 * * * *",
            "* * 0 * *",
            "*/0 * * * *",
            "5-1 * * * *",
            "* * L * *",
            "@reboot",
            "0 0 31 2 *",
        ] {
            assert!(!super::is_cron(wrong), "{wrong}");
        }
    }
}
