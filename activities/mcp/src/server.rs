//! A server's settings, with its variables filled in.

use std::{path::PathBuf, time::Duration};

use abide_documents::{
    McpServerSpec, OAuth,
    plugin::{DATA_VARIABLES, ROOT_VARIABLES},
};
use abide_executor::{Launch, Package};
use abide_proto::{
    caller::Caller,
    id::Digest,
    placeholders::{Values, expand, placeholders},
};
use abide_rules::plan::Pinned;
use abide_store::{ServerKey, Store};
use serde_json::json;

use crate::keyring::Keyring;

#[derive(Clone)]
pub struct Server {
    pub key: ServerKey,
    pub(crate) store: Store,
    pub(crate) endpoint: Endpoint,
    pub(crate) call_timeout: Duration,
    pub handshake_limit: Duration,
    /// Of a plugin: its files, and the folder for its data.
    package: Option<(Digest, PathBuf)>,
}

#[derive(Clone)]
pub(crate) enum Endpoint {
    Stdio(Box<Launch>),
    Http(Box<Site>),
}

#[derive(Clone)]
pub(crate) struct Site {
    pub url: String,
    pub query: Values,
    /// Not filled in yet, since a token may be among their values.
    headers: Values,
    values: Values,
    /// None if the settings bring a credential of their own.
    pub keyring: Option<Keyring>,
}

impl Server {
    pub fn new(store: &Store, org: &str, pinned: &Pinned<McpServerSpec>, values: &Values, caller: &Caller) -> Self {
        let Pinned { slug, spec, origin, package, plugin, .. } = pinned;
        let data = store.data_folder(org, plugin.as_deref().unwrap_or_default());
        let origin = &package.as_ref().map_or(origin.clone(), |package| store.package_folder(org, package));
        let key = ServerKey { org: org.to_owned(), slug: slug.clone() };
        let mut values = values.clone();
        let declared = caller.values().filter(|(name, _)| spec.env.contains_key(*name));
        values.extend(declared.map(|(name, value)| (name.to_owned(), value.to_owned())));
        if package.is_some() {
            let (root, data) = (origin.display().to_string(), data.display().to_string());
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
                    Some(OAuth { target_env_var: Some(name), oauth_only: false, .. }) => values.contains_key(name),
                    Some(_) => false,
                    None => http.headers.keys().any(|name| name.eq_ignore_ascii_case("authorization")),
                };
                let keyring =
                    (!has_own_credential).then(|| Keyring::new(store, &key, &url, spec.auth.as_ref(), &values));
                let site = Site {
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
            store: store.clone(),
            endpoint,
            call_timeout: seconds(call_timeout, 300),
            handshake_limit,
            package: package.clone().map(|package| (package, data)),
        }
    }

    /// Brings the files of a plugin's program to this machine.
    pub(crate) async fn mount(&self) -> abide_store::Result<()> {
        if let (Some((package, data)), Endpoint::Stdio(_)) = (&self.package, &self.endpoint) {
            self.store.mount(&self.key.org, package).await?;
            std::fs::create_dir_all(data)?;
        }
        Ok(())
    }

    /// Of where calls go.
    pub fn destination(&self) -> Digest {
        self.store.keyed_digest(&match &self.endpoint {
            Endpoint::Stdio(launch) => {
                self.store.without_home(&json!([launch.program, launch.args, launch.folder.to_string_lossy()]))
            }
            Endpoint::Http(site) => json!([site.url, site.query]),
        })
    }

    /// Of what the server knows the caller by. A refreshed token leaves it as it was.
    pub async fn authority(&self) -> abide_store::Result<Digest> {
        let identity = match self.keyring() {
            Some(keyring) => keyring.identity().await?,
            None => None,
        };
        Ok(self.authority_as(identity.as_deref()))
    }

    pub(crate) fn authority_as(&self, identity: Option<&str>) -> Digest {
        self.store.keyed_digest(&match &self.endpoint {
            Endpoint::Stdio(launch) => self.store.without_home(&json!(launch.env)),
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

impl Site {
    pub fn headers(&self, token: Option<&str>) -> Values {
        let target = self.keyring.as_ref().and_then(|keyring| keyring.auth.target_env_var.as_ref());
        let takes_token = |template: &String| placeholders(template).iter().any(|(name, _)| Some(name) == target);
        let (mut templates, mut values) = (self.headers.clone(), self.values.clone());
        match (token, target.filter(|_| self.headers.values().any(takes_token))) {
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
