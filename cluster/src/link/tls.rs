//! Proving which host is at the other end of a link.
//!
//! Each process makes a key pair, and publishes the public half with its registration. A link is TLS 1.3 with those raw keys on
//! both sides (RFC 7250). So whoever may write to etcd may join, and there are no certificates to issue or renew.

use std::sync::Arc;

use anyhow::{Context, Result};
use quinn::crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig};
use quinn::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use quinn::rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use quinn::rustls::crypto::ring::sign;
use quinn::rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use quinn::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use quinn::rustls::server::AlwaysResolvesServerRawPublicKeys;
use quinn::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use quinn::rustls::sign::CertifiedKey;
use quinn::rustls::version::TLS13;
use quinn::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};
use ring::signature::Ed25519KeyPair;
use tokio::sync::watch;

use super::frames::Version;
use crate::etcd::Directory;

/// The TLS application protocol for each version of the frames, latest first. Hosts that share none get no link.
const PROTOCOLS: [(&[u8], Version); 2] = [(b"net64/2", Version::Two), (b"net64/1", Version::One)];

#[allow(deprecated, reason = "rustls would rather have post-quantum key exchange, which takes a second crypto library")]
fn provider() -> CryptoProvider {
    quinn::rustls::crypto::ring::default_provider()
}

/// This process's key pair. rustls keeps a raw public key where a certificate would be.
pub struct HostKey(Arc<CertifiedKey>);

impl HostKey {
    pub fn generate() -> Result<Self> {
        let random = ring::rand::SystemRandom::new();
        let pair = Ed25519KeyPair::generate_pkcs8(&random).ok().context("cannot get random bytes")?;
        let private = sign::any_eddsa_type(&pair.as_ref().into())?;
        let public = private.public_key().context("a key has no public half")?.to_vec();
        Ok(Self(Arc::new(CertifiedKey::new(vec![public.into()], private))))
    }

    pub fn public_key(&self) -> Vec<u8> {
        self.0.cert[0].to_vec()
    }

    /// Returns the TLS settings for calling the hosts of `directory`.
    pub(super) fn client_tls(&self, directory: watch::Receiver<Directory>) -> Result<QuicClientConfig> {
        let mut config = ClientConfig::builder_with_provider(Arc::new(provider()))
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(DirectoryVerifier(directory)))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.0.clone())));
        config.alpn_protocols = PROTOCOLS.iter().map(|(name, _)| name.to_vec()).collect();
        // A resumed TLS session would skip the check against the directory.
        config.resumption = Resumption::disabled();
        Ok(config.try_into()?)
    }

    /// Returns the TLS settings for answering the hosts of `directory`.
    pub(super) fn server_tls(&self, directory: watch::Receiver<Directory>) -> Result<QuicServerConfig> {
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(DirectoryVerifier(directory)))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.0.clone())));
        config.alpn_protocols = PROTOCOLS.iter().map(|(name, _)| name.to_vec()).collect();
        // A ticket would let a caller resume its TLS session, and so skip the check against the directory.
        config.send_tls13_tickets = 0;
        Ok(config.try_into()?)
    }
}

/// Returns the public key whose private half the other host has proven to have.
pub(super) fn peer_key(connection: &quinn::Connection) -> Option<Vec<u8>> {
    let keys = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    Some(keys.first()?.to_vec())
}

/// Returns the version of the frames on which the two hosts have agreed.
pub(super) fn version(connection: &quinn::Connection) -> Option<Version> {
    let agreed = connection.handshake_data()?.downcast::<HandshakeData>().ok()?.protocol?;
    PROTOCOLS.iter().find(|(name, _)| *name == agreed).map(|&(_, version)| version)
}

/// Accepts a key if a host in the directory has registered it.
struct DirectoryVerifier(watch::Receiver<Directory>);

impl std::fmt::Debug for DirectoryVerifier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("DirectoryVerifier")
    }
}

impl DirectoryVerifier {
    fn check(&self, key: &[u8]) -> Result<(), Error> {
        match self.0.borrow().host_with_key(key) {
            Some(_) => Ok(()),
            None => Err(CertificateError::UnknownIssuer.into()),
        }
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            text: &[u8],
            key: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(text, &key.as_ref().into(), signed, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for DirectoryVerifier {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key)?;
        Ok(ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for DirectoryVerifier {
    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key)?;
        Ok(ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    signature_methods!();
}
