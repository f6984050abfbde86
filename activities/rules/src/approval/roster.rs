//! Tells from an organisation's tokens whether enough people could meet a rule for approvers.

use std::collections::BTreeSet;

use abide_dsl::approver_rule::{ApproverRule, GROUP_PREFIX};
use abide_proto::access::{Permission, Token};
use jiff::Timestamp;

/// An organisation's staff, as their tokens show them.
pub struct Roster {
    people: Vec<Person>,
    /// Whether anybody may approve except the person who applies the rule. Until then, documents may come before tokens.
    has_other_approvers: bool,
}

#[derive(Default)]
struct Person {
    /// Their ids and emails, in lower case.
    names: BTreeSet<String>,
    may_approve: bool,
    /// The groups of the tokens with which they may approve.
    groups: BTreeSet<String>,
}

impl Person {
    fn is_meant_by(&self, approver: &str) -> bool {
        match approver.strip_prefix(GROUP_PREFIX) {
            Some(group) => self.groups.contains(group),
            None => self.names.contains(&approver.to_lowercase()),
        }
    }
}

impl Roster {
    /// `applier` is the name of whoever applies the rules.
    pub fn new(tokens: &[Token], applier: &str, now: Timestamp) -> Self {
        let is_in_force = |token: &Token| token.revoked_at.is_none() && token.expires_at.is_none_or(|end| now < end);
        let mut people = Vec::new();
        for token in tokens {
            let names = token.email.iter().chain([&token.person]).map(|name| name.to_lowercase()).collect();
            let may_approve =
                is_in_force(token) && token.permissions.iter().any(|held| held.includes(Permission::Approve));
            let groups = if may_approve { token.groups.clone() } else { BTreeSet::new() };
            add_person(&mut people, Person { names, may_approve, groups });
        }
        // Whoever applies without a token of their own has the home's, which may approve.
        if !tokens.iter().any(|token| is_in_force(token) && token.email.as_ref().unwrap_or(&token.person) == applier) {
            add_person(
                &mut people,
                Person { names: [applier.to_lowercase()].into(), may_approve: true, ..Person::default() },
            );
        }
        let has_other_approvers = people.iter().any(|person| person.may_approve && !person.is_meant_by(applier));
        Self { people, has_other_approvers }
    }

    /// Says why nobody could meet the rule, if that is so.
    pub fn refusal(&self, rule: &ApproverRule) -> Option<String> {
        if let Some(names) = rule.named_people() {
            let first_name_of =
                |name: &str| self.people.iter().find(|person| person.is_meant_by(name))?.names.first().cloned();
            let people: BTreeSet<_> =
                names.iter().map(|name| first_name_of(name).unwrap_or(name.to_lowercase())).collect();
            if let Some(why) = rule.quorum_fault(people.len()) {
                return Some(format!("{why}; ids and emails that share a token are one person's"));
            }
        }
        if !self.has_other_approvers {
            return None;
        }
        Some(format!("nobody could meet this rule: {}", self.shortage(rule)?))
    }

    /// Says what a rule that is not refused still lacks.
    pub fn warning(&self, rule: &ApproverRule) -> Option<String> {
        match self.shortage(rule) {
            Some(shortage) => Some(format!("nobody can meet this rule yet: {shortage}")),
            None => self.approvers_without_token(rule),
        }
    }

    fn shortage(&self, rule: &ApproverRule) -> Option<String> {
        let is_listed =
            |person: &Person| rule.approvers.is_none() || rule.all_approvers().any(|name| person.is_meant_by(name));
        let available = self.people.iter().filter(|person| person.may_approve && is_listed(person)).count();
        let needed = rule.needed() as usize;
        // The home's own token, or an end user, can always meet a rule that asks for one approval from anybody.
        if available >= needed || (rule.approvers.is_none() && needed == 1) {
            return None;
        }
        let cause = self.approvers_without_token(rule).unwrap_or("too few people have the permission `approve`".into());
        Some(format!("its quorum is {needed}, and {available} could approve; {cause} (see `abide token create`)"))
    }

    fn approvers_without_token(&self, rule: &ApproverRule) -> Option<String> {
        let has_token = |name: &str| self.people.iter().any(|person| person.may_approve && person.is_meant_by(name));
        let lacking: Vec<_> =
            rule.all_approvers().filter(|name| !has_token(name)).map(|name| format!("`{name}`")).collect();
        if lacking.is_empty() {
            return None;
        }
        Some(format!("there is no token with the permission `approve` for {}", lacking.join(", ")))
    }
}

/// Those who share a name with the new person are that person.
fn add_person(people: &mut Vec<Person>, mut new: Person) {
    let names = new.names.clone();
    for same in people.extract_if(.., |known| !known.names.is_disjoint(&names)) {
        new.names.extend(same.names);
        new.groups.extend(same.groups);
        new.may_approve |= same.may_approve;
    }
    people.push(new);
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const PAST: &str = "2020-01-01T00:00:00Z";

    fn roster(tokens: Value) -> Roster {
        let token = |given: &Value| {
            let mut token = json!({
                "id": "", "org": "", "permissions": ["approve"], "groups": [], "agents": [], "environments": [],
                "end_user": false, "metadata": {}, "created_by": "", "created_at": PAST,
            });
            token.as_object_mut().unwrap().extend(given.as_object().unwrap().clone());
            from_value(token).unwrap()
        };
        let tokens: Vec<Token> = tokens.as_array().unwrap().iter().map(token).collect();
        Roster::new(&tokens, "owner", Timestamp::now())
    }

    fn rule(settings: Value) -> ApproverRule {
        from_value(settings).unwrap()
    }

    #[test]
    fn a_rule_is_refused_unless_enough_different_people_may_approve() {
        let roster = roster(json!([
            {"person": "bob", "email": "bob@example.com"},
            {"person": "bob", "groups": ["finance"]},
            {"person": "cy", "groups": ["finance"], "permissions": ["read"]},
            {"person": "dan", "revoked_at": PAST},
            {"person": "eve", "expires_at": PAST},
        ]));
        for (settings, why) in [
            (json!({"approvers": ["Bob", "bob@example.com"], "quorum": 2}), "names only 1 person"),
            (json!({"approvers": ["bob", "group:finance"], "quorum": 2}), "and 1 could approve"),
            (json!({"approvers": ["group:legal"]}), "`group:legal`"),
            (json!({"approvers": ["cy", "dan", "eve", "bbo"]}), "`cy`, `dan`, `eve`, `bbo`"),
            (json!({"quorum": 3}), "too few people"),
        ] {
            let refusal = roster.refusal(&rule(settings)).unwrap();
            assert!(refusal.contains("nobody could meet") && refusal.contains(why), "{refusal}");
        }
        for settings in
            [json!({"quorum": 2}), json!({"approvers": ["owner"], "widen_to": ["group:finance"], "quorum": 2})]
        {
            let rule = rule(settings);
            assert_eq!((roster.refusal(&rule), roster.warning(&rule)), (None, None));
        }
        let misspelt = rule(json!({"approvers": ["bob", "cyy"]}));
        assert!(roster.refusal(&misspelt).is_none() && roster.warning(&misspelt).unwrap().contains("`cyy`"));
    }

    #[test]
    fn documents_may_come_before_the_first_approvers_token() {
        let roster = roster(json!([]));
        let rule = rule(json!({"approvers": ["ada", "group:finance"], "quorum": 2}));
        assert!(roster.refusal(&rule).is_none() && roster.warning(&rule).unwrap().contains("yet"));
    }
}
