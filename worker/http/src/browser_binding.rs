//! Ties a login to the browser that has begun it: which pages may begin one, and the cookie that its callback needs.

use std::time::Duration;

use axum::http::{
    HeaderMap,
    header::{COOKIE, ORIGIN},
};
use url::{Url, form_urlencoded};

pub struct BrowserBinding {
    origins: Vec<String>,
    is_https: bool,
}

impl BrowserBinding {
    pub fn new(address: &str, cors_origins: &[String]) -> Self {
        // With `*`, any page could post its author's token in a visitor's browser, and so collect the visitor's account.
        let mut origins: Vec<String> = cors_origins.iter().filter(|origin| *origin != "*").cloned().collect();
        origins.extend(Url::parse(address).map(|url| url.origin().ascii_serialization()));
        Self { origins, is_https: address.starts_with("https://") }
    }

    pub fn allows(&self, headers: &HeaderMap) -> bool {
        headers.get(ORIGIN).is_some_and(|origin| self.origins.iter().any(|listed| origin == listed))
    }

    /// With the prefix, a browser lets no sibling domain set the cookie.
    fn cookie_name(&self, org: &str, server: &str) -> String {
        let prefix = if self.is_https { "__Host-" } else { "" };
        let encode = |name: &str| form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>();
        format!("{prefix}abide-login.{}.{}", encode(server), encode(org))
    }

    pub fn cookie(&self, org: &str, server: &str, secret: &str, lifetime: Duration) -> String {
        let name = self.cookie_name(org, server);
        let seconds = lifetime.as_secs();
        let secure = if self.is_https { "; Secure" } else { "" };
        format!("{name}={secret}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}")
    }

    pub fn secret_in(&self, headers: &HeaderMap, org: &str, server: &str) -> Option<String> {
        let start = format!("{}=", self.cookie_name(org, server));
        // Another program on the same hostname may have set a cookie that is not ASCII.
        let mut cookies = headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
        let secret = cookies.find_map(|cookie| cookie.trim_ascii().strip_prefix(start.as_bytes()))?;
        String::from_utf8(secret.to_vec()).ok()
    }
}

#[cfg(test)]
mod tests {
    use axum::http::{HeaderName, HeaderValue};

    use super::*;

    fn header(name: HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, HeaderValue::from_bytes(value.as_bytes()).unwrap())])
    }

    #[test]
    fn only_a_named_origin_begins_a_login() {
        let binding = BrowserBinding::new("https://abide.example/api", &["*".into(), "https://app.example".into()]);
        for (origin, is_allowed) in [
            ("https://abide.example", true),
            ("https://app.example", true),
            ("https://other.example", false),
            ("null", false),
            ("*", false),
        ] {
            assert_eq!(binding.allows(&header(ORIGIN, origin)), is_allowed, "{origin}");
        }
        assert!(!binding.allows(&HeaderMap::new()));
    }

    #[test]
    fn a_cookie_is_for_one_server_and_no_sibling_domain_can_set_it() {
        let binding = BrowserBinding::new("https://abide.example", &[]);
        let cookie = binding.cookie("acme", "shop", "secret", Duration::from_secs(600));
        assert!(cookie.starts_with("__Host-") && cookie.ends_with("; HttpOnly; SameSite=Lax; Secure"));
        let pair = cookie.split(';').next().unwrap();
        let sent = header(COOKIE, &format!("name=Zoë; {pair}"));
        assert_eq!(binding.secret_in(&sent, "acme", "shop").as_deref(), Some("secret"));
        assert_eq!(binding.secret_in(&sent, "acme", "mail"), None);
        assert_eq!(binding.secret_in(&header(COOKIE, pair.trim_start_matches("__Host-")), "acme", "shop"), None);
    }
}
