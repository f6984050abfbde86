//! The ranges of addresses are tested without any I/O. Every connection goes to a server on loopback that the test started.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{
    Router,
    extract::{RawQuery, Request},
    response::Redirect,
    routing::get,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    guard::{Route, is_own_address},
    *,
};

fn entries(texts: &[&str]) -> Vec<Destination> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

fn allowing(texts: &[&str]) -> Guard {
    Guard::new(Settings { allow: entries(texts), ..Settings::default() })
}

fn client(guard: Guard) -> HttpClient {
    HttpClient::new(guard, |builder| builder)
}

/// `/to?URL` redirects, and any other path answers with the request's `Authorization`.
struct Server {
    port: u16,
    answers: Arc<AtomicUsize>,
}

impl Server {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), answers: Arc::default() };
        let answers = server.answers.clone();
        let answer = move |request: Request| {
            answers.fetch_add(1, Ordering::SeqCst);
            let authorization = request.headers().get("authorization").map_or("none", |value| value.to_str().unwrap());
            std::future::ready(authorization.to_owned())
        };
        let router = Router::new()
            .route("/to", get(async |RawQuery(target): RawQuery| Redirect::to(&target.unwrap())))
            .route("/loop", get(async || Redirect::to("/loop")))
            .fallback(answer);
        tokio::spawn(axum::serve(listener, router).into_future());
        server
    }

    fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    fn answers(&self) -> usize {
        self.answers.load(Ordering::SeqCst)
    }
}

#[test]
fn only_public_addresses_are_public() {
    let inner = "0.0.0.0 0.1.2.3 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.9.9.9 168.63.129.16 169.254.1.1 \
                 172.16.0.0 172.31.255.255 192.0.0.8 192.0.2.1 192.168.0.1 198.18.0.1 198.19.255.255 224.0.0.1 240.0.0.1 \
                 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 2002:c0a8:1:: 2001::1 \
                 2001:db8::1 3fff::1 fc00::1 fd00::1 fe80::1 fec0::1 ff02::1";
    for address in inner.split_whitespace() {
        assert!(!is_public(address.parse().unwrap()), "{address}");
    }
    let public = "1.2.3.4 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.20.0.0 \
                  223.255.255.255 ::ffff:1.2.3.4 64:ff9b::102:304 2002:102:304:: 2001:200::1 2a00::1";
    for address in public.split_whitespace() {
        assert!(is_public(address.parse().unwrap()), "{address}");
    }
}

#[test]
fn an_exception_covers_what_it_names_and_no_more() {
    let guard = Guard::new(Settings {
        allow: entries(&[
            "10.1.0.0/16",
            "10.2.0.1:80",
            "[fd00::1]:80",
            "Tools.Internal",
            "*.corp.example:443",
            "1.2.3.4",
        ]),
        deny: entries(&["1.2.3.0/24", "2a00:1::/32"]),
        proxy: None,
    });
    let cases = [
        (None, "10.1.255.1:22", true),
        (None, "[::ffff:10.1.0.1]:22", true),
        (None, "10.2.0.1:80", true),
        (None, "10.2.0.1:81", false),
        (None, "10.2.0.2:80", false),
        (None, "[fd00::1]:80", true),
        (None, "[fd00::1]:81", false),
        (Some("tools.internal."), "10.9.9.9:1", true),
        (Some("x.tools.internal"), "10.9.9.9:1", false),
        (Some("a.b.corp.example"), "10.9.9.9:443", true),
        (Some("a.corp.example"), "10.9.9.9:80", false),
        (Some("corp.example"), "10.9.9.9:443", false),
        (Some("notcorp.example"), "10.9.9.9:443", false),
        (None, "1.2.3.4:80", true),
        (None, "1.2.3.5:80", false),
        (None, "[64:ff9b::102:305]:80", false),
        (None, "[2a00:1::1]:80", false),
        (None, "1.2.4.5:80", true),
    ];
    for (name, address, is_permitted) in cases {
        assert_eq!(guard.permits(name, address.parse().unwrap()), is_permitted, "{name:?} {address}");
    }
}

#[test]
fn an_entry_that_is_no_host_or_network_is_refused() {
    for text in
        ["", "*", "*.", "a.*.example", "http://a.example", "a.example/path", "a:b", "a:70000", "10.0.0.0/33", "10.1"]
    {
        let error = text.parse::<Destination>().unwrap_err();
        assert!(error.contains(&format!("`{text}` is not a host")), "{error}");
    }
}

