//! The settings file.

use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};
use quinn::rustls::pki_types::pem::PemObject;
use quinn::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tonic::transport::Uri;

/// The file that `net64-cluster config` prints. It explains each setting.
pub const TEMPLATE: &str = include_str!("config.toml");

/// The largest settings file, and the largest file that it names. A bundle of all public authorities has a quarter of this.
const MAX_FILE_BYTES: u64 = 1 << 20;

const MIN_LEASE: Duration = Duration::from_secs(3);
pub const MAX_LEASE: Duration = Duration::from_secs(600);

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "parse_own_address")]
    pub address: SocketAddr,
    #[serde(default, deserialize_with = "parse_listen")]
    pub listen: Option<SocketAddr>,
    /// The port of the pool whose sessions can be relayed. Zero stands for the router's first port.
    #[serde(default)]
    pub port: u16,
    #[serde(default = "default_lease", deserialize_with = "parse_lease")]
    pub lease: Duration,
    pub etcd: EtcdConfig,
}

/// The table `[etcd]`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct EtcdConfig {
    #[serde(deserialize_with = "parse_endpoints")]
    pub endpoints: Vec<String>,
    /// The prefix of the cluster's keys. [`Config::read`] makes it end in a slash.
    #[serde(default = "default_prefix")]
    pub prefix: String,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    user: Option<String>,
    password_file: Option<PathBuf>,
}

impl Config {
    /// Reads and checks a settings file, and the files that it names. A relative path in it counts from the file's own folder.
    pub fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let folder = path.parent().unwrap_or(path);
        Self::parse(&text, folder).with_context(|| path.display().to_string())
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let mut config: Self = toml::from_str(text)?;
        config.etcd.resolve_paths(folder);
        if !config.etcd.prefix.ends_with('/') {
            config.etcd.prefix.push('/');
        }

        config.etcd.connect_options()?;
        Ok(config)
    }

    /// How long one request to etcd, or one call to another host, may take. It leaves time to try another endpoint before the
    /// lease ends.
    pub fn request_timeout(&self) -> Duration {
        self.lease / 3
    }
}

impl EtcdConfig {
    fn resolve_paths(&mut self, folder: &Path) {
        let files = [&mut self.ca_file, &mut self.cert_file, &mut self.key_file, &mut self.password_file];
        for file in files.into_iter().flatten() {
            *file = folder.join(&file);
        }
    }

    /// Returns the options for a connection. Each call reads the files again, so the next connection uses a renewed certificate.
    pub fn connect_options(&self) -> Result<ConnectOptions> {
        let mut options = ConnectOptions::new();

        match (&self.user, &self.password_file) {
            (Some(user), Some(file)) => {
                let password = read_text(file)?;
                options = options.with_user(user, password.trim_end_matches(['\r', '\n']));
            }
            (None, None) => {}
            _ => bail!("`user` and `password-file` go together"),
        }

        if self.endpoints.iter().all(|url| url.starts_with("https")) {
            options = options.with_tls(self.tls_options()?);
        } else {
            let has_files = self.ca_file.is_some() || self.cert_file.is_some() || self.key_file.is_some();
            ensure!(!has_files, "certificates are of no use with http endpoints: make them https");
        }
        Ok(options)
    }

    fn tls_options(&self) -> Result<TlsOptions> {
        let ca_file = self.ca_file.as_ref().context("https endpoints need a `ca-file`")?;
        let authority = read_pem::<CertificateDer<'_>>(ca_file, "certificate")?;
        let options = TlsOptions::new().ca_certificate(Certificate::from_pem(authority));

        match (&self.cert_file, &self.key_file) {
            (Some(cert_file), Some(key_file)) => {
                let certificate = read_pem::<CertificateDer<'_>>(cert_file, "certificate")?;
                let key = read_pem::<PrivateKeyDer<'_>>(key_file, "private key")?;
                Ok(options.identity(Identity::from_pem(certificate, key)))
            }
            (None, None) => Ok(options),
            _ => bail!("`cert-file` and `key-file` go together"),
        }
    }
}

fn default_lease() -> Duration {
    Duration::from_secs(5)
}

fn default_prefix() -> String {
    "/net64/".to_owned()
}

/// Parses an address that other hosts can send to.
fn parse_own_address<'de, D: Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    const ADVICE: &str = "give this host's own address or name, and a port, such as \"192.0.2.1:7900\"";
    let text = String::deserialize(input)?;
    let address = resolve(&text).map_err(|error| Error::custom(format!("{error:#}: {ADVICE}")))?;
    if address.port() == 0 || address.ip().is_unspecified() || address.ip().is_multicast() {
        return Err(Error::custom(ADVICE));
    }
    // Many systems list their own name under a loopback address.
    if address.ip().is_loopback() && text.parse::<SocketAddr>().is_err() && !text.contains("localhost") {
        return Err(Error::custom(format!(
            "here that name means {}, which no other host can reach: {ADVICE}",
            address.ip()
        )));
    }
    Ok(address)
}

fn parse_listen<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    let advice = "give an address or a name, and a port, such as \"0.0.0.0:7900\"";
    resolve(&String::deserialize(input)?).map(Some).map_err(|error| Error::custom(format!("{error:#}: {advice}")))
}

