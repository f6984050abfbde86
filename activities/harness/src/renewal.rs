//! Tells a renewal of the user's tokens from other tokens that a harness, or one of its commands, has put into its copy of the login.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::Value;

/// Codex renews a token in its last five minutes, and Qwen Code in its last 30 seconds.
const NEAR_EXPIRY_SECONDS: i64 = 10 * 60;
/// Codex renews tokens of this age if it cannot read when they expire.
const CODEX_MAX_AGE_SECONDS: i64 = 8 * 24 * 3600;
const CODEX_TOKENS: [&str; 2] = ["/tokens/access_token", "/tokens/id_token"];
const CODEX_ACCOUNT_CLAIMS: [&str; 2] = ["/sub", "/https:~1~1api.openai.com~1auth/chatgpt_account_id"];

/// How a login says when it expires, and whose it is.
#[derive(Clone, Copy)]
pub(crate) enum LoginFormat {
    /// The field at this JSON pointer is the expiry, in milliseconds since 1970. Nothing names the account.
    ExpiryField(&'static str),
    /// The field at this JSON pointer is a JSON Web Token.
    WebToken(&'static str),
    Codex,
}

impl LoginFormat {
    /// `now` is in seconds since 1970. A login whose expiry cannot be read is never renewed.
    pub fn is_renewal(self, original: &Value, copy: &Value, now: i64) -> bool {
        let (Some(old_expiry), Some(new_expiry)) = (self.expiry(original), self.expiry(copy)) else { return false };
        // The new expiry has to be well ahead, so that one renewal cannot follow another at once.
        old_expiry <= now + NEAR_EXPIRY_SECONDS
            && new_expiry > now + 2 * NEAR_EXPIRY_SECONDS
            && self.is_same_account(original, copy)
    }

    /// It is true where the format names no account.
    pub fn is_same_account(self, original: &Value, copy: &Value) -> bool {
        self.account(original) == self.account(copy)
    }

    fn expiry(self, login: &Value) -> Option<i64> {
        match self {
            Self::ExpiryField(field) => Some((login.pointer(field)?.as_f64()? / 1000.0) as i64),
            Self::WebToken(field) => claim(login, field, "/exp")?.as_i64(),
            Self::Codex => {
                // Codex cannot load a login in which this is not a time.
                let last_refresh: Timestamp = login["last_refresh"].as_str()?.parse().ok()?;
                let expiry = claim(login, "/tokens/access_token", "/exp").and_then(|expiry| expiry.as_i64());
                Some(expiry.unwrap_or(last_refresh.as_second() + CODEX_MAX_AGE_SECONDS))
            }
        }
    }

    fn account(self, login: &Value) -> Vec<Option<Value>> {
        match self {
            Self::ExpiryField(_) => Vec::new(),
            Self::WebToken(field) => vec![claim(login, field, "/sub")],
            Self::Codex => {
                let mut account = vec![login.pointer("/tokens/account_id").cloned()];
                for token in CODEX_TOKENS {
                    account.extend(CODEX_ACCOUNT_CLAIMS.map(|name| claim(login, token, name)));
                }
                account
            }
        }
    }
}

/// The token's signature is not checked.
fn claim(login: &Value, token_field: &str, claim_pointer: &str) -> Option<Value> {
    let payload = login.pointer(token_field)?.as_str()?.split('.').nth(1)?;
    let claims: Value = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    claims.pointer(claim_pointer).cloned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOW: i64 = 1_800_000_000;

    #[test]
    fn only_a_login_near_its_expiry_is_renewed_and_only_by_a_later_one() {
        let login = |seconds_left: i64| json!({"expires": (NOW + seconds_left) * 1000});
        let is_renewal = |old, new| LoginFormat::ExpiryField("/expires").is_renewal(&login(old), &login(new), NOW);
        assert!(is_renewal(-86_400, 3600));
        assert!(is_renewal(300, 3600));
        assert!(!is_renewal(3600, 7200));
        assert!(!is_renewal(300, 300));
        assert!(!is_renewal(300, 301));
    }

    #[test]
    fn codex_is_renewed_only_by_tokens_of_the_same_account() {
        let login = |user: &str, account: &str, expiry: i64| {
            let claims =
                json!({"sub": user, "exp": expiry, "https://api.openai.com/auth": {"chatgpt_account_id": account}});
            let token = format!("header.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
            json!({"tokens": {"access_token": token, "id_token": token, "account_id": "team"}, "last_refresh": "2020-01-01T00:00:00Z"})
        };
        let is_renewal = |copy: Value| LoginFormat::Codex.is_renewal(&login("ada", "team", NOW), &copy, NOW);
        assert!(is_renewal(login("ada", "team", NOW + 3600)));
        let far_from_expiry = login("ada", "team", NOW + 3600);
        assert!(!LoginFormat::Codex.is_renewal(&far_from_expiry, &login("ada", "team", NOW + 7200), NOW));
        assert!(!is_renewal(login("bob", "team", NOW + 3600)));
        assert!(!is_renewal(login("ada", "another", NOW + 3600)));
        assert!(!is_renewal(json!({"tokens": {"access_token": "junk", "id_token": "junk", "account_id": "team"}})));
    }
}
