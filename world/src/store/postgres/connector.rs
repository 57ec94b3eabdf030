//! Opening a connection, with TLS as libpq's `sslmode` and `sslrootcert` ask for it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::options::TlsOptions;
use super::verifier::{Check, Verifier};
use crate::store::Fault;

/// How long a server may be silent before the connection is given up, unless the connection string says.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);

/// The time between TCP keep-alive probes, and before the first.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

/// Where the root certificates are if `sslrootcert` does not say, within the user's home folder.
const DEFAULT_ROOTS: &str = ".postgresql/root.crt";

/// The values of `sslmode`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Disable,
    /// Without TLS, or failing that with it.
    Allow,
    /// With TLS, or failing that without it.
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    fn parse(text: &str) -> Result<Self> {
        Ok(match text {
            "disable" => Self::Disable,
            "allow" => Self::Allow,
            "prefer" => Self::Prefer,
            "require" => Self::Require,
            "verify-ca" => Self::VerifyCa,
            "verify-full" => Self::VerifyFull,
            _ => bail!("sslmode is {text:?}: give disable, allow, prefer, require, verify-ca or verify-full"),
        })
    }
}

/// The values of `sslrootcert`.
enum Roots {
    Default,
    File(PathBuf),
    System,
}

pub struct Connector {
    config: Config,
    mode: Mode,
    roots: Roots,
    timeout: Duration,
}

impl Connector {
    /// Reads a connection string. What it leaves open about TLS comes from `PGSSLMODE` and `PGSSLROOTCERT`.
    pub fn new(url: &str) -> Result<Self> {
        let (options, rest) = TlsOptions::split_off(url)?;
        let or_variable = |value: Option<String>, name| value.or_else(|| std::env::var(name).ok());
        let roots = match or_variable(options.sslrootcert, "PGSSLROOTCERT").as_deref() {
            None | Some("") => Roots::Default,
            Some("system") => Roots::System,
            Some(path) => Roots::File(path.into()),
        };
        let asked = or_variable(options.sslmode, "PGSSLMODE").as_deref().map(Mode::parse).transpose()?;
        let mut mode = asked.unwrap_or(Mode::Prefer);
        if matches!(roots, Roots::System) {
            // Anybody can get a certificate from a public authority, so one proves nothing without its name.
            ensure!(asked.is_none_or(|mode| mode == Mode::VerifyFull), "sslrootcert=system needs sslmode=verify-full");
            mode = Mode::VerifyFull;
        }

        let mut config: Config = rest.parse()?;
        let host_timeout = config.get_connect_timeout().copied().unwrap_or(SERVER_TIMEOUT);
        let tcp_user_timeout = config.get_tcp_user_timeout().copied().unwrap_or(SERVER_TIMEOUT);
        config
            // This covers only TCP's handshake with one address. It leaves time for the host's next address.
            .connect_timeout(host_timeout / 2)
            .tcp_user_timeout(tcp_user_timeout)
            .keepalives_idle(KEEPALIVE_INTERVAL)
            .keepalives_interval(KEEPALIVE_INTERVAL);
        if config.get_hosts().is_empty() {
            // TLS needs a name for each server, and `hostaddr` alone gives none.
            for address in config.get_hostaddrs().to_vec() {
                config.host(address.to_string());
            }
        }
        let is_local = |host: &Host| matches!(host, Host::Unix(_));
        if config.get_hostaddrs().is_empty() && config.get_hosts().iter().all(is_local) {
            mode = Mode::Disable;
        }
        let timeout = host_timeout.saturating_mul(config.get_hosts().len().max(1) as u32);
        Ok(Self { config, mode, roots, timeout })
    }

    /// How long the opening of a connection may take in all.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Connects, and leaves the connection's task on the current runtime.
    pub async fn connect(&self) -> Result<Client> {
        match self.mode {
            Mode::Disable => self.connect_plainly().await,
            Mode::Allow => or_else_try(self.connect_plainly(), self.connect_with_tls(SslMode::Require)).await,
            Mode::Prefer => or_else_try(self.connect_with_tls(SslMode::Prefer), self.connect_plainly()).await,
            Mode::Require | Mode::VerifyCa | Mode::VerifyFull => self.connect_with_tls(SslMode::Require).await,
        }
    }

    async fn connect_plainly(&self) -> Result<Client> {
        let (client, connection) = self.config.clone().ssl_mode(SslMode::Disable).connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Asks the server for TLS. With [`SslMode::Prefer`], one that declines is spoken to without.
    async fn connect_with_tls(&self, mode: SslMode) -> Result<Client> {
        // The roots are read anew each time, so that they can be replaced while the world runs.
        let check = match (self.read_roots()?, self.mode) {
            (Some(roots), Mode::VerifyFull) => Check::IssuerAndName(roots),
            (Some(roots), _) => Check::Issuer(roots),
            (None, Mode::VerifyCa | Mode::VerifyFull) => {
                bail!("there is no ~/{DEFAULT_ROOTS} to check the server with: give sslrootcert=FILE or =system")
            }
            (None, _) => Check::Nothing,
        };
        let tls = MakeRustlsConnect::new(Verifier::new(check).into_config()?);
        let (client, connection) = self.config.clone().ssl_mode(mode).connect(tls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Returns the certificates to trust, or `None` if none are named and the default file does not exist.
    fn read_roots(&self) -> Result<Option<Vec<CertificateDer<'static>>>> {
        let path = match &self.roots {
            Roots::System => return Ok(Some(rustls_native_certs::load_native_certs().certs)),
            Roots::File(path) => path.clone(),
            Roots::Default => match std::env::home_dir().map(|home| home.join(DEFAULT_ROOTS)) {
                Some(path) if path.exists() => path,
                _ => return Ok(None),
            },
        };

        let read = || CertificateDer::pem_file_iter(&path)?.collect::<Result<Vec<_>, _>>();
        let roots = read().with_context(|| format!("cannot read the root certificates in {path:?}"))?;
        ensure!(!roots.is_empty(), "{path:?} has no certificate in the PEM format");
        Ok(Some(roots))
    }
}

/// Tries the second way to connect if the server has refused the first. A server that is away is not asked twice, so a
/// passing fault never costs a connection its TLS.
async fn or_else_try(
    first: impl Future<Output = Result<Client>>,
    second: impl Future<Output = Result<Client>>,
) -> Result<Client> {
    match first.await {
        Err(refusal) if Fault::of(&refusal) == Fault::Permanent => {
            second.await.with_context(|| format!("{refusal:#}; and at the second try"))
        }
        outcome => outcome,
    }
}
