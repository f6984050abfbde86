//! The signature of the webhooks that abide sends, as in Standard Webhooks.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};

/// A secret that is not `whsec_` and base64 is used as it is.
pub fn signature(secret: &str, content: &str) -> String {
    let key =
        secret.strip_prefix("whsec_").and_then(|key| BASE64_STANDARD.decode(key.trim()).ok()).unwrap_or(secret.into());
    format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), content.as_bytes())))
}

#[cfg(test)]
mod tests {
    /// The test vector of Standard Webhooks' own libraries.
    #[test]
    fn signatures_are_those_of_standard_webhooks() {
        let content = r#"msg_p5jXN8AQM9LWM0D4loKWxJek.1614265330.{"test": 2432232314}"#;
        assert_eq!(
            super::signature("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", content),
            "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
        );
    }
}
