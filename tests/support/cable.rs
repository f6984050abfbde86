//! A way to a server that a test can cut, silence or tamper with, while the server itself goes on.

use std::sync::{Arc, Mutex};

use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp},
    sync::watch,
};

pub struct Cable {
    state: watch::Sender<State>,
    rewrite: Arc<Mutex<Rewrite>>,
    /// To be used in place of the server's.
    pub address: String,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Whole,
    Cut,
    Silent,
}

type Rewrite = Box<dyn FnMut(&mut [u8]) + Send>;

impl Cable {
    pub async fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (state, states) = watch::channel(State::Whole);
        let cable = Self { state, rewrite: Arc::new(Mutex::new(Box::new(|_: &mut [u8]| {}))), address };
        let (server, rewrite) = (server.to_owned(), cable.rewrite.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server.clone(), states.clone(), rewrite.clone()));
            }
        });
        cable
    }

    /// Closes every connection, and each new one until it is mended.
    pub fn cut(&self) {
        self.state.send_replace(State::Cut);
    }

    /// Every connection, and each new one until it is mended, stays open and never carries a byte again.
    pub fn silence(&self) {
        self.state.send_replace(State::Silent);
    }

    pub fn mend(&self) {
        self.state.send_replace(State::Whole);
    }

    /// From now on, each piece that a client sends passes through this function.
    pub fn rewrite(&self, rewrite: impl FnMut(&mut [u8]) + Send + 'static) {
        *self.rewrite.lock().unwrap() = Box::new(rewrite);
    }
}

async fn carry(
    mut client: TcpStream,
    server: String,
    mut states: watch::Receiver<State>,
    rewrite: Arc<Mutex<Rewrite>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let fault = async { states.wait_for(|state| *state != State::Whole).await.map(|state| *state) };
    let fault = tokio::select! {
        biased;
        fault = fault => fault,
        _ = forward(&mut from_client, &mut to_server, &rewrite) => return Ok(()),
        _ = io::copy(&mut from_server, &mut to_client) => return Ok(()),
    };
    if matches!(fault, Ok(State::Silent)) {
        io::copy(&mut from_client, &mut io::sink()).await?;
    }
    Ok(())
}

async fn forward(
    from: &mut tcp::ReadHalf<'_>,
    to: &mut tcp::WriteHalf<'_>,
    rewrite: &Mutex<Rewrite>,
) -> io::Result<()> {
    let mut buffer = vec![0; 65_536];
    while let length @ 1.. = from.read(&mut buffer).await? {
        rewrite.lock().unwrap()(&mut buffer[..length]);
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
