//! Works out the URL, the wire format and the credentials for a request to a model.

use std::net::IpAddr;

use abide_proto::{
    failure::{Code, Failure},
    placeholders::Values,
};
use reqwest::{
    Request, Response, Url,
    header::{AUTHORIZATION, HOST, HeaderName, HeaderValue},
};

use crate::{
    Error, Format, Model, Provider, Proxy,
    cloud::{CloudAccess, CloudRoute},
    cloud_settings::Cloud,
};

/// Where and how a request is sent. It does not implement `Debug`, because it holds the key.
pub struct Endpoint {
    pub(crate) url: Url,
    pub(crate) format: Format,
    pub(crate) key: Option<String>,
    pub(crate) is_proxy: bool,
    /// Whether the run gave this address, and not the worker's operator.
    pub(crate) is_chosen_by_caller: bool,
    /// Whether a tenant's request goes out with the worker's credentials, or to a server of the worker's that needs none.
    pub(crate) lends_credentials: bool,
    pub(crate) cloud: Option<CloudRoute>,
    /// Whether another model can take over if this one does not answer.
    pub(crate) has_fallback: bool,
}

impl Endpoint {
    /// Returns the scheme, the host and the port.
    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// With a fallback, a hosted service has only seconds to begin its response.
    pub fn with_fallback(self, has_fallback: bool) -> Self {
        Self { has_fallback, ..self }
    }

    pub fn has_fallback(&self) -> bool {
        self.has_fallback
    }

    /// Whether the address is on this machine or in a private network, as far as its form tells.
    pub(crate) fn is_local(&self) -> bool {
        const LOCAL_DOMAINS: [&str; 6] = [".home.arpa", ".internal", ".lan", ".local", ".localhost", ".svc"];
        let host = self.url.host_str().unwrap_or_default();
        match host.trim_matches(['[', ']']).parse() {
            Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_private() || address.is_unspecified(),
            Ok(IpAddr::V6(address)) => address.is_loopback() || address.is_unique_local(),
            Err(_) => !host.contains('.') || LOCAL_DOMAINS.iter().any(|domain| host.ends_with(domain)),
        }
    }

    /// Returns the tokens and the signature that a cloud identity has put on a request. No run's mask knows them.
    pub(crate) fn issued_credentials(&self, request: &Request) -> Vec<String> {
        if self.cloud.as_ref().is_none_or(|route| route.identity.is_none()) {
            return Vec::new();
        }
        let mut credentials = Vec::new();
        for name in ["authorization", "x-amz-security-token"] {
            let Some(value) = request.headers().get(name).and_then(|value| value.to_str().ok()) else { continue };
            credentials.push(value.to_owned());
            // A provider may quote a token without its scheme.
            credentials.extend(value.rsplit_once(' ').map(|(_, token)| token.to_owned()));
        }
        credentials
    }

    /// Adds the key, a token or a signature. The request must be complete, since a signature covers all of it.
    pub(crate) async fn authorize(&self, request: &mut Request) -> Result<(), Error> {
        // A provider's front end routes by this header, so it could take the credentials to another resource.
        request.headers_mut().remove(HOST);
        if let Some(route) = &self.cloud {
            route.adapt(request)?;
            if let Some(identity) = &route.identity {
                return identity.sign(request).await;
            }
        }
        let Some(key) = &self.key else { return Ok(()) };
        let cloud = self.cloud.as_ref().map(|route| route.cloud);
        let (name, value) = match (cloud, self.format) {
            (None | Some(Cloud::Azure), Format::Anthropic) if !self.is_proxy => {
                (HeaderName::from_static("x-api-key"), key.clone())
            }
            (Some(Cloud::Azure), _) => (HeaderName::from_static("api-key"), key.clone()),
            _ => (AUTHORIZATION, format!("Bearer {key}")),
        };
        let mut value = HeaderValue::try_from(value).expect("a key has only visible characters");
        value.set_sensitive(true);
        request.headers_mut().insert(name, value);
        Ok(())
    }

    /// Has the next request fetch new cloud credentials, after the service has refused the present ones.
    pub(crate) fn forget_token(&self) {
        if let Some(identity) = self.cloud.as_ref().and_then(|route| route.identity.as_ref()) {
            identity.forget();
        }
    }

    /// Converts Bedrock's binary stream. Any other response is returned as it is.
    pub(crate) fn with_server_sent_events(&self, response: Response) -> Response {
        match &self.cloud {
            Some(route) => route.with_server_sent_events(response),
            None => response,
        }
    }
}

