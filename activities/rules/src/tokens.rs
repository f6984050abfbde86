//! What a request for a new token must hold.

const MAX_NAME_BYTES: usize = 256;

/// The error is a message for whoever asked for the token.
pub fn check_new_token(person: &str, email: Option<&str>, permissions: &[String]) -> Result<(), String> {
    if is_plain_name(person) && email.is_none_or(is_plain_name) && !permissions.is_empty() {
        return Ok(());
    }
    Err(format!(
        "a token needs a permission, and a person's id; that and the email are 1 to {MAX_NAME_BYTES} bytes of plain text"
    ))
}

fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.len() <= MAX_NAME_BYTES && name.trim() == name && !name.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_needs_a_permission_and_plain_names() {
        let permissions = ["read".to_owned()];
        assert_eq!(check_new_token("ada", None, &permissions), Ok(()));
        assert_eq!(check_new_token(&"x".repeat(256), Some("ada@example.com"), &permissions), Ok(()));
        assert!(check_new_token("ada", None, &[]).is_err());
        for name in ["", " ada", "two\nlines", &"x".repeat(257)] {
            assert!(check_new_token(name, None, &permissions).is_err(), "{name}");
            assert!(check_new_token("ada", Some(name), &permissions).is_err(), "{name}");
        }
    }
}
