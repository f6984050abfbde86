//! The settings that say who may approve. A server's pin and `call: human` share them.

use std::collections::BTreeSet;

use abide_proto::actor::END_USER_PREFIX;
use heck::ToSnakeCase;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{ValidationError, duration, expression::whole};

/// An approver that begins with this is a group.
pub const GROUP_PREFIX: &str = "group:";

const MAX_APPROVERS: usize = 100;

/// With no setting, any one member of staff who may approve is enough.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ApproverRule {
    /// Who may decide: people by id or email, and groups as `group:NAME`. By default, anybody with `approve`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approvers: Option<Vec<String>>,
    /// How many people have to approve. Default 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quorum: Option<u32>,
    /// Whoever has started or steered the run cannot approve.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclude_requester: bool,
    /// The run's end user confirms, in place of staff. In a run that has none, staff approve.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub confirmed_by_end_user: bool,
    /// When to notify again, such as `30m`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remind_after: Option<String>,
    /// When those in `widen_to` may decide too, such as `4h`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub widen_after: Option<String>,
    /// More approvers, from `widen_after` on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub widen_to: Vec<String>,
}

impl ApproverRule {
    pub const FIELDS: [&str; 7] = [
        "approvers",
        "quorum",
        "exclude_requester",
        "confirmed_by_end_user",
        "remind_after",
        "widen_after",
        "widen_to",
    ];

    /// Reads and checks the settings among the arguments of `call: human`. The faults' places are relative to those.
    pub fn of_task(with: &Value) -> Result<Self, Vec<ValidationError>> {
        let mut settings = serde_json::Map::new();
        for field in Self::FIELDS {
            let Some(given) = with.get(field) else { continue };
            let value = match given {
                // In a task, an empty list of approvers means anybody.
                Value::Null if field == "approvers" => continue,
                Value::Array(items) if items.is_empty() => continue,
                length if field.ends_with("_after") => match duration::millis(length) {
                    Ok(millis) => format!("{millis}ms").into(),
                    Err(why) => return Err(vec![ValidationError::new(format!("/{field}"), why)]),
                },
                value => value.clone(),
            };
            settings.insert(field.into(), value);
            // Serde does not name the field at fault, so they are read one at a time.
            // An expression that gives null must not weaken the rule.
            if given.is_null() || Self::deserialize(&Value::Object(settings.clone())).is_err() {
                let wanted = match field {
                    "approvers" | "widen_to" => "a list of names",
                    "quorum" => "a whole number",
                    _ => "`true` or `false`",
                };
                return Err(vec![ValidationError::new(format!("/{field}"), format!("`{field}` must be {wanted}"))]);
            }
        }
        let rule = Self::deserialize(&Value::Object(settings)).expect("it has just been read");
        let mut faults = rule.check("");
        if with["on_timeout"] == "approve"
            && (rule.needed() > 1 || rule.exclude_requester || rule.confirmed_by_end_user)
        {
            let why =
                "`approve` would go on without the approvals that this task asks for; use `fail`, `deny` or `escalate`";
            faults.push(ValidationError::new("/on_timeout", why));
        }
        if faults.is_empty() { Ok(rule) } else { Err(faults) }
    }

    /// Reads who has to approve from a task as it is written. Returns None if an expression decides that.
    pub fn approvers_written_in(with: &Value) -> Option<Self> {
        let mut settings = serde_json::Map::new();
        for (key, value) in with.as_object()? {
            let field = key.to_snake_case();
            let is_empty = value.as_array().is_some_and(Vec::is_empty);
            if ["approvers", "quorum", "widen_to"].contains(&field.as_str()) && !is_empty {
                settings.insert(field, value.clone());
            }
        }
        let rule = Self::deserialize(&Value::Object(settings)).ok()?;
        let has_expression = rule.all_approvers().any(|name| whole(name).is_some());
        if has_expression { None } else { Some(rule) }
    }

    /// Returns the people and groups that it lists, also those that it adds later.
    pub fn all_approvers(&self) -> impl Iterator<Item = &str> {
        self.approvers.iter().flatten().chain(&self.widen_to).map(String::as_str)
    }

    /// Whether any setting is given.
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    pub fn needed(&self) -> u32 {
        self.quorum.unwrap_or(1)
    }

    pub fn remind_after_ms(&self) -> Option<i64> {
        duration::millis(&self.remind_after.as_deref()?.into()).ok()
    }

    pub fn widen_after_ms(&self) -> Option<i64> {
        duration::millis(&self.widen_after.as_deref()?.into()).ok()
    }

    /// Returns all who may ever approve, or None if a group or the lack of a list leaves that open.
    pub fn named_people(&self) -> Option<BTreeSet<&str>> {
        let is_open = self.approvers.is_none() || self.all_approvers().any(|name| name.starts_with(GROUP_PREFIX));
        if is_open { None } else { Some(self.all_approvers().collect()) }
    }

    /// Says why the rule cannot be met, if its approvers are this many different people.
    pub fn quorum_fault(&self, people: usize) -> Option<String> {
        let quorum = self.needed();
        if quorum as usize <= people {
            return None;
        }
        let named = if people == 1 { "1 person".to_owned() } else { format!("{people} people") };
        Some(format!("nobody could meet this rule: it has a `quorum` of {quorum}, and names only {named}"))
    }

