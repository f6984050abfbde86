//! A server's settings, with its variables filled in.

use std::{path::PathBuf, sync::Arc, time::Duration};

use abide_dispatch::mcp_store::{McpStore, ServerKey};
use abide_documents::{
    McpServerSpec, OAuth,
    plugin::{DATA_VARIABLES, ROOT_VARIABLES},
};
use abide_executor::{Launch, Package};
use abide_proto::{
    caller::Caller,
    id::Digest,
    placeholders::{Values, expand, placeholders},
    store_error::StoreResult,
};
use abide_rules::plan::Frozen;
use rmcp::model::ProtocolVersion;
use serde_json::json;

use crate::keyring::Keyring;

#[derive(Clone)]
pub struct Server {
    pub key: ServerKey,
    pub(crate) store: Arc<dyn McpStore>,
    pub(crate) endpoint: Endpoint,
    pub(crate) call_timeout: Duration,
    pub handshake_limit: Duration,
    /// The name and the version that a workflow's task gives the client, in place of abide's.
    pub client_info: Option<(String, String)>,
    /// The revision of the protocol that a workflow's task asks for.
    pub protocol_version: Option<String>,
    /// A workflow's task that gets its own tokens says here whose they are, since the headers change with each token.
    pub account: Option<Digest>,
    /// A plugin's server has the digest of its files, and the folder for its data.
    package: Option<(Digest, PathBuf)>,
}

#[derive(Clone)]
pub(crate) enum Endpoint {
    Stdio(Box<Launch>),
    Http(Box<HttpEndpoint>),
}

/// The address and the credentials of an HTTP server.
#[derive(Clone)]
pub(crate) struct HttpEndpoint {
    pub url: String,
    pub query: Values,
    /// These are not filled in yet, since a token may be among their values.
    headers: Values,
    values: Values,
    /// This is None if the settings bring a credential of their own.
    pub keyring: Option<Keyring>,
}

