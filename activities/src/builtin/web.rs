//! `web_fetch`, which reaches only public addresses.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use abide_proto::{builtin::allows_host, failure::root_cause};
use reqwest::{
    Response,
    header::{CONTENT_TYPE, LOCATION},
    redirect::Policy,
};
use url::{Host, Url};

const MOST_BYTES: usize = 2 << 20;
const MOST_REDIRECTS: usize = 5;
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// A redirect is followed on the same host, which has passed the gate, or to one that is allowed.
pub(super) async fn fetch(url: &str, allowed: &[String], is_reachable: fn(IpAddr) -> bool) -> Result<String, String> {
    let work = async {
        let first = Url::parse(url).map_err(|error| format!("This is no URL: {error}."))?;
        let mut url = first.clone();
        for _ in 0..=MOST_REDIRECTS {
            let addresses = addresses(&url, is_reachable).await?;
            if url.host() != first.host() && !allows_host(allowed, &url) {
                return Ok(format!("[This redirects to another host: {url}. Fetch that, if you want it.]"));
            }
            // The addresses that were checked are the ones used. A second lookup, or a proxy's, could give others.
            let client = reqwest::Client::builder().no_proxy().redirect(Policy::none()).user_agent("abide");
            let client =
                client.resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses).build().map_err(failed)?;
            let response = client.get(url.clone()).send().await.map_err(failed)?;
            match response.headers().get(LOCATION).and_then(|next| url.join(next.to_str().ok()?).ok()) {
                Some(next) if response.status().is_redirection() => url = next,
                _ => return read(response).await,
            }
        }
        Err(format!("The page redirects more than {MOST_REDIRECTS} times."))
    };
    tokio::time::timeout(TIME_LIMIT, work).await.unwrap_or(Err("The page did not come within 30 s.".into()))
}

async fn addresses(url: &Url, is_reachable: fn(IpAddr) -> bool) -> Result<Vec<SocketAddr>, String> {
    let port = url.port_or_known_default().unwrap_or_default();
    let addresses: Vec<SocketAddr> = match url.host().filter(|_| matches!(url.scheme(), "http" | "https")) {
        None => return Err("Only http and https can be fetched.".into()),
        Some(Host::Ipv4(address)) => vec![(address, port).into()],
        Some(Host::Ipv6(address)) => vec![(address, port).into()],
        Some(Host::Domain(name)) => tokio::net::lookup_host((name, port))
            .await
            .map_err(|error| format!("`{name}` was not found: {error}."))?
            .collect(),
    };
    match addresses.iter().all(|address| is_reachable(address.ip())) {
        true => Ok(addresses),
        false => Err(format!("{url} is at a private, loopback or link-local address, and is not fetched.")),
    }
}

async fn read(mut response: Response) -> Result<String, String> {
    let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default().to_owned();
    let (status, mut bytes) = (response.status(), Vec::new());
    while bytes.len() <= MOST_BYTES
        && let Some(piece) = response.chunk().await.map_err(failed)?
    {
        bytes.extend(piece);
    }
    let note = if bytes.len() > MOST_BYTES { "\n[The page is cut here, at 2 MiB.]" } else { "" };
    bytes.truncate(MOST_BYTES);
    if bytes.contains(&0) {
        return Err(format!("The page is not text ({kind})."));
    }
    let convert = move || {
        let plain = kind.contains("html").then(|| html2text::from_read(&bytes[..], 200).ok()).flatten();
        plain.unwrap_or_else(|| String::from_utf8_lossy(&bytes).into_owned())
    };
    let text = tokio::task::spawn_blocking(convert).await.map_err(|_| "The page cannot be read.")? + note;
    if status.is_success() { Ok(text) } else { Err(format!("The server answered {status}.\n{text}")) }
}

fn failed(error: reqwest::Error) -> String {
    format!("The page cannot be fetched: {}.", root_cause(&error))
}

/// By IANA's registries of addresses for special purposes.
pub(super) fn is_public(address: IpAddr) -> bool {
    let embedded = |high: u16, low: u16| is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into());
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let is_reserved =
                matches!(v4.octets(), [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]);
            !(is_reserved || v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_documentation())
        }
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 and 6to4.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            [0x2001, ..0x200 | 0xdb8, ..] => false,
            [first, ..] => (0x2000..0x3fff).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use axum::{
        Router,
        extract::Path,
        response::{Html, Redirect},
        routing::get,
    };

    use super::*;

    #[test]
    fn only_public_addresses_pass() {
        let private = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.1.1 172.31.0.1 192.168.0.1 198.18.0.1 224.0.0.1 255.255.255.255 \
                       :: ::1 ::ffff:10.0.0.1 64:ff9b::7f00:1 2002:c0a8:1:: 2001::1 fd00::1 fe80::1 ff02::1";
        for address in private.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in ["1.2.3.4", "100.128.0.1", "172.32.0.1", "::ffff:1.2.3.4", "64:ff9b::102:304", "2a00::1"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[tokio::test]
    async fn each_hop_is_checked() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let router = Router::new()
            .route("/page", get(async || Html("<script>hidden()</script><p>Fish &amp; chips</p>")))
            .route("/huge", get(async || "x".repeat(2 * MOST_BYTES)))
            .route("/loop", get(async || Redirect::to("/loop")))
            .route(
                "/to/{host}",
                get(move |Path::<String>(host)| async move { Redirect::to(&format!("http://{host}:{port}/page")) }),
            );
        tokio::spawn(axum::serve(listener, router).into_future());
        // Here, this one address plays the public ones.
        let is_ours: fn(IpAddr) -> bool = |address| address == Ipv4Addr::LOCALHOST || address.is_ipv6();
        let get = async |path: &str, allowed: &[String]| {
            fetch(&format!("http://127.0.0.1:{port}{path}"), allowed, is_ours).await
        };

        assert_eq!(get("/to/127.0.0.1", &[]).await.unwrap(), "Fish & chips\n");
        assert!(get("/to/127.0.0.2", &["127.0.0.2".into()]).await.unwrap_err().contains("is not fetched"));
        assert!(get("/to/localhost", &[]).await.unwrap().contains("redirects to another host"));
        assert_eq!(get("/to/localhost", &["localhost".into()]).await.unwrap(), "Fish & chips\n");
        assert!(get("/loop", &[]).await.unwrap_err().contains("more than 5 times"));
        assert!(get("/huge", &[]).await.unwrap().ends_with("x\n[The page is cut here, at 2 MiB.]"));
        for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
            let refusal = fetch(&format!("http://{host}:{port}/page"), &[], is_public).await.unwrap_err();
            assert!(refusal.contains("is not fetched"), "{host}: {refusal}");
        }
    }
}
