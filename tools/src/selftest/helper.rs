//! The second host, and the connection to it. Each side writes one line of JSON for each load.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{panic, thread};

use anyhow::{Context, Result, ensure};
use net64_userspace::interface::Interface;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::load::{self, Plan};

/// The most that the second host sends, whatever it is asked.
pub(super) const MAX_RATE: u64 = 20_000_000;
pub(super) const MAX_DURATION: Duration = Duration::from_secs(10);
const MAX_LOADS: usize = 100;

/// How long either side waits for the other's next line. That covers a load, and a link that is down for a while.
const LINE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LINE_BYTES: u64 = 1024;

/// The clients of all sending threads together. Under the steady load each sends 50 packets a second, as a player might.
const CLIENTS: u32 = 200;
const PAYLOAD_BYTES: usize = 64;

/// What one thread can be trusted to send.
const RATE_PER_THREAD: u64 = 100_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Load {
    pub(super) rate: u64,
    pub(super) duration: Duration,
}

/// What came of a load.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Counts {
    pub(super) sent: u64,
    pub(super) echoed: u64,
    pub(super) damaged: u64,
}

struct Connection(BufReader<TcpStream>);

impl Connection {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_read_timeout(Some(LINE_TIMEOUT))?;
        Ok(Self(BufReader::new(stream)))
    }

    fn write(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.0.get_mut().write_all(line.as_bytes()).context("the other host has gone")
    }

    /// Reads a message, or returns `None` if the other side has hung up.
    fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = Vec::new();
        self.0.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).context("the other host does not answer")?;
        let message = (!line.is_empty()).then(|| serde_json::from_slice(&line));
        message.transpose().ok().context("the other host does not run `net64 selftest` of this release")
    }
}

/// The second host, as the host under test has it.
pub(super) struct Helper {
    connection: Connection,
    local_addr: SocketAddr,
    interrupted: Arc<AtomicBool>,
}

impl Helper {
    /// Says what to run on the second host, and waits until that has connected.
    pub(super) fn wait_for(interface: &Interface, port: u16) -> Result<Self> {
        let is_link_local = |ip: &&IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let ip =
            interface.addresses.iter().find(|ip| !is_link_local(ip)).context("it has only a link-local address")?;
        let any: IpAddr = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let listener = TcpListener::bind((any, port))
            .with_context(|| format!("cannot listen on port {port}: give another --port"))?;
        eprintln!("On the second host, run:\n\n    net64 selftest --send-to {}\n", SocketAddr::new(*ip, port));

        let (stream, _) = listener.accept()?;
        let local_addr = stream.local_addr()?;
        ensure!(
            interface.addresses.contains(&local_addr.ip().to_canonical())
                && stream.peer_addr()?.ip() != local_addr.ip(),
            "the packets would not come by that interface: run the command above, and on another host"
        );
        Ok(Self { connection: Connection::new(stream)?, local_addr, interrupted: Arc::default() })
    }

    /// Has no further load begin once this flag is set.
    pub(super) fn stop_on(&mut self, interrupted: Arc<AtomicBool>) {
        self.interrupted = interrupted;
    }

    /// Returns the address to which the second host sends.
    pub(super) fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    pub(super) fn send(&mut self, load: Load) -> Result<Counts> {
        self.begin(load)?;
        self.finish()
    }

    pub(super) fn begin(&mut self, load: Load) -> Result<()> {
        ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
        self.connection.write(&load)
    }

    pub(super) fn finish(&mut self) -> Result<Counts> {
        self.connection.read()?.context("the second host has gone")
    }
}

/// Sends the loads that the host under test asks for, to that host alone, until it hangs up.
pub(super) fn run(server: SocketAddr) -> Result<()> {
    let stream = TcpStream::connect_timeout(&server, MAX_DURATION)
        .with_context(|| format!("cannot reach {server} by TCP: is `net64 selftest --iface NAME` waiting there?"))?;
    let mut connection = Connection::new(stream)?;
    for _ in 0..MAX_LOADS {
        let Some(Load { rate, duration }) = connection.read()? else { break };
        let load = Load { rate: rate.clamp(1, MAX_RATE), duration: duration.min(MAX_DURATION) };
        eprintln!("sending up to {} packets/s for {:?}", load.rate, load.duration);
        connection.write(&send(server, load)?)?;
    }
    eprintln!("done: the other host has the report");
    Ok(())
}

fn send(server: SocketAddr, Load { rate, duration }: Load) -> Result<Counts> {
    // Each sending thread has another that receives.
    let most_threads = thread::available_parallelism().map_or(1, |cores| cores.get() as u64 / 2).clamp(1, 16);
    let threads = rate.div_ceil(RATE_PER_THREAD).min(most_threads);
    let clients = CLIENTS / threads as u32;
    let plan =
        Plan { server, clients, rate: rate / threads, size: PAYLOAD_BYTES, duration, linger: load::DEFAULT_LINGER };

    thread::scope(|scope| {
        let senders =
            Vec::from_iter((0..threads).map(|_| scope.spawn(|| load::generate(&plan, &AtomicBool::new(false)))));
        let mut counts = Counts::default();
        for sender in senders {
            let report = sender.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            counts.sent += report.sent();
            counts.echoed += report.intact();
            counts.damaged += report.invalid();
        }
        Ok(counts)
    })
}
