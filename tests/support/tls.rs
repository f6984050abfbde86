//! A certificate authority of a test's own, and a proxy that adds TLS to a server.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs::default_provider, pki_types::PrivateKeyDer},
};

use crate::Stack;

/// With one certificate that it has signed, for loopback.
pub struct Authority {
    pem: String,
    certificate: rcgen::Certificate,
    key: KeyPair,
}

impl Authority {
    pub fn generate() -> Self {
        let mut own = CertificateParams::default();
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        own.distinguished_name.push(DnType::CommonName, "a test");
        let (issuer, key) =
            (CertifiedIssuer::self_signed(own, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
        let certificate =
            CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap().signed_by(&key, &issuer).unwrap();
        Self { pem: issuer.pem(), certificate, key }
    }

    /// Writes `ca.pem`, `cert.pem` and `key.pem` into the home. Gives the path of the first.
    pub fn install(&self, stack: &Stack) -> String {
        stack.write("home/cert.pem", self.certificate.pem());
        stack.write("home/key.pem", self.key.serialize_pem());
        stack.write("home/ca.pem", &self.pem).display().to_string()
    }

    /// For gRPC. Gives its address.
    pub async fn proxy(&self, to: String) -> String {
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.der().clone()], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".into()];
        let (acceptor, listener) =
            (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (client, server) = (acceptor.accept(client), TcpStream::connect(to.clone()));
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut client.await?, &mut server.await?).await },
                );
            }
        });
        address
    }
}
