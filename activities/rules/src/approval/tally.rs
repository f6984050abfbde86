//! Counts people's approvals against the rules that say who may approve. A call and a task's question share this.
//!
//! Every rule has to be met, and one person's approval counts for each rule that names them.
//!
//! People are matched by keys, such as `person:ada` and `group:finance`. The store indexes the same keys for the inbox.

use std::collections::BTreeSet;

use abide_documents::ToolPin;
use abide_dsl::{
    approver_rule::{ApproverRule, GROUP_PREFIX},
    outcomes::Outcomes,
};
use abide_proto::{
    actor::{Actor, END_USER_PREFIX, end_user_name},
    approvers::{ApprovalChange, ApprovalProgress, MissingApprovals},
    id::Digest,
    json::{items, plain},
    question::{Action, Answer, Request},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Every member of staff has this key.
const ANY_STAFF: &str = "staff";
const PERSON_PREFIX: &str = "person:";

/// A task's form lists under this key the outcomes that need their approvals although they read like a refusal.
pub const ACTIONS_KEY: &str = "x-actions";

/// The rules of one wait, and the approvals so far. Times are in milliseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub rules: Vec<ApproverRule>,
    /// Reminders and widening count from this time.
    since: i64,
    /// People have been told of the reminders and the widening up to this time.
    announced_until: i64,
    votes: Vec<Vote>,
    answer: Option<ProposedAnswer>,
}

/// One person's approval.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Vote {
    name: String,
    keys: BTreeSet<String>,
    at: i64,
}

/// The answer to a task's question that the votes are for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProposedAnswer {
    pub digest: Digest,
    /// Its JSON, with secrets masked.
    pub shown: String,
}

/// What counting needs to know of the run, as it is now.
#[derive(Clone, Debug, Default)]
pub struct TallyContext {
    pub requesters: Vec<Actor>,
    /// The id of the end user who owns the run.
    pub end_user: Option<String>,
    pub now: i64,
}

/// Who can still help to meet one rule: whoever has one of the `admitted` keys, and none of the `barred`.
pub struct Deciders {
    pub admitted: BTreeSet<String>,
    pub barred: BTreeSet<String>,
}

/// Returns the rules of the pins that have any. The pins' conditions have been evaluated.
pub fn rules_of(pins: &[ToolPin]) -> Vec<ApproverRule> {
    let mut rules = Vec::new();
    for pin in pins {
        if pin.rule.is_set() && !rules.contains(&pin.rule) {
            rules.push(pin.rule.clone());
        }
    }
    rules
}

/// Makes sure that an end user's confirmation alone does not meet the rules.
pub fn require_staff(rules: &mut Vec<ApproverRule>) {
    if !rules.is_empty() && rules.iter().all(|rule| rule.confirmed_by_end_user) {
        rules.push(ApproverRule::default());
    }
}

/// Returns the rule of a question that has its approvers only in its form, as those of earlier versions do.
pub fn rule_in_form(request: &Request) -> Option<ApproverRule> {
    let Request::Form { schema, .. } = request else { return None };
    let approvers = schema["x-approvers"].as_array()?.iter().map(plain).collect();
    Some(ApproverRule { approvers: Some(approvers), ..ApproverRule::default() })
}

/// Whether an answer to a task's question is a rejection.
pub fn is_rejection(request: &Request, answer: &Answer) -> bool {
    let (Request::Form { schema, .. }, Action::Accept, Some(content)) = (request, answer.action, &answer.content)
    else {
        return true;
    };
    if items(&schema[ACTIONS_KEY]).any(|action| *action == content["outcome"]) {
        return false;
    }
    let field = &schema["properties"]["outcome"];
    let labelled = items(&field["enum"])
        .enumerate()
        .map(|(index, name)| json!({"name": name, "label": field["enumNames"][index]}));
    content["outcome"].as_str().is_some_and(|chosen| Outcomes::of(&labelled.collect()).stops_the_workflow(chosen))
}

