//! Keeping a link to every host in the directory. Of two hosts, the one with the lower number calls, and the other answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use quinn::congestion::CubicConfig;
use quinn::{
    ClientConfig, Connecting, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig,
};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tracing::{info, warn};

use super::frames::Version;
use super::streams::{StreamReader, StreamWriter, Streams};
use super::{Channel, HostKey, HostLink, LinkEvent, LinkId, tls};
use crate::config::Config;
use crate::etcd::{Directory, HostRecord};

/// The pause between one call to a host and the next.
const REDIAL_DELAY: Duration = Duration::from_millis(200);

/// The most incoming calls whose handshake may be under way at once.
const MAX_HANDSHAKES: usize = 128;

/// The size of the socket's buffers and of each link's datagram buffers. A tick's replies come all at once, and must fit.
const BUFFER_BYTES: usize = 4 << 20;

/// How much may be sent before the first acknowledgement. The default suits the Internet, and would spread one tick's packets over
/// many round trips.
const INITIAL_WINDOW_BYTES: u64 = 128 << 10;

/// How many events may wait for the gateway before the links stop reading.
const MAX_WAITING_EVENTS: usize = 1024;

/// TLS needs a server name, though a host is known only by its key.
const SERVER_NAME: &str = "net64";

/// Binds the socket that all links share.
pub fn bind(config: &Config) -> Result<UdpSocket> {
    let address = config.listen.unwrap_or(config.address);
    let socket = UdpSocket::bind(address)
        .with_context(|| format!("cannot listen on {address}: check `address` and `listen`"))?;

    // The kernel gives no more than net.core.rmem_max and wmem_max.
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
    Ok(socket)
}

/// Starts the tasks that call and answer other hosts. Returns the endpoint, whose closing ends every link, and the links' events.
pub fn start(
    socket: UdpSocket,
    config: &Config,
    own_number: u16,
    key: &HostKey,
    directory: watch::Receiver<Directory>,
) -> Result<(Endpoint, mpsc::Receiver<LinkEvent>)> {
    let endpoint = make_endpoint(socket, config, key, directory.clone())?;
    let (events, event_receiver) = mpsc::channel(MAX_WAITING_EVENTS);
    let connector = Arc::new(Connector {
        endpoint: endpoint.clone(),
        own_number,
        handshake_timeout: config.request_timeout(),
        directory,
        events,
        next_call: AtomicU64::new(1),
        newest_calls: Mutex::default(),
    });

    tokio::spawn(connector.clone().answer_calls());
    tokio::spawn(connector.call_higher_hosts());
    Ok((endpoint, event_receiver))
}