/// Parses `ADDR:PORT`, or looks up `NAME:PORT`. Of a name's addresses it prefers one that is not loopback, and then IPv4.
fn resolve(text: &str) -> Result<SocketAddr> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let (name, port) = text.split_once(':').context("it has no port")?;
    // The C library would make an address of a mistyped one, such as `10.1`.
    let is_name = name.trim_end_matches('.').rsplit('.').next().is_some_and(|last| {
        last.contains(|letter: char| letter.is_ascii_alphabetic()) && !last.to_lowercase().starts_with("0x")
    });
    let port = port.parse::<u16>().ok().filter(|_| is_name).context("it is mistyped")?;

    let found = (name, port).to_socket_addrs().with_context(|| format!("cannot find the host {name:?}"))?;
    let best = found.min_by_key(|address| (address.ip().is_loopback(), address.ip()));
    best.with_context(|| format!("the host {name:?} has no address"))
}

fn parse_lease<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    if let Ok(text) = String::deserialize(input)
        && let Ok(lease) = humantime::parse_duration(&text)
        && lease.subsec_nanos() == 0
        && (MIN_LEASE..=MAX_LEASE).contains(&lease)
    {
        return Ok(lease);
    }
    Err(Error::custom("give whole seconds from \"3s\" to \"10m\", with the unit"))
}

fn parse_endpoints<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let urls = Vec::<String>::deserialize(input)?;
    let all_use = |scheme| urls.iter().all(|url| is_url_with_scheme(url, scheme));

    if !urls.is_empty() && (all_use("http") || all_use("https")) {
        return Ok(urls);
    }
    Err(Error::custom("give URLs such as \"https://etcd-1:2379\", all http or all https"))
}

fn is_url_with_scheme(text: &str, scheme: &str) -> bool {
    text.parse::<Uri>().is_ok_and(|url| url.scheme_str() == Some(scheme) && url.authority().is_some())
}

/// Reads a file, without the byte-order mark that some editors write.
fn read_text(path: &Path) -> Result<String> {
    let unreadable = || format!("cannot read {}", path.display());
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)).with_context(unreadable)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{}: it has over {} MiB", unreadable(), MAX_FILE_BYTES >> 20);
    let text = str::from_utf8(&bytes).with_context(unreadable)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads a PEM file, and checks that it holds a `T`. The error calls that `what`.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<String> {
    let text = read_text(path)?;
    ensure!(T::from_pem_slice(text.as_bytes()).is_ok(), "{} has no {what} in PEM", path.display());
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_settings_are_as_in_their_snapshot() -> Result<()> {
        net64_surface::compare("settings-net64-cluster", net64_surface::settings(TEMPLATE))
    }

    #[test]
    fn a_file_of_0_1_0_with_every_key_means_what_it_meant() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let path = |name: &str| folder.path().join(name);
        let pem = |label: &str| format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n");
        fs::copy(net64_surface::fixture("0.1.0/cluster-every-key.toml"), path("cluster.toml"))?;
        fs::write(path("ca.pem"), pem("CERTIFICATE"))?;
        fs::write(path("host.pem"), pem("CERTIFICATE"))?;
        fs::write(path("host.key"), pem("PRIVATE KEY"))?;
        fs::write(path("password"), "example\n")?;

        let Config { address, listen, port, lease, etcd } = Config::read(&path("cluster.toml"))?;
        assert_eq!(address, "192.0.2.1:7900".parse()?);
        assert_eq!(listen, Some("[::]:7901".parse()?));
        assert_eq!(port, 27015);
        assert_eq!(lease, Duration::from_secs(90));
        assert_eq!(etcd.endpoints, ["https://192.0.2.10:2379", "https://etcd.example:2379"]);
        assert_eq!(etcd.prefix, "/game/eu/");
        assert_eq!(etcd.ca_file, Some(path("ca.pem")));
        assert_eq!(etcd.cert_file, Some(path("host.pem")));
        assert_eq!(etcd.key_file, Some(path("host.key")));
        assert_eq!(etcd.user.as_deref(), Some("gateway"));
        assert_eq!(etcd.password_file, Some(path("password")));
        Ok(())
    }

    #[test]
    fn a_host_name_stands_for_its_address() -> Result<()> {
        let text =
            TEMPLATE.replace("192.0.2.1", "localhost").replace("#listen = \"0.0.0.0:7900", "listen = \"localhost:7901");
        let Config { address, listen, .. } = Config::parse(&text, Path::new(""))?;
        assert_eq!(address, "127.0.0.1:7900".parse()?);
        assert_eq!(listen, Some("127.0.0.1:7901".parse()?));
        Ok(())
    }

    /// A host with another default prefix would find itself alone in a new cluster.
    #[test]
    fn the_template_of_0_1_0_means_what_it_meant() -> Result<()> {
        let Config { address, listen, port, lease, etcd } =
            Config::read(&net64_surface::fixture("0.1.0/cluster-template.toml"))?;
        assert_eq!(address, "192.0.2.1:7900".parse()?);
        assert_eq!(listen, None);
        assert_eq!(port, 0);
        assert_eq!(lease, Duration::from_secs(5));
        assert_eq!(etcd.endpoints, ["http://127.0.0.1:2379"]);
        assert_eq!(etcd.prefix, "/net64/");
        Ok(())
    }
}
