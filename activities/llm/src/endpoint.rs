//! Works out the URL, the wire format and the key for a request to a model.

use abide_proto::{
    failure::{Code, Failure},
    placeholders::Values,
};
use reqwest::Url;

use crate::{Format, Model, Provider, Proxy, provider::OPENAI};

/// Where and how a request is sent. It does not implement `Debug`, because it holds the key.
pub struct Endpoint {
    pub(crate) url: Url,
    pub(crate) format: Format,
    pub(crate) key: Option<String>,
    pub(crate) is_proxy: bool,
    /// Whether the run gave this address, and not the worker's operator.
    pub(crate) is_chosen_by_caller: bool,
}

impl Model {
    /// The caller's values win. The worker's key goes only to the worker's own address.
    pub fn endpoint(&self, caller: &Values, worker: &Values) -> Result<Endpoint, Failure> {
        let Provider { format, base_url, api_key_env, base_url_env } = &self.provider_settings;
        let format_at =
            |address: &str| format.unwrap_or(if address == OPENAI { Format::Responses } else { Format::Chat });
        let missing = |message: String| Code::LlmMissingApiKey.because(message);
        if let Some(Proxy { url, token_env }) = &self.proxy {
            let token = worker.get(token_env).or(caller.get(token_env));
            let token = token.ok_or_else(|| missing(format!("the proxy needs a token; export {token_env}")))?;
            let format = format_at(url);
            let root = url.trim_end_matches('/').trim_end_matches("/v1");
            let base = if format == Format::Anthropic { root.to_owned() } else { format!("{root}/v1") };
            return self.build_endpoint(&base, format, Some(token), true);
        }

        let default = base_url.as_deref().unwrap_or_default().trim_end_matches('/');
        let set_in = |values: &'_ Values| Some(values.get((*base_url_env)?)?.trim_end_matches('/').to_owned());
        let worker_address = set_in(worker).unwrap_or(default.into());
        let address = set_in(caller).unwrap_or(worker_address.clone());
        let key = api_key_env.as_ref().map(|name| match (caller.get(name), worker.get(name)) {
            (Some(key), _) => Ok(key),
            (None, Some(key)) if address == worker_address => Ok(key),
            (None, Some(_)) => Err(format!(
                "the run sets {}, and the worker's key is not sent there; export {name} too",
                self.address_setting()
            )),
            (None, None) if address == default => {
                Err(format!("the model {self} needs a key; export {name} and run again"))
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
        let endpoint = self.build_endpoint(&base, format_at(&address), key.transpose().map_err(missing)?, false)?;
        Ok(Endpoint { is_chosen_by_caller: address != worker_address, ..endpoint })
    }

    fn build_endpoint(
        &self,
        base: &str,
        format: Format,
        key: Option<&String>,
        is_proxy: bool,
    ) -> Result<Endpoint, Failure> {
        let key = key.map(|key| key.trim().to_owned());
        if key.iter().any(|key| !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            let message = format!("{} holds a space or a character that no key has; copy it again", self.key_setting());
            return Err(Code::LlmAuthenticationError.because(message));
        }
        // The paths that the providers' own clients add.
        let path = match format {
            Format::Anthropic => "/v1/messages",
            Format::Chat => "/chat/completions",
            Format::Responses => "/responses",
        };
        let url = Url::parse(&format!("{base}{path}")).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Code::LlmBadRequest
                .because(format!("{} must be a URL that starts with http:// or https://", self.address_setting()))
        })?;
        Ok(Endpoint { url, format, key, is_proxy, is_chosen_by_caller: false })
    }

    /// Names the setting that holds the address, for error messages.
    pub(crate) fn address_setting(&self) -> &'static str {
        if self.proxy.is_some() {
            "the proxy's `url`"
        } else {
            self.provider_settings.base_url_env.unwrap_or("the provider's `base_url`")
        }
    }

    pub(crate) fn key_setting(&self) -> &str {
        self.proxy
            .as_ref()
            .map(|proxy| &proxy.token_env)
            .or(self.provider_settings.api_key_env.as_ref())
            .map_or("the server's settings", String::as_str)
    }
}