fn make_endpoint(
    socket: UdpSocket,
    config: &Config,
    key: &HostKey,
    directory: watch::Receiver<Directory>,
) -> Result<Endpoint> {
    let mut congestion = CubicConfig::default();
    congestion.initial_window(INITIAL_WINDOW_BYTES);

    let mut transport = TransportConfig::default();
    transport
        .max_idle_timeout(Some((config.lease * 2 / 3).try_into()?))
        .keep_alive_interval(Some(config.lease / 10))
        .initial_rtt(Duration::from_millis(20))
        .congestion_controller_factory(Arc::new(congestion))
        .datagram_send_buffer_size(BUFFER_BYTES)
        .datagram_receive_buffer_size(Some(BUFFER_BYTES))
        .max_concurrent_uni_streams(2_u8.into())
        .max_concurrent_bidi_streams(0_u8.into());
    let transport = Arc::new(transport);

    let mut client = ClientConfig::new(Arc::new(key.client_tls(directory.clone())?));
    client.transport_config(transport.clone());
    let mut server = ServerConfig::with_crypto(Arc::new(key.server_tls(directory)?));
    server.transport_config(transport);

    let mut endpoint = Endpoint::new(EndpointConfig::default(), Some(server), socket, Arc::new(TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

/// What the tasks of all links share.
struct Connector {
    endpoint: Endpoint,
    own_number: u16,
    handshake_timeout: Duration,
    directory: watch::Receiver<Directory>,
    events: mpsc::Sender<LinkEvent>,
    /// The number that the next call gets, whichever host makes it.
    next_call: AtomicU64,
    /// By host number: the newest call that has become a link.
    newest_calls: Mutex<BTreeMap<u16, u64>>,
}

/// A connection whose handshake is complete.
struct Established {
    id: LinkId,
    /// The registration of the host at the other end. The link ends when that does.
    host: HostRecord,
    connection: Connection,
    version: Version,
    streams: Streams,
}

impl Connector {
    /// Starts a task for each registration of a host with a higher number than this one's.
    async fn call_higher_hosts(self: Arc<Self>) {
        let mut directory = self.directory.clone();
        let mut known = BTreeSet::new();
        loop {
            let mut current = BTreeSet::new();
            for (&number, host) in directory.borrow_and_update().hosts.range(self.own_number + 1..) {
                let registration = (number, host.registered_at);
                if !known.contains(&registration) {
                    tokio::spawn(self.clone().keep_calling(number, host.clone()));
                }
                current.insert(registration);
            }
            known = current;

            if directory.changed().await.is_err() {
                return;
            }
        }
    }

    /// Calls a host whenever there is no link to it, for as long as this registration of it lasts.
    async fn keep_calling(self: Arc<Self>, number: u16, host: HostRecord) {
        let is_registered = || self.directory.borrow().hosts.get(&number) == Some(&host);
        let mut failures = 0_u64;

        while is_registered() {
            match self.call(number, &host).await {
                Ok(established) => {
                    failures = 0;
                    self.run_link(established).await;
                }
                Err(error) => {
                    failures += 1;
                    // The first call may come before that host has heard of this one, so its failure is no news.
                    if failures == 2 && is_registered() {
                        warn!("cannot reach host {number} at {}, and will keep trying: {error:#}", host.address);
                    }
                }
            }
            tokio::time::sleep(REDIAL_DELAY).await;
        }
    }

    async fn call(&self, number: u16, host: &HostRecord) -> Result<Established> {
        let call = self.next_call.fetch_add(1, Ordering::Relaxed);
        let connecting = self.endpoint.connect(host.address, SERVER_NAME)?;

        // A host that registers again gets a new call, so this one is abandoned. There are never two at once.
        tokio::select! {
            biased;
            error = self.until_unregistered(number, host) => Err(error),
            outcome = self.shake_hands(connecting, call, Some(number)) => outcome,
        }
    }

    async fn answer_calls(self: Arc<Self>) {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Some(incoming) = self.endpoint.accept().await {
            // The caller must first prove its address, so that a forged one cannot use up the handshakes.
            if !incoming.remote_address_validated() {
                _ = incoming.retry();
            } else if let Ok(permit) = handshakes.clone().try_acquire_owned()
                && let Ok(connecting) = incoming.accept()
            {
                let call = self.next_call.fetch_add(1, Ordering::Relaxed);
                tokio::spawn(self.clone().answer(connecting, call, permit));
            }
        }
    }

    /// Anybody can call, so a handshake that fails leaves no line in the log.
    async fn answer(self: Arc<Self>, connecting: Connecting, call: u64, permit: OwnedSemaphorePermit) {
        let outcome = self.shake_hands(connecting, call, None).await;
        drop(permit);

        if let Ok(established) = outcome {
            self.run_link(established).await;
        }
    }

    /// Completes a call. `callee` is the host that this one has called, or `None` if this one is answering.
    async fn shake_hands(&self, connecting: Connecting, call: u64, callee: Option<u16>) -> Result<Established> {
        let handshake = async {
            let connection = connecting.await?;
            let found = tls::peer_key(&connection).and_then(|key| self.directory.borrow().host_with_key(&key));
            let (number, host) = found.context("it is not in the directory")?;
            match callee {
                Some(callee) => ensure!(number == callee, "host {number} answers there"),
                None => ensure!(number < self.own_number, "host {number} must wait to be called"),
            }

            let version = tls::version(&connection).context("it has named no version of the link's frames")?;
            let streams = Streams::open(&connection).await?;
            Ok(Established { id: LinkId { host: number, call }, host, connection, version, streams })
        };
        tokio::time::timeout(self.handshake_timeout, handshake).await.ok().context("it does not answer")?
    }

    /// Gives the gateway a link, and moves frames between the two until the link fails or the other host's registration ends.
    async fn run_link(&self, established: Established) {
        let Established { id, host, connection, version, streams } = established;
        let (node_writer, write_node_stream) = StreamWriter::new(streams.node_out);
        let (session_writer, write_session_stream) = StreamWriter::new(streams.session_out);
        let link = HostLink::new(id, connection.clone(), version, node_writer, session_writer);
        if self.report_if_newest(link, &host).await.is_err() {
            return;
        }

        let outcome = tokio::select! {
            outcome = self.read_datagrams(id, &connection) => outcome,
            outcome = self.read_stream(id, Channel::SessionStream, streams.session_in) => outcome,
            outcome = self.read_stream(id, Channel::NodeStream, streams.node_in) => outcome,
            outcome = write_session_stream => outcome,
            outcome = write_node_stream => outcome,
            error = self.until_unregistered(id.host, &host) => Err(error),
        };
        if let Err(error) = outcome {
            warn!("the link to host {} is down: {}", id.host, error.root_cause());
        }
        _ = self.report(LinkEvent::Down(id)).await;
    }

    /// Gives the gateway a link, unless a call that began later has already become a link to the same host.
    ///
    /// A host calls again only when it has abandoned its last call. The last packets of that call may still be on their way, and
    /// complete it here after the new one. It must not then replace the link that the caller is using.
    async fn report_if_newest(&self, link: HostLink, host: &HostRecord) -> Result<()> {
        let id = link.id();

        // The lock is held until the event is queued, so that the gateway gets the links in the order of this check.
        let mut newest_calls = self.newest_calls.lock().await;
        let newest = newest_calls.entry(id.host).or_default();
        ensure!(id.call > *newest, "a later call has got through first");
        *newest = id.call;

        info!("the link to host {} at {} is up", id.host, host.address);
        self.report(LinkEvent::Up(Box::new(link))).await
    }

    async fn read_datagrams(&self, id: LinkId, connection: &Connection) -> Result<()> {
        loop {
            let frame = connection.read_datagram().await?;
            self.report(LinkEvent::Frame(id, Channel::Datagram, frame)).await?;
        }
    }

    async fn read_stream(&self, id: LinkId, channel: Channel, mut reader: StreamReader) -> Result<()> {
        loop {
            let frame = reader.next_frame().await?;
            self.report(LinkEvent::Frame(id, channel, frame)).await?;
        }
    }

    async fn report(&self, event: LinkEvent) -> Result<()> {
        if self.events.send(event).await.is_err() {
            bail!("this host is stopping");
        }
        Ok(())
    }

    /// Waits until this registration of a host has ended, and returns that as an error.
    async fn until_unregistered(&self, number: u16, host: &HostRecord) -> anyhow::Error {
        let mut directory = self.directory.clone();
        _ = directory.wait_for(|directory| directory.hosts.get(&number) != Some(host)).await;
        anyhow!("it has left the directory")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_abandoned_call_that_completes_late_does_not_replace_the_link_of_a_later_call() -> Result<()> {
        let settings = "address = '127.0.0.1:1'\nlease = '3m'\netcd.endpoints = ['http://127.0.0.1:1']";
        let config: Config = toml::from_str(settings)?;
        let caller_key = HostKey::generate()?;
        let callee_key = HostKey::generate()?;
        let caller_socket = UdpSocket::bind("127.0.0.1:0")?;
        let callee_socket = UdpSocket::bind("127.0.0.1:0")?;
        let callee_address = callee_socket.local_addr()?;

        let record = |address, key: &HostKey| HostRecord { address, public_key: key.public_key(), registered_at: 1 };
        let hosts = [(1, record(caller_socket.local_addr()?, &caller_key)), (2, record(callee_address, &callee_key))];
        let (_publisher, directory) = watch::channel(Directory { hosts: hosts.into(), ..Directory::default() });
        let (_callee, mut events) = start(callee_socket, &config, 2, &callee_key, directory.clone())?;
        let caller = make_endpoint(caller_socket, &config, &caller_key, directory)?;

        // The first call stops short of its streams, as if their packets were held up.
        let first = caller.connect(callee_address, SERVER_NAME)?.await?;
        let second = caller.connect(callee_address, SERVER_NAME)?.await?;
        let _second_streams = Streams::open(&second).await?;
        let Some(LinkEvent::Up(_link)) = events.recv().await else { bail!("the second call made no link") };

        // Opening fails if the callee has already hung up.
        let _first_streams = Streams::open(&first).await;
        tokio::select! {
            biased;
            _ = events.recv() => bail!("the gateway was told of the first call"),
            _ = first.closed() => {}
        }
        assert_eq!(second.close_reason(), None);
        Ok(())
    }
}