impl Server {
    pub fn new(
        store: &(impl McpStore + Clone + 'static),
        org: &str,
        pinned: &Frozen<McpServerSpec>,
        values: &Values,
        caller: &Caller,
    ) -> Self {
        let store: Arc<dyn McpStore> = Arc::new(store.clone());
        let Frozen { slug, spec, origin, package, plugin, .. } = pinned;
        let data = store.data_folder(org, plugin.as_deref().unwrap_or_default());
        let origin = &package.as_ref().map_or(origin.clone(), |package| store.package_folder(org, package));
        let key = ServerKey { org: org.to_owned(), slug: slug.clone() };
        let mut values = values.clone();
        let declared = caller.values().filter(|(name, _)| spec.env.contains_key(*name));
        values.extend(declared.map(|(name, value)| (name.to_owned(), value.to_owned())));
        if package.is_some() {
            let root = origin.display().to_string();
            let data = data.display().to_string();
            values.extend(
                ROOT_VARIABLES
                    .map(|name| (name.into(), root.clone()))
                    .into_iter()
                    .chain(DATA_VARIABLES.map(|name| (name.into(), data.clone()))),
            );
        }
        let seconds = |given: u32, default: u32| Duration::from_secs(if given == 0 { default } else { given }.into());

        let (endpoint, call_timeout, handshake_limit) = match (&spec.stdio, &spec.http) {
            (Some(stdio), _) => {
                let mut env = values.clone();
                env.extend(fill(&stdio.env, &values));
                // Not even the server's own file says who the caller is.
                for (name, value) in caller.values() {
                    env.entry(name.to_owned()).and_modify(|given| *given = value.to_owned());
                }
                let launch = Launch {
                    program: expand(&stdio.command, &values),
                    args: stdio.args.iter().map(|arg| expand(arg, &values)).collect(),
                    folder: stdio
                        .working_dir
                        .as_ref()
                        .map_or(origin.clone(), |folder| origin.join(expand(folder, &values))),
                    env,
                    confinement: None,
                    has_no_input: false,
                    package: package.as_ref().map(|package| Package {
                        digest: package.to_string(),
                        root: origin.clone(),
                        data: data.clone(),
                    }),
                };
                // `npx` or `uvx` may have to download the server first.
                (Endpoint::Stdio(launch.into()), stdio.timeout_seconds, seconds(stdio.connect_timeout_seconds, 270))
            }
            (None, Some(http)) => {
                let url = expand(&http.url, &values);
                let has_own_credential = match &spec.auth {
                    Some(OAuth { target_env_var: Some(name), oauth_only: false, per_user: false, .. }) => {
                        values.contains_key(name)
                    }
                    Some(_) => false,
                    // An API does not say by itself how to log in to it.
                    None if spec.toolset.is_some() => true,
                    None => http.headers.keys().any(|name| name.eq_ignore_ascii_case("authorization")),
                };
                let keyring =
                    (!has_own_credential).then(|| Keyring::new(store.clone(), &key, &url, spec.auth.as_ref(), &values));
                let site = HttpEndpoint {
                    query: fill(&http.query_params, &values),
                    url,
                    headers: http.headers.clone(),
                    values,
                    keyring,
                };
                (Endpoint::Http(Box::new(site)), http.timeout_seconds, seconds(http.connect_timeout_seconds, 30))
            }
            (None, None) => unreachable!("a server without a transport does not pass validation"),
        };
        Self {
            key,
            store,
            endpoint,
            call_timeout: seconds(call_timeout, 300),
            handshake_limit,
            client_info: None,
            protocol_version: None,
            account: None,
            package: package.clone().map(|package| (package, data)),
        }
    }

    /// Says whose login to use, if the server has one for each user. Without a user, such a server cannot be reached.
    pub fn with_login_user(mut self, user: Option<&str>) -> Self {
        if let Endpoint::Http(site) = &mut self.endpoint
            && let Some(keyring) = &mut site.keyring
            && let Some(user) = user
        {
            keyring.set_user(user);
        }
        self
    }

    /// Returns the revision that is asked for, if it is one with `initialize`.
    pub(crate) fn version_for_initialize(&self) -> Option<ProtocolVersion> {
        let version: ProtocolVersion = serde_json::from_value(json!(self.protocol_version.as_ref()?)).ok()?;
        if version.has_initialize() { Some(version) } else { None }
    }

    /// Brings the files of a plugin's program to this machine.
    pub(crate) async fn mount(&self) -> StoreResult<()> {
        if let (Some((package, data)), Endpoint::Stdio(_)) = (&self.package, &self.endpoint) {
            self.store.unpack_package(&self.key.org, package).await?;
            std::fs::create_dir_all(data)?;
        }
        Ok(())
    }

    /// Returns a digest of where calls go.
    pub fn destination(&self) -> Digest {
        self.store.keyed_digest(&match &self.endpoint {
            Endpoint::Stdio(launch) => self.store.with_plugin_folder_placeholder(&json!([
                launch.program,
                launch.args,
                launch.folder.to_string_lossy()
            ])),
            Endpoint::Http(site) => json!([site.url, site.query]),
        })
    }

    /// Returns a digest of what the server knows the caller by. A refreshed token leaves it as it was.
    pub async fn authority(&self) -> StoreResult<Digest> {
        let identity = match self.keyring() {
            Some(keyring) => keyring.identity().await?,
            None => None,
        };
        Ok(self.authority_as(identity.as_deref()))
    }

    pub(crate) fn authority_as(&self, identity: Option<&str>) -> Digest {
        if let Some(account) = &self.account {
            return account.clone();
        }
        self.store.keyed_digest(&match &self.endpoint {
            Endpoint::Stdio(launch) => self.store.with_plugin_folder_placeholder(&json!(launch.env)),
            Endpoint::Http(site) => json!([site.headers(None), identity]),
        })
    }

    pub(crate) fn keyring(&self) -> Option<&Keyring> {
        match &self.endpoint {
            Endpoint::Stdio(_) => None,
            Endpoint::Http(site) => site.keyring.as_ref(),
        }
    }
}

impl HttpEndpoint {
    pub fn headers(&self, token: Option<&str>) -> Values {
        let target = self.keyring.as_ref().and_then(|keyring| keyring.auth.target_env_var.as_ref());
        let takes_token = |template: &String| placeholders(template).iter().any(|(name, _)| Some(name) == target);
        let mut templates = self.headers.clone();
        let mut values = self.values.clone();
        let used_target = if self.headers.values().any(takes_token) { target } else { None };
        match (token, used_target) {
            (None, _) => templates.retain(|_, template| !takes_token(template)),
            (Some(token), Some(target)) => drop(values.insert(target.clone(), token.into())),
            (Some(token), None) => {
                templates.retain(|name, _| !name.eq_ignore_ascii_case("authorization"));
                return fill(&templates, &values)
                    .into_iter()
                    .chain([("Authorization".into(), format!("Bearer {token}"))])
                    .collect();
            }
        }
        fill(&templates, &values)
    }
}

fn fill(templates: &Values, values: &Values) -> Values {
    templates.iter().map(|(name, template)| (name.clone(), expand(template, values))).collect()
}
