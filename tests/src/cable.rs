//! A way to a server that a test can cut, while the server itself goes on.

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};

pub struct Cable {
    is_cut: watch::Sender<bool>,
    /// To be used in place of the server's.
    pub address: String,
}

impl Cable {
    pub async fn to(server: &str) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.to_owned());
        let (address, (is_cut, state)) = (listener.local_addr().unwrap().to_string(), watch::channel(false));
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut state, server) = (state.clone(), TcpStream::connect(server.clone()));
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|is_cut| *is_cut) => {}
                        _ = async { copy_bidirectional(&mut client, &mut server.await?).await } => {}
                    }
                });
            }
        });
        Self { is_cut, address }
    }

    /// Closes every connection, and each new one until it is mended.
    pub fn cut(&self) {
        self.is_cut.send_replace(true);
    }

    pub fn mend(&self) {
        self.is_cut.send_replace(false);
    }
}