/// Returns all the keys by which a rule can mean this person.
pub fn keys_of(actor: &Actor) -> BTreeSet<String> {
    match actor {
        Actor::EndUser(id) => [end_user_name(id)].into(),
        Actor::Staff(staff) => {
            let names = staff.other_names.iter().chain([&staff.name]).map(|name| person_key(name));
            let groups = staff.groups.iter().map(|group| format!("{GROUP_PREFIX}{group}"));
            names.chain(groups).chain([ANY_STAFF.to_owned()]).collect()
        }
    }
}

/// Names that differ only in case are one person's, as emails are.
fn person_key(name: &str) -> String {
    format!("{PERSON_PREFIX}{}", name.to_lowercase())
}

fn key_of_approver(approver: &str) -> String {
    if approver.starts_with(GROUP_PREFIX) { approver.to_owned() } else { person_key(approver) }
}

/// Returns those of a person's keys that nobody else has.
pub fn own_keys(keys: &BTreeSet<String>) -> BTreeSet<String> {
    keys.iter().filter(|key| *key != ANY_STAFF && !key.starts_with(GROUP_PREFIX)).cloned().collect()
}

fn excluded_keys(rule: &ApproverRule, context: &TallyContext) -> BTreeSet<String> {
    if !rule.exclude_requester {
        return BTreeSet::new();
    }
    context.requesters.iter().flat_map(|requester| own_keys(&keys_of(requester))).collect()
}

fn asks_end_user(rule: &ApproverRule, context: &TallyContext) -> bool {
    rule.confirmed_by_end_user && context.end_user.is_some()
}

impl Tally {
    pub fn new(rules: Vec<ApproverRule>, now: i64) -> Self {
        Self { rules, since: now, announced_until: now, ..Self::default() }
    }

    /// Returns the tally for changed arguments. It has no approval, and its clocks go on.
    pub fn restarted(self, rules: Vec<ApproverRule>) -> Self {
        Self { rules, votes: Vec::new(), ..self }
    }

    /// Adds the rules that it lacks, and returns false if there are none. A call that waited for staff still does.
    pub fn add_rules(&mut self, rules: &[ApproverRule]) -> bool {
        let known = self.rules.len();
        let added: Vec<_> = rules.iter().filter(|rule| !self.rules.contains(rule)).cloned().collect();
        self.rules.extend(added);
        if known == 0 {
            require_staff(&mut self.rules);
        }
        self.rules.len() > known
    }

    /// Succeeds if a rule names this person, which is enough to reject.
    pub fn require_approver(&self, actor: &Actor, context: &TallyContext) -> Result<(), String> {
        let keys = keys_of(actor);
        let is_named = |rule| !self.admitted_keys(rule, context, context.now).is_disjoint(&keys);
        match actor {
            Actor::Staff(_) if self.rules.is_empty() => Ok(()),
            _ if self.rules.iter().any(is_named) => Ok(()),
            Actor::EndUser(_) => Err("this is for staff to decide".into()),
            Actor::Staff(staff) => {
                let progress = self.progress(context);
                Err(format!("you are `{}`, who is not among the approvers: {progress}", staff.name))
            }
        }
    }

    /// Succeeds if this person's approval would count for a rule.
    pub fn require_vote_counts(&self, actor: &Actor, context: &TallyContext) -> Result<(), String> {
        self.require_approver(actor, context)?;
        if self.rules.is_empty() || self.counts_anywhere(&Vote::of(actor, context), context) {
            return Ok(());
        }
        let progress = self.progress(context);
        Err(format!("you have started or steered this run, so others have to approve: {progress}"))
    }

    /// Adds an approval, unless it counts for no rule. It takes the place of the same person's earlier one.
    pub fn add_vote(&mut self, actor: &Actor, context: &TallyContext) {
        let mut vote = Vote::of(actor, context);
        if !self.counts_anywhere(&vote, context) {
            return;
        }
        let own = own_keys(&vote.keys);
        for earlier in self.votes.extract_if(.., |earlier| !earlier.keys.is_disjoint(&own)) {
            vote.keys.extend(earlier.keys);
        }
        self.votes.push(vote);
    }

