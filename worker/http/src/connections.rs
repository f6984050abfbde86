//! Accepts connections, and keeps each one small, since most of them are streams that wait.

use std::{sync::LazyLock, time::Duration};

use axum::Router;
use hyper::server::conn::{http1, http2};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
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
        Box::pin(serve_http2(secured, router)).await;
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

async fn serve_http2(connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) {
    let served = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_LIMIT)
        .max_send_buf_size(BUFFER_BYTES)
        .serve_connection(TokioIo::new(connection), TowerToHyperService::new(router));
    let _ = served.await;
}
