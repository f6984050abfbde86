//! What a request for a new token must hold, and what a token's limits allow.

use std::{collections::BTreeSet, time::Duration};

use abide_proto::{access::Permission, actor::END_USER_PREFIX, caller::Caller, names::slugify, placeholders::Values};

const MAX_NAME_BYTES: usize = 256;
const MAX_LISTED_NAMES: usize = 100;

const DEFAULT_END_USER_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_END_USER_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);

/// Checks a token for a member of staff. Each error of this module is a message for whoever asked for the token.
pub fn check_new_token(person: &str, email: Option<&str>, permissions: &BTreeSet<Permission>) -> Result<(), String> {
    if !is_plain_name(person) || !email.is_none_or(is_plain_name) || permissions.is_empty() {
        return Err(format!(
            "a token needs a permission, and a person's id; that and the email are 1 to {MAX_NAME_BYTES} bytes of plain text"
        ));
    }
    for prefix in [END_USER_PREFIX, "group:"] {
        if person.starts_with(prefix) || email.is_some_and(|email| email.starts_with(prefix)) {
            return Err(format!("the name of a member of staff cannot begin with `{prefix}`"));
        }
    }
    if permissions.contains(&Permission::ControlOthers)
        && !permissions.iter().any(|held| held.includes(Permission::Run))
    {
        return Err("`control-others` extends `run`, so give both".into());
    }
    Ok(())
}

/// Checks the permissions of a token that is limited to agents or environments.
pub fn check_limits_can_hold(permissions: &BTreeSet<Permission>) -> Result<(), String> {
    match permissions.iter().find(|held| held.includes(Permission::Apply)) {
        Some(held) => {
            Err(format!("a token with `{held}` could lift any limit to agents or environments, so it takes none"))
        }
        None => Ok(()),
    }
}

pub fn check_end_user_token(id: &str, agents: &[String], metadata: &Values) -> Result<(), String> {
    if !is_plain_name(id) {
        return Err(format!("an end user's id is 1 to {MAX_NAME_BYTES} bytes of plain text"));
    }
    if agents.is_empty() {
        return Err("an end user's token needs the agents that they may start".into());
    }
    if Caller::is_claimed_in(metadata) {
        return Err("the metadata of an end user's token cannot name a sender or an end user".into());
    }
    Ok(())
}

/// The lifetime is limited because the store keeps an end user's token until it expires.
pub fn end_user_lifetime(requested: Option<Duration>) -> Result<Duration, String> {
    let lifetime = requested.unwrap_or(DEFAULT_END_USER_LIFETIME);
    if lifetime.is_zero() || lifetime > MAX_END_USER_LIFETIME {
        return Err("an end user's token lasts from 1 second to 30 days".into());
    }
    Ok(lifetime)
}

/// `what` is the plural by which an error speaks of the names.
pub fn check_names(what: &str, names: &[String]) -> Result<(), String> {
    if names.len() > MAX_LISTED_NAMES || !names.iter().all(|name| is_plain_name(name)) {
        return Err(format!(
            "a token takes up to {MAX_LISTED_NAMES} {what}, each 1 to {MAX_NAME_BYTES} bytes of plain text"
        ));
    }
    Ok(())
}

/// Returns the first name that a limit does not allow. The limit is a list of slugs, and allows all if it is empty.
pub fn first_outside<'a, 'b>(limit: impl IntoIterator<Item = &'b String>, names: &'a [String]) -> Option<&'a String> {
    let limit: BTreeSet<&String> = limit.into_iter().collect();
    if limit.is_empty() {
        return None;
    }
    names.iter().find(|name| !limit.contains(&slugify(name)))
}

fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.len() <= MAX_NAME_BYTES && name.trim() == name && !name.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use abide_proto::actor::END_USER_KEY;

    use super::*;

    #[test]
    fn a_token_needs_a_permission_and_plain_names() {
        let permissions = [Permission::Read].into();
        assert_eq!(check_new_token("ada", None, &permissions), Ok(()));
        assert_eq!(check_new_token(&"x".repeat(256), Some("ada@example.com"), &permissions), Ok(()));
        assert!(check_new_token("ada", None, &[].into()).is_err());
        assert!(check_new_token("ada", None, &[Permission::ControlOthers].into()).is_err());
        for name in ["", " ada", "two\nlines", &"x".repeat(257), "end-user:ann", "group:finance"] {
            assert!(check_new_token(name, None, &permissions).is_err(), "{name}");
            assert!(check_new_token("ada", Some(name), &permissions).is_err(), "{name}");
        }
    }

    #[test]
    fn a_token_that_can_apply_takes_no_limits() {
        assert_eq!(check_limits_can_hold(&[Permission::Run, Permission::EndUsers].into()), Ok(()));
        assert!(check_limits_can_hold(&[Permission::Apply].into()).is_err());
        assert!(check_limits_can_hold(&[Permission::Admin].into()).is_err());
    }

    #[test]
    fn an_end_users_token_has_agents_a_short_life_and_no_other_identity() {
        let agents = ["support".to_owned()];
        assert_eq!(check_end_user_token("ann", &agents, &Values::new()), Ok(()));
        assert!(check_end_user_token("ann ", &agents, &Values::new()).is_err());
        assert!(check_end_user_token("ann", &[], &Values::new()).is_err());
        assert!(check_end_user_token("ann", &agents, &Caller::claim("slack_user_id", "U1")).is_err());
        assert!(check_end_user_token("ann", &agents, &[(END_USER_KEY.into(), "bob".into())].into()).is_err());
        assert_eq!(end_user_lifetime(None), Ok(Duration::from_secs(3600)));
        assert!(end_user_lifetime(Some(Duration::from_secs(31 * 24 * 3600))).is_err());
    }

    #[test]
    fn a_limit_compares_slugs_and_an_empty_one_allows_all() {
        let names = ["Front Desk".to_owned(), "billing".to_owned()];
        assert_eq!(first_outside(&["front-desk".to_owned()], &names), Some(&names[1]));
        assert_eq!(first_outside(&[], &names), None);
    }
}