    /// Sets the answer that the next vote is for. Returns true if that has voided the votes for another.
    pub fn propose(&mut self, answer: ProposedAnswer) -> bool {
        let is_changed = self.answer.as_ref().is_some_and(|earlier| earlier.digest != answer.digest);
        if is_changed {
            self.votes.clear();
        }
        self.answer = Some(answer);
        is_changed
    }

    pub fn is_met(&self, context: &TallyContext) -> bool {
        self.unmet_rules(context).next().is_none()
    }

    pub fn progress(&self, context: &TallyContext) -> ApprovalProgress {
        let missing = self.unmet_rules(context).map(|(rule, count)| {
            let Deciders { admitted, barred } = self.deciders_of(rule, context);
            let listed = self.listed(rule, context.now).filter(|name| !barred.contains(&key_of_approver(name)));
            let excluded = if rule.exclude_requester { &context.requesters[..] } else { &[] };
            MissingApprovals {
                count,
                approvers: listed.cloned().collect(),
                anybody: admitted.contains(ANY_STAFF),
                end_user: asks_end_user(rule, context),
                excluded: excluded.iter().map(Actor::name).filter(|name| !name.starts_with(END_USER_PREFIX)).collect(),
            }
        });
        let counted = self.votes.iter().filter(|vote| self.counts_anywhere(vote, context));
        ApprovalProgress {
            approved_by: counted.map(|vote| vote.name.clone()).collect(),
            missing: missing.collect(),
            answer: self.answer.as_ref().map(|answer| answer.shown.clone()),
        }
    }

    /// Returns an item for each rule that is not met.
    pub fn deciders(&self, context: &TallyContext) -> Vec<Deciders> {
        self.unmet_rules(context).map(|(rule, _)| self.deciders_of(rule, context)).collect()
    }

    /// Returns when people are next to be told of a reminder or of widening.
    pub fn next_announcement(&self, context: &TallyContext) -> Option<i64> {
        self.announcements(context).map(|(at, _)| at).min()
    }

    /// Returns what is due, and notes it as announced. Widening reminds too, so it stands for both.
    pub fn take_announcement(&mut self, context: &TallyContext) -> Option<ApprovalChange> {
        let due = self.announcements(context).filter(|(at, _)| *at <= context.now).map(|(_, change)| change);
        let change = due.max_by_key(|change| *change == ApprovalChange::Widened);
        self.announced_until = context.now;
        change
    }

    fn announcements(&self, context: &TallyContext) -> impl Iterator<Item = (i64, ApprovalChange)> {
        let delays = self.unmet_rules(context).flat_map(|(rule, _)| {
            [(rule.remind_after_ms(), ApprovalChange::Reminded), (rule.widen_after_ms(), ApprovalChange::Widened)]
        });
        let times = delays.filter_map(|(delay, change)| Some((self.since + delay?, change)));
        times.filter(|(at, _)| *at > self.announced_until)
    }

    /// Returns each rule that is not met, with the number of approvals that it lacks.
    fn unmet_rules(&self, context: &TallyContext) -> impl Iterator<Item = (&ApproverRule, u32)> {
        let lacking = self.rules.iter().map(move |rule| {
            let given = self.votes.iter().filter(|vote| self.counts(vote, rule, context)).count();
            (rule, rule.needed().saturating_sub(given as u32))
        });
        lacking.filter(|(_, count)| *count > 0)
    }

    fn deciders_of(&self, rule: &ApproverRule, context: &TallyContext) -> Deciders {
        let mut barred = excluded_keys(rule, context);
        for vote in self.votes.iter().filter(|vote| self.counts(vote, rule, context)) {
            barred.extend(own_keys(&vote.keys));
        }
        Deciders { admitted: self.admitted_keys(rule, context, context.now), barred }
    }

    /// Widening does not reach back to an earlier vote, so time alone never meets a rule. Steering voids a vote.
    fn counts(&self, vote: &Vote, rule: &ApproverRule, context: &TallyContext) -> bool {
        !self.admitted_keys(rule, context, vote.at).is_disjoint(&vote.keys)
            && excluded_keys(rule, context).is_disjoint(&vote.keys)
    }

