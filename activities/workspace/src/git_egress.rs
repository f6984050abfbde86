//! Sends git's connections to a tenant's repository through the egress guard.
//!
//! Checking the repository's address is not enough, since git follows redirects and resolves names by itself.

use abide_egress::{Guard, SocksProxy};
use url::Url;

/// What one run of git needs so that it reaches only what the guard permits. It has to outlive that run.
#[derive(Default)]
pub(crate) struct GitEgress {
    pub settings: Vec<(String, String)>,
    pub env: Vec<(String, String)>,
    proxy: Option<SocksProxy>,
}

impl GitEgress {
    pub async fn for_remote(remote: &str) -> Result<Self, String> {
        let guard = Guard::for_tenants();
        let url = match Url::parse(remote) {
            _ if !guard.is_restricted() => return Ok(Self::default()),
            // Git reads a backslash as part of the user's name, and the guard would read it as the start of the path.
            _ if remote.contains('\\') => return Err("Its address has a backslash.".into()),
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            // Git may understand an address that the guard does not.
            Err(error) if remote.starts_with("http") => return Err(format!("Its address is not valid: {error}.")),
            // Only a worker that lets runs use its own programs and files accepts any other kind of remote.
            _ => return Ok(Self::default()),
        };

        let mut egress = Self::default();
        let upstream = guard.upstream_proxy_for(&url).await.map_err(|error| error.to_string())?;
        if let Some(upstream) = upstream {
            egress.settings.push(("http.proxy".into(), upstream.into()));
            egress.settings.push(("http.followRedirects".into(), "false".into()));
        } else {
            let proxy = SocksProxy::start(guard.clone()).await.map_err(|error| error.to_string())?;
            egress.settings.push(("http.proxy".into(), proxy.url()));
            egress.proxy = Some(proxy);
        }
        // The worker's own list of hosts that need no proxy usually names exactly the inner ones.
        egress.env = ["NO_PROXY", "no_proxy"].map(|name| (name.to_owned(), String::new())).into();
        Ok(egress)
    }

    /// Why a connection failed, which git is not told.
    pub fn last_error(&self) -> Option<String> {
        self.proxy.as_ref()?.last_error()
    }
}