#[test]
fn an_address_of_this_machine_is_recognised() {
    assert!(is_own_address(Ipv4Addr::LOCALHOST.into()));
    assert!(is_own_address(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()));
}

#[tokio::test]
async fn loopback_is_refused_however_it_is_written() {
    let server = Server::start().await;
    let http = client(allowing(&[]));
    for host in
        ["127.0.0.1", "localhost", "LOCALHOST", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "a.example@127.0.0.1"]
    {
        let error = http.send(http.get(format!("http://{host}:{}/secret", server.port))).await.unwrap_err();
        assert!(error.is_permanent() && error.is_unsent(), "{host}: {error}");
        assert!(error.to_string().contains("egress.allow") && !error.to_string().contains("secret"), "{error}");
    }
    assert!(http.get(format!("http://{}/", server.address())).send().await.is_err());
    assert_eq!(server.answers(), 0);
}

#[tokio::test]
async fn a_name_is_checked_again_when_the_connection_is_made() {
    let server = Server::start().await;
    let url = format!("http://localhost:{}/", server.port);
    let http = client(allowing(&[&format!("localhost:{}", server.port)]));
    // This is the client that a name gets whose first answer was a public address.
    let error = http.client_for_route(Route::Direct(None)).unwrap().get(&url).send().await.unwrap_err();
    assert!(error.is_connect());
    assert_eq!(server.answers(), 0);

    http.send(http.get(&url)).await.unwrap();
    assert_eq!(server.answers(), 1);
}

#[tokio::test]
async fn each_redirect_is_checked_and_credentials_stay_with_their_origin() {
    let first = Server::start().await;
    let allowed = Server::start().await;
    let forbidden = Server::start().await;
    let http = client(allowing(&[&first.address(), &allowed.address()]));
    let follow = async |path: String| {
        let request = http.get(format!("http://{}{path}", first.address())).header("authorization", "secret");
        let response = http.execute_following_redirects(request.build().unwrap()).await?;
        Ok::<_, HttpError>(response.text().await.unwrap())
    };

    assert_eq!(follow("/to?/page".into()).await.unwrap(), "secret");
    assert_eq!(follow(format!("/to?http://{}/", allowed.address())).await.unwrap(), "none");
    assert!(follow(format!("/to?http://{}/", forbidden.address())).await.unwrap_err().is_permanent());
    assert!(matches!(follow("/to?file:///nothing".into()).await, Err(HttpError::Guard(Error::NotHttp))));
    assert!(matches!(follow("/loop".into()).await, Err(HttpError::TooManyRedirects)));
    assert_eq!(forbidden.answers(), 0);
}

#[tokio::test]
async fn the_operators_proxy_gets_nothing_that_is_refused_or_exempt() {
    let proxy = Server::start().await;
    let allowed = Server::start().await;
    let forbidden = Server::start().await;
    let settings = Settings {
        allow: entries(&[&allowed.address()]),
        deny: Vec::new(),
        proxy: Some(format!("http://{}", proxy.address())),
    };
    let http = client(Guard::new(settings));
    http.send(http.get(format!("http://{}/", allowed.address()))).await.unwrap();
    http.send(http.get(format!("http://{}/", forbidden.address()))).await.unwrap_err();
    assert_eq!([proxy.answers(), allowed.answers(), forbidden.answers()], [0, 1, 0]);

    // This is the client that a public host gets.
    let proxied = http.client_for_route(Route::Proxy).unwrap();
    proxied.get(format!("http://{}/", allowed.address())).send().await.unwrap();
    assert_eq!([proxy.answers(), allowed.answers()], [1, 1]);
}

#[tokio::test]
async fn the_socks_proxy_connects_only_where_the_guard_permits() {
    let allowed = Server::start().await;
    let forbidden = Server::start().await;
    let proxy = SocksProxy::start(allowing(&[&format!("localhost:{}", allowed.port)])).await.unwrap();
    let connect = async |port: u16| {
        let mut stream = TcpStream::connect(proxy.url().trim_start_matches("socks5h://")).await.unwrap();
        stream.write_all(&[&[5, 1, 0, 5, 1, 0, 3, 9][..], b"localhost", &port.to_be_bytes()].concat()).await.unwrap();
        let mut replies = [0; 12];
        stream.read_exact(&mut replies).await.unwrap();
        (replies[3], stream)
    };

    assert_eq!(connect(forbidden.port).await.0, 1);
    assert!(proxy.last_error().unwrap().contains("is not a public address"));

    let (status, mut stream) = connect(allowed.port).await;
    assert_eq!(status, 0);
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    assert!(response.ends_with("none"), "{response}");
}