    fn counts_anywhere(&self, vote: &Vote, context: &TallyContext) -> bool {
        self.rules.iter().any(|rule| self.counts(vote, rule, context))
    }

    fn admitted_keys(&self, rule: &ApproverRule, context: &TallyContext, at: i64) -> BTreeSet<String> {
        let mut keys: BTreeSet<_> = self.listed(rule, at).map(|approver| key_of_approver(approver)).collect();
        if asks_end_user(rule, context) {
            keys.extend(context.end_user.as_deref().map(end_user_name));
        } else if rule.approvers.is_none() {
            keys.insert(ANY_STAFF.into());
        }
        keys
    }

    /// Returns the names and groups that a rule lists at this time.
    fn listed<'a>(&self, rule: &'a ApproverRule, at: i64) -> impl Iterator<Item = &'a String> + use<'a> {
        let is_widened = rule.widen_after_ms().is_some_and(|delay| self.since + delay <= at);
        let added = if is_widened { &rule.widen_to[..] } else { &[] };
        rule.approvers.iter().flatten().chain(added)
    }
}

impl Vote {
    fn of(actor: &Actor, context: &TallyContext) -> Self {
        // Progress goes to the audit log and to Slack, where an end user's id could not be erased.
        let name = if actor.end_user().is_some() { "the end user".into() } else { actor.name() };
        Self { name, keys: keys_of(actor), at: context.now }
    }
}

#[cfg(test)]
mod tests {
    use abide_proto::actor::Staff;
    use serde_json::{Value, from_value};

    use super::*;

    fn tally(rules: Value) -> Tally {
        Tally::new(from_value(rules).unwrap(), 0)
    }

    fn staff(name: &str, other_names: &[&str], groups: &[&str]) -> Actor {
        let set = |texts: &[&str]| texts.iter().map(|text| (*text).to_owned()).collect();
        Actor::Staff(Staff { name: name.into(), other_names: set(other_names), groups: set(groups) })
    }

    fn requested_by(name: &str) -> TallyContext {
        TallyContext { requesters: vec![Actor::staff(name)], ..TallyContext::default() }
    }

    #[test]
    fn a_person_counts_once_under_all_their_names() {
        let context = TallyContext::default();
        let mut tally = tally(json!([{"approvers": ["ada", "bob", "group:finance"], "quorum": 2}]));
        for token in [
            Actor::staff("ada"),
            staff("ada@example.com", &["ada"], &[]),
            staff("Ada@Example.com", &[], &["finance"]),
            Actor::staff("ada"),
        ] {
            tally.add_vote(&token, &context);
        }
        let progress = tally.progress(&context).to_string();
        assert_eq!(progress, "approved by ada; needs 1 approval from bob or group:finance");
        tally.add_vote(&staff("cy", &[], &["finance"]), &context);
        assert!(tally.is_met(&context));
    }

    #[test]
    fn only_those_whom_a_rule_names_decide() {
        let context = TallyContext::default();
        let tally = tally(json!([{"approvers": ["ada", "group:finance"]}]));
        for outsider in [
            Actor::staff("eve"),
            Actor::staff("group:finance"),
            staff("eve", &[], &["ada"]),
            Actor::EndUser("ada".into()),
        ] {
            assert!(tally.require_approver(&outsider, &context).is_err(), "{outsider:?}");
        }
    }

    #[test]
    fn a_requester_may_reject_and_steering_voids_an_approval() {
        let mut tally = tally(json!([{"approvers": ["ada", "bob"], "exclude_requester": true}]));
        let ada = staff("ada@example.com", &["ada"], &[]);
        assert!(tally.require_approver(&ada, &requested_by("ada")).is_ok());
        assert!(tally.require_vote_counts(&ada, &requested_by("ada")).unwrap_err().contains("started or steered"));

        tally.add_vote(&ada, &requested_by("cy"));
        assert!(tally.is_met(&requested_by("cy")));
        let progress = tally.progress(&requested_by("ada@example.com")).to_string();
        assert!(progress.starts_with("needs 1 approval from"), "{progress}");
    }

