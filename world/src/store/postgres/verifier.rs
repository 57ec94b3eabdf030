//! Checking a PostgreSQL server's certificate.
//!
//! rustls does the cryptography. Its own rules are those of the public web, which the certificates that PostgreSQL's
//! manual has people make do not meet. So, as libpq does, this also takes a certificate that is itself among the roots,
//! and a host's name in the common name.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::{Certificate, TbsCertificate};

/// What is asked of the server's certificate.
#[derive(Debug)]
pub enum Check {
    /// Any certificate will do, so the connection is safe only from those who merely listen.
    Nothing,
    /// It must lead to one of these roots.
    Issuer(Vec<CertificateDer<'static>>),
    /// It must lead to one of these roots, and name the host.
    IssuerAndName(Vec<CertificateDer<'static>>),
}

#[derive(Debug)]
pub struct Verifier {
    check: Check,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    #[allow(deprecated, reason = "rustls would rather have post-quantum key exchange, which takes a second library")]
    pub fn new(check: Check) -> Self {
        Self { check, provider: Arc::new(crypto::ring::default_provider()) }
    }

    /// Returns the settings for a connection that this verifies.
    pub fn into_config(self) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
            .with_no_client_auth();
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }

    fn check_issuer(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        roots: &[CertificateDer<'static>],
        now: UnixTime,
    ) -> Result<(), Error> {
        if roots.iter().any(|root| root.as_ref() == certificate.as_ref()) {
            let validity = decode(certificate)?.validity;
            return if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
                Err(CertificateError::NotValidYet.into())
            } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
                Err(CertificateError::Expired.into())
            } else {
                Ok(())
            };
        }

        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let algorithms = self.provider.signature_verification_algorithms.all;
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &store, intermediates, now, algorithms)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Check::Issuer(roots) | Check::IssuerAndName(roots) = &self.check {
            self.check_issuer(certificate, intermediates, roots, now)?;
        }
        if let Check::IssuerAndName(roots) = &self.check {
            // An intermediate authority may be limited to some names, and rustls does not hold a common name to that.
            let is_named_the_old_way =
                has_common_name(&decode(certificate)?, host) && self.check_issuer(certificate, &[], roots, now).is_ok();
            if !is_named_the_old_way {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, host)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, certificate, signature, algorithms)
    }

    /// Takes the key out of the certificate here, because rustls cannot read one of X.509's version 1.
    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = decode(certificate)?.subject_public_key_info.to_der().or(Err(CertificateError::BadEncoding))?;
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn decode(certificate: &CertificateDer<'_>) -> Result<TbsCertificate, Error> {
    Ok(Certificate::from_der(certificate).or(Err(CertificateError::BadEncoding))?.tbs_certificate)
}

/// Whether a certificate's common name is the host's. That counts only if it has no alternative name of the host's kind.
fn has_common_name(certificate: &TbsCertificate, host: &ServerName<'_>) -> bool {
    let is_of_hosts_kind = |name: &GeneralName| match host {
        ServerName::IpAddress(_) => matches!(name, GeneralName::IpAddress(_)),
        _ => matches!(name, GeneralName::DnsName(_)),
    };
    let may_use_common_name = match certificate.get::<SubjectAltName>() {
        Ok(Some((_, SubjectAltName(names)))) => !names.iter().any(is_of_hosts_kind),
        Ok(None) => true,
        Err(_) => false,
    };

    let mut attributes = certificate.subject.0.iter().flat_map(|part| part.0.iter());
    let common_name = attributes.find(|attribute| attribute.oid == COMMON_NAME);
    may_use_common_name
        && common_name.is_some_and(|name| name.value.value().eq_ignore_ascii_case(host.to_str().as_bytes()))
}
