//! Middleware that checks the hostname of every request, and tells browsers which other origins may call.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, Method, StatusCode,
        header::{self, HeaderName},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use url::Host;

use crate::error::ApiError;

pub struct OriginPolicy {
    pub hosts: AllowedHosts,
    /// Each is an origin as browsers write it, or `*`. With none, CORS is off.
    pub cors_origins: Vec<String>,
}

pub enum AllowedHosts {
    /// Any web page can point a DNS name of its own at loopback, and would then count as this server's own origin.
    Loopback,
    Any,
}

pub(crate) async fn guard(State(policy): State<Arc<OriginPolicy>>, request: Request, next: Next) -> Response {
    let allowed_origin = policy.allowed_origin(request.headers());
    let is_preflight =
        request.method() == Method::OPTIONS && request.headers().contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if !policy.allows_host(&request) {
        let message = "this worker answers only to localhost; for another hostname, set `http.url` in config.toml";
        ApiError::new(StatusCode::MISDIRECTED_REQUEST, "UNKNOWN_HOST", message).into_response()
    } else if is_preflight && allowed_origin.is_none() {
        let message = "this origin is not among `http.cors_origins` in config.toml";
        ApiError::new(StatusCode::FORBIDDEN, "UNKNOWN_ORIGIN", message).into_response()
    } else if is_preflight {
        answer_preflight(request.headers())
    } else {
        next.run(request).await
    };

    let headers = response.headers_mut();
    set(headers, header::CACHE_CONTROL, "no-store, no-transform");
    set(headers, header::X_CONTENT_TYPE_OPTIONS, "nosniff");
    if let Some(origin) = allowed_origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        set(headers, header::ACCESS_CONTROL_EXPOSE_HEADERS, "*");
        headers.append(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

fn answer_preflight(request: &HeaderMap) -> Response {
    let mut headers = HeaderMap::new();
    set(&mut headers, header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE");
    set(&mut headers, header::ACCESS_CONTROL_MAX_AGE, "600");
    // A wildcard would not cover `Authorization`.
    if let Some(requested) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, requested.clone());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: &'static str) {
    headers.insert(name, HeaderValue::from_static(value));
}

impl OriginPolicy {
    fn allowed_origin(&self, request: &HeaderMap) -> Option<HeaderValue> {
        let origin = request.get(header::ORIGIN)?;
        let is_listed = self.cors_origins.iter().any(|listed| listed == "*" || origin == listed);
        if is_listed { Some(origin.clone()) } else { None }
    }

    fn allows_host(&self, request: &Request) -> bool {
        match self.hosts {
            AllowedHosts::Any => true,
            AllowedHosts::Loopback => match hostname(request) {
                Some(Host::Domain(name)) => name == "localhost",
                Some(Host::Ipv4(address)) => address.is_loopback(),
                Some(Host::Ipv6(address)) => address.is_loopback(),
                None => false,
            },
        }
    }
}

fn hostname(request: &Request) -> Option<Host> {
    let authority = match request.uri().authority() {
        Some(authority) => authority.clone(),
        None => Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok()?,
    };
    Host::parse(authority.host()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_header(name: &str, value: &str) -> Request {
        Request::builder().uri("/v1/runs").header(name, value).body(Default::default()).unwrap()
    }

    #[test]
    fn a_worker_on_loopback_answers_only_to_loopbacks_names() {
        let policy = OriginPolicy { hosts: AllowedHosts::Loopback, cors_origins: Vec::new() };
        for host in ["127.0.0.1:7468", "localhost", "LOCALHOST:5173", "[::1]:7468"] {
            assert!(policy.allows_host(&with_header("host", host)), "{host}");
        }
        for host in ["shop.example:7468", "localhost.shop.example", "127.0.0.1.shop.example", "192.0.2.1", ""] {
            assert!(!policy.allows_host(&with_header("host", host)), "{host}");
        }
    }

    #[test]
    fn only_a_listed_origin_is_allowed() {
        let allows = |listed: &[&str], origin: &str| {
            let cors_origins = listed.iter().map(|origin| origin.to_string()).collect();
            let policy = OriginPolicy { hosts: AllowedHosts::Any, cors_origins };
            policy.allowed_origin(with_header("origin", origin).headers()).is_some()
        };
        assert!(!allows(&[], "https://shop.example"));
        assert!(allows(&["https://shop.example"], "https://shop.example"));
        assert!(allows(&["*"], "https://shop.example"));
        for other in ["http://shop.example", "https://shop.example:8443", "https://shop.example.test", "null"] {
            assert!(!allows(&["https://shop.example"], other), "{other}");
        }
    }
}