    #[test]
    fn every_rule_has_to_be_met_and_a_change_voids_the_approvals() {
        let context = TallyContext::default();
        let mut tally = tally(json!([{"quorum": 2}, {"approvers": ["group:legal"]}]));
        for name in ["ada", "bob"] {
            tally.add_vote(&Actor::staff(name), &context);
        }
        assert_eq!(tally.progress(&context).to_string(), "approved by ada, bob; needs 1 approval from group:legal");
        tally.add_vote(&staff("ada", &[], &["legal"]), &context);
        assert!(tally.is_met(&context));
        assert_eq!(tally.clone().restarted(tally.rules.clone()).progress(&context).missing.len(), 2);

        let answer = |text: &str| ProposedAnswer { digest: Digest::of_bytes(text.as_bytes()), shown: text.into() };
        assert!(!tally.propose(answer("pay")) && !tally.propose(answer("pay")) && tally.is_met(&context));
        assert!(tally.propose(answer("hold")) && tally.progress(&context).approved_by.is_empty());
    }

    #[test]
    fn a_rule_reminds_and_widens_once_each_and_time_alone_meets_none() {
        let at = |now| TallyContext { now, ..TallyContext::default() };
        let rule = json!({"approvers": ["ada"], "remind_after": "1s", "widen_after": "2s", "widen_to": ["bob"]});
        let mut tally = tally(json!([rule, {"approvers": ["bob"]}]));
        tally.add_vote(&Actor::staff("bob"), &at(0));
        assert_eq!(tally.next_announcement(&at(0)), Some(1000));
        assert_eq!(tally.take_announcement(&at(999)), None);
        assert_eq!(tally.take_announcement(&at(1000)), Some(ApprovalChange::Reminded));
        assert_eq!(tally.take_announcement(&at(2000)), Some(ApprovalChange::Widened));
        assert_eq!(tally.next_announcement(&at(2000)), None);

        assert_eq!(tally.progress(&at(2000)).missing[0].approvers, ["ada", "bob"]);
        tally.add_vote(&Actor::staff("bob"), &at(2000));
        assert!(tally.is_met(&at(2000)));
    }

    #[test]
    fn only_the_runs_own_end_user_confirms_and_staff_do_where_there_is_none() {
        let context = TallyContext { end_user: Some("ann".into()), ..TallyContext::default() };
        let ann = Actor::EndUser("ann".into());
        let mut confirming = tally(json!([{"confirmed_by_end_user": true}]));
        for other in [Actor::EndUser("Ann".into()), Actor::staff("ann"), Actor::staff("end-user:ann")] {
            assert!(confirming.require_approver(&other, &context).is_err(), "{other:?}");
        }
        assert!(confirming.require_vote_counts(&Actor::staff("ada"), &TallyContext::default()).is_ok());
        confirming.add_vote(&ann, &context);
        assert!(confirming.is_met(&context));

        let mut for_staff = tally(json!([]));
        assert!(for_staff.require_approver(&ann, &context).is_err());
        assert!(for_staff.add_rules(&confirming.rules) && !for_staff.add_rules(&confirming.rules));
        for_staff.add_vote(&ann, &context);
        let progress = for_staff.progress(&context).to_string();
        assert_eq!(progress, "approved by the end user; needs 1 approval from any member of staff");
    }

    #[test]
    fn an_outcome_that_refuses_by_its_name_or_its_label_is_a_rejection() {
        let outcome = json!({"enum": ["pay", "hold", "deny"], "enumNames": ["pay", "Do not pay", "deny"]});
        let form = Request::Form { message: String::new(), schema: json!({"properties": {"outcome": outcome}}) };
        let rejects =
            |name| is_rejection(&form, &Answer { action: Action::Accept, content: Some(json!({"outcome": name})) });
        assert_eq!(["pay", "hold", "deny"].map(rejects), [false, true, true]);
        assert!(is_rejection(&form, &Action::Decline.into()));
    }
}