    /// `at` is the place of the map that has the settings.
    pub fn check(&self, at: &str) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        let mut fault = |field: &str, why: &str| faults.push(ValidationError::new(format!("{at}/{field}"), why));
        for (field, names) in
            [("approvers", self.approvers.as_deref().unwrap_or_default()), ("widen_to", &self.widen_to)]
        {
            if names.len() > MAX_APPROVERS {
                fault(field, "a list has at most 100 names; use a group");
            }
            for (index, name) in names.iter().enumerate() {
                let bare = name.strip_prefix(GROUP_PREFIX).unwrap_or(name);
                if bare.is_empty() || bare.trim() != bare || bare.contains(char::is_control) {
                    fault(&format!("{field}/{index}"), "give an id, an email or `group:NAME`, with no space around it");
                } else if name.starts_with(END_USER_PREFIX) {
                    fault(
                        &format!("{field}/{index}"),
                        "approvers are staff; for an end user, use `confirmed_by_end_user`",
                    );
                }
            }
        }
        if self.approvers.as_ref().is_some_and(Vec::is_empty) {
            fault("approvers", "nobody could meet this rule: name its approvers, or leave `approvers` out for anybody");
        } else if !(1..=MAX_APPROVERS).contains(&(self.needed() as usize)) {
            fault("quorum", "a `quorum` is at least 1, and at most 100");
        } else if let Some(names) = self.named_people() {
            let people: BTreeSet<_> = names.into_iter().map(str::to_lowercase).collect();
            if let Some(why) = self.quorum_fault(people.len()) {
                fault("quorum", &why);
            }
        }
        if self.confirmed_by_end_user && (self.approvers.is_some() || self.needed() > 1 || self.exclude_requester) {
            let why = "the end user confirms alone; put `approvers`, `quorum` and `exclude_requester` into a rule of their own";
            fault("confirmed_by_end_user", why);
        }
        for (field, length) in [("remind_after", &self.remind_after), ("widen_after", &self.widen_after)] {
            if length.as_deref().is_some_and(|length| duration::of_text(length).is_none_or(|length| length.is_zero())) {
                fault(field, "give a length of time, such as `30m` or `4h`");
            }
        }
        match (&self.widen_after, self.widen_to.is_empty()) {
            (Some(_), true) => fault("widen_after", "`widen_after` needs `widen_to`, the approvers to add"),
            (None, false) => fault("widen_to", "`widen_to` needs `widen_after`, such as `4h`"),
            (Some(_), false) if self.approvers.is_none() && !self.confirmed_by_end_user => {
                fault("widen_to", "without `approvers`, anybody may approve already")
            }
            _ => {}
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn faults(rule: Value) -> String {
        format!("{:?}", from_value::<ApproverRule>(rule).unwrap().check(""))
    }

    #[test]
    fn a_rule_that_nobody_could_meet_is_refused() {
        for (rule, why) in [
            (json!({"approvers": ["ada", "bob"], "quorum": 3}), "names only 2 people"),
            (json!({"approvers": ["ada", "Ada", "ada"], "quorum": 2}), "names only 1 person"),
            (json!({"approvers": []}), "nobody could meet"),
            (json!({"quorum": 0}), "at least 1"),
            (json!({"quorum": 101}), "at most 100"),
            (json!({"approvers": ["a\0b"]}), "/approvers/0"),
            (json!({"approvers": ["group:"]}), "/approvers/0"),
            (json!({"approvers": ["ada", "group: finance"]}), "/approvers/1"),
            (json!({"approvers": ["end-user:ann"]}), "confirmed_by_end_user"),
            (json!({"confirmed_by_end_user": true, "exclude_requester": true}), "confirms alone"),
            (json!({"confirmed_by_end_user": true, "quorum": 2}), "confirms alone"),
            (json!({"remind_after": "soon"}), "length of time"),
            (json!({"approvers": ["ada"], "widen_after": "1h"}), "needs `widen_to`"),
            (json!({"approvers": ["ada"], "widen_to": ["bob"]}), "needs `widen_after`"),
        ] {
            assert!(faults(rule.clone()).contains(why), "{rule}: {}", faults(rule.clone()));
        }
        for rule in [
            json!({"approvers": ["ada", "group:finance"], "quorum": 5, "exclude_requester": true}),
            json!({"approvers": ["ada"], "quorum": 2, "widen_after": "1h", "widen_to": ["bob"]}),
            json!({"quorum": 2, "remind_after": "PT5M"}),
            json!({"confirmed_by_end_user": true, "widen_after": "1d", "widen_to": ["group:support"]}),
        ] {
            assert_eq!(faults(rule), "[]");
        }
    }

    #[test]
    fn a_tasks_approvers_are_known_unless_an_expression_gives_them() {
        let written = |with| ApproverRule::approvers_written_in(&with);
        let rule = written(json!({"approvers": ["ada"], "widenTo": ["bob"], "quorum": 2, "widenAfter": "${ .delay }"}))
            .unwrap();
        assert_eq!((rule.needed(), rule.all_approvers().collect()), (2, vec!["ada", "bob"]));
        assert_eq!(written(json!({"approvers": ["ada", "${ .manager }"]})), None);
        assert_eq!(written(json!({"approvers": ["ada"], "quorum": "${ .count }"})), None);
    }

    #[test]
    fn a_task_has_the_same_settings_and_no_timeout_that_approves_in_their_place() {
        let rule =
            ApproverRule::of_task(&json!({"prompt": "Pay?", "quorum": 2, "remind_after": {"days": 30}})).unwrap();
        assert_eq!((rule.needed(), rule.remind_after_ms()), (2, Some(30 * 86_400_000)));
        assert!(!ApproverRule::of_task(&json!({"approvers": []})).unwrap().is_set());
        for (with, why) in [
            (json!({"approvers": [null]}), "a list of names"),
            (json!({"quorum": "two"}), "a whole number"),
            (json!({"quorum": null}), "a whole number"),
            (json!({"quorum": 2, "on_timeout": "approve"}), "would go on without"),
        ] {
            assert!(format!("{:?}", ApproverRule::of_task(&with).unwrap_err()).contains(why), "{with}");
        }
    }
}