/// Exporting a key does nothing for a run that no shell starts.
pub(crate) const WORKERS_KEY_ADVICE: &str = "A run that starts over HTTP, or by itself, uses the worker's own key: \
                                             restart the worker with it, locally by `abide down` and `abide up`";

impl Model {
    /// Returns the model as this address serves it. `openai/NAME` may turn out to be at OpenRouter, for example.
    pub fn served_at(&self, endpoint: &Endpoint) -> Self {
        Self { serving: self.serving_at(&endpoint.url), ..self.clone() }
    }

    /// The caller's values win. The worker's key goes only to the worker's own address.
    pub fn endpoint(&self, caller: &Values, worker: &Values) -> Result<Endpoint, Failure> {
        let Provider { base_url, api_key_env, base_url_env, cloud, .. } = &self.provider_settings;
        let missing = |message: String| Code::LlmMissingApiKey.because(message);
        if let Some(Proxy { url, token_env }) = &self.proxy {
            let token = worker.get(token_env).or(caller.get(token_env));
            let token = token.ok_or_else(|| missing(format!("the proxy needs a token; export {token_env}")))?;
            let root = url.trim_end_matches('/').trim_end_matches("/v1");
            let base = if self.format() == Format::Anthropic { root.to_owned() } else { format!("{root}/v1") };
            let lends_credentials = self.identities.serves_tenants() && worker.contains_key(token_env);
            return Ok(Endpoint { is_proxy: true, lends_credentials, ..self.endpoint_under(&base, Some(token))? });
        }
        if let Some(cloud) = cloud {
            let CloudAccess { url, route, key, is_chosen_by_caller, lends_credentials } =
                cloud.access(self, caller, worker)?;
            let endpoint = self.endpoint_at(url, self.format(), key.as_ref())?;
            return Ok(Endpoint { is_chosen_by_caller, lends_credentials, cloud: Some(route), ..endpoint });
        }

        let default = base_url.as_deref().unwrap_or_default().trim_end_matches('/');
        let set_in = |values: &'_ Values| Some(values.get((*base_url_env)?)?.trim_end_matches('/').to_owned());
        let worker_address = set_in(worker).unwrap_or(default.into());
        let address = set_in(caller).unwrap_or(worker_address.clone());
        let key_variable = api_key_env.as_ref();
        let key = key_variable.map(|name| match (caller.get(name), worker.get(name)) {
            (Some(key), _) => Ok(key),
            (None, Some(key)) if address == worker_address => Ok(key),
            (None, Some(_)) => Err(format!(
                "the run sets {}, and the worker's key is not sent there; export {name} too",
                self.address_setting()
            )),
            (None, None) if address == default => {
                Err(format!("the model {self} needs a key; export {name} and run again. {WORKERS_KEY_ADVICE}"))
            }
            (None, None) => {
                Err(format!("the model {self} needs a key; export {name} (any text, if the server checks none)"))
            }
        });
        // Ollama's own clients take `host` and `host:port`.
        let base = match address.as_str() {
            _ if self.provider != "ollama" => address.clone(),
            host if host.contains("://") => format!("{}/v1", host.trim_end_matches("/v1")),
            host if host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()) => {
                format!("http://{host}/v1")
            }
            host => format!("http://{host}:11434/v1"),
        };
        let endpoint = self.endpoint_under(&base, key.transpose().map_err(missing)?)?;
        // A gateway that asks for no key may still hold the operator's.
        let has_workers_access =
            address == worker_address && key_variable.is_none_or(|name| !caller.contains_key(name));
        Ok(Endpoint {
            is_chosen_by_caller: address != worker_address,
            lends_credentials: has_workers_access && self.identities.serves_tenants(),
            ..endpoint
        })
    }

    /// Adds the path that the providers' own clients add to a base URL.
    fn endpoint_under(&self, base: &str, key: Option<&String>) -> Result<Endpoint, Failure> {
        let format = self.serving_at(&self.parse_address(base)?).format();
        let url = self.parse_address(&format!("{base}{}", format.path()))?;
        self.endpoint_at(url, format, key)
    }

    fn endpoint_at(&self, url: Url, format: Format, key: Option<&String>) -> Result<Endpoint, Failure> {
        let key = key.map(|key| key.trim().to_owned());
        if key.iter().any(|key| !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            let message = format!("{} holds a space or a character that no key has; copy it again", self.key_setting());
            return Err(Code::LlmAuthenticationError.because(message));
        }
        Ok(Endpoint {
            url,
            format,
            key,
            is_proxy: false,
            is_chosen_by_caller: false,
            lends_credentials: false,
            cloud: None,
            has_fallback: false,
        })
    }
}
