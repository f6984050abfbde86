//! Accepts connections, and keeps each one small, since most of them are streams that wait.

use std::{pin::pin, sync::LazyLock, time::Duration};

use axum::Router;
use hyper::{
    server::conn::{http1, http2},
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// Proxies commonly keep an idle connection for 60 s, and must be the first to close it.
const IDLE_LIMIT: Duration = Duration::from_secs(75);
/// This much of a response waits in the process for a slow client. It is also the limit of a request's headers.
const BUFFER_BYTES: usize = 64 << 10;

/// Returns the acceptor with the latest certificate.
pub type CurrentTlsAcceptor = Box<dyn Fn() -> TlsAcceptor + Send + Sync>;

pub struct Listener {
    pub socket: TcpListener,
    pub tls: Option<CurrentTlsAcceptor>,
    /// Further connections wait to be accepted, so that clients cannot take the files that runs need.
    pub max_connections: usize,
}

impl Listener {
    /// The router is built for the first connection, so that a worker that nobody calls stays small.
    pub(crate) async fn serve(self, build_router: impl FnOnce() -> Router + Send) {
        let router = LazyLock::new(build_router);
        let mut connections = JoinSet::new();
        loop {
            let accepted = tokio::select! {
                Some(_) = connections.join_next() => continue,
                accepted = self.socket.accept(), if connections.len() < self.max_connections => accepted,
            };
            let socket = match accepted {
                Ok((socket, _)) => socket,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept an HTTP connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            tune(&socket);
            let router = Router::clone(&router);
            match &self.tls {
                Some(current) => connections.spawn(serve_tls(current(), socket, router)),
                None => connections.spawn(serve_http1(socket, router)),
            };
            if connections.len() == self.max_connections {
                tracing::warn!("the worker has reached `http.max_connections`, so further clients wait");
            }
        }
    }
}

fn tune(socket: &TcpStream) {
    // Streamed text comes in small pieces.
    let _ = socket.set_nodelay(true);
    // This closes the connection of a client that has gone, or that takes nothing more, which frees its token's stream.
    #[cfg(target_os = "linux")]
    let _ = socket2::SockRef::from(socket).set_tcp_user_timeout(Some(IDLE_LIMIT));
}

/// A browser opens only six connections to a server, so its streams need HTTP/2.
async fn serve_tls(acceptor: TlsAcceptor, socket: TcpStream, router: Router) {
    let Ok(Ok(secured)) = Box::pin(timeout(HANDSHAKE_LIMIT, acceptor.accept(socket))).await else { return };
    let secured = Box::new(secured);
    if secured.get_ref().1.alpn_protocol() == Some(b"h2") {
        Box::pin(serve_http2(secured, router, IDLE_LIMIT)).await;
    } else {
        Box::pin(serve_http1(secured, router)).await;
    }
}

async fn serve_http1(connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) {
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .max_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(connection), TowerToHyperService::new(router));
    // An error only ends this connection.
    let _ = served.await;
}

/// A connection without a new request for `idle_limit` takes no further one, and closes when its streams have ended.
async fn serve_http2(
    connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    router: Router,
    idle_limit: Duration,
) {
    let request_has_begun = Notify::new();
    let router = TowerToHyperService::new(router);
    let service = service_fn(|request| {
        request_has_begun.notify_one();
        router.call(request)
    });
    let served = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_LIMIT)
        .max_send_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(connection), service);
    let mut served = pin!(served);
    let mut has_had_request = false;
    loop {
        tokio::select! {
            biased;
            _ = &mut served => return,
            () = request_has_begun.notified() => has_had_request = true,
            () = sleep(idle_limit) => break,
        }
    }
    // A graceful shutdown would wait for ever for a client that has not even finished its handshake.
    if has_had_request {
        served.as_mut().graceful_shutdown();
        let _ = served.await;
    }
}

#[cfg(test)]
mod tests {
    use axum::{body::Body, http::Request, routing::get};
    use futures::StreamExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    const MOMENT: Duration = Duration::from_millis(50);
    const PATIENCE: Duration = Duration::from_secs(10);

    #[tokio::test]
    async fn a_connection_beyond_the_limit_waits_until_another_closes() {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(Listener { socket, tls: None, max_connections: 1 }.serve(Router::new));
        let send_request = async || {
            let mut connection = TcpStream::connect(address).await.unwrap();
            connection.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
            connection
        };
        let mut first = send_request().await;
        first.read_u8().await.unwrap();
        let mut second = send_request().await;
        assert!(timeout(MOMENT, second.read_u8()).await.is_err());
        drop(first);
        timeout(PATIENCE, second.read_u8()).await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn an_http2_connection_without_a_request_is_closed() {
        let (_silent_client, server) = duplex(BUFFER_BYTES);
        timeout(PATIENCE, serve_http2(server, Router::new(), MOMENT)).await.unwrap();
    }

    #[tokio::test]
    async fn an_idle_http2_connection_is_closed_only_after_its_streams() {
        let idle_limit = 10 * MOMENT;
        let late_piece = async move || {
            sleep(idle_limit + MOMENT).await;
            Ok::<_, std::io::Error>("late")
        };
        let stream = move || async move { Body::from_stream(futures::stream::once(async move { late_piece().await })) };
        let (client, server) = duplex(BUFFER_BYTES);
        let served = tokio::spawn(serve_http2(server, Router::new().route("/", get(stream)), idle_limit));
        let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(client));
        let (mut requests, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let request = Request::get("https://localhost/").body(Body::empty()).unwrap();
        let mut pieces = Body::new(requests.send_request(request).await.unwrap().into_body()).into_data_stream();
        assert_eq!(pieces.next().await.unwrap().unwrap(), "late");
        timeout(PATIENCE, served).await.unwrap().unwrap();
    }
}
