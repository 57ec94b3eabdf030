//! A router under test, and the clients and nodes around it.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use net64_node::{Builder, CloseReason, Event, Inbox, Node, Outbox, Session};
use net64_router::status::{Backend, Status};
use net64_testbed::{Host, Network, Process, free_udp_port, privileged, wait_until};
use rustix::process::Signal;
use tempfile::TempDir;

pub const NET64: &str = env!("CARGO_BIN_EXE_net64");

/// Only a failure waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Makes each of these functions of a [`Setup`] a test on every setup.
macro_rules! on_every_setup {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_setup!(@ $test: xdp Xdp, xdp_threads XdpThreads, xdp_generic XdpGeneric, xdp_jumbo XdpJumbo);
            on_every_setup!(@ $test: io_uring IoUring, io_uring_threads IoUringThreads);
            on_every_setup!(@ $test: socket Socket, socket_threads SocketThreads);
        }
    )*};
    (@ $test:ident: $($name:ident $setup:ident),*) => {$(
        #[test]
        fn $name() {
            if crate::kit::Setup::$setup.can_run() {
                super::$test(crate::kit::Setup::$setup);
            }
        }
    )*};
}

/// The same on one setup of each backend, for tests that take a while.
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_setup!(@ $test: xdp XdpThreads, io_uring IoUring, socket Socket);
        }
    )*};
}

/// A backend and a way of threading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// One queue and one thread.
    Xdp,
    /// Four queues, two loops, and TX workers on threads of their own.
    XdpThreads,
    /// With fewer queues than the client, for which veth refuses native XDP. The client finishes its checksums.
    XdpGeneric,
    /// On an MTU of 9,000 bytes, at which veth takes only a frags-aware program.
    XdpJumbo,
    /// This and the rest are on loopback, with no privileges.
    IoUring,
    IoUringThreads,
    Socket,
    SocketThreads,
}

impl Setup {
    pub fn can_run(self) -> bool {
        !self.is_xdp() || privileged("XDP on a veth pair")
    }

    /// A router's flags for this setup, and then `others`.
    pub fn flags(self, others: &str) -> String {
        let backend = if self.is_xdp() { "xdp --iface server0".to_owned() } else { self.backend().to_string() };
        let threads = match self {
            Self::XdpThreads | Self::IoUringThreads | Self::SocketThreads => "--loops 2 --tx-worker thread",
            _ => "--loops 1 --tx-worker inline",
        };
        format!("--backend {backend} {threads} {others}")
    }

    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpThreads | Self::XdpGeneric | Self::XdpJumbo)
    }

    pub fn backend(self) -> Backend {
        match self {
            Self::Xdp | Self::XdpThreads | Self::XdpJumbo => Backend::XdpCopy,
            Self::XdpGeneric => Backend::XdpGeneric,
            Self::IoUring | Self::IoUringThreads => Backend::IoUring,
            Self::Socket | Self::SocketThreads => Backend::Socket,
        }
    }

    pub fn network(self) -> Option<Network> {
        let queues = match self {
            Self::XdpThreads => 4,
            Self::XdpGeneric => 2,
            _ => 1,
        };
        let network = self.is_xdp().then(|| Network::new(queues).unwrap())?;
        if self == Self::XdpGeneric {
            let Network { server, client } = &network;
            succeed(server.namespace.command("ethtool").args(["-L", &server.iface, "rx", "1", "tx", "1"]));
            succeed(client.namespace.command("ethtool").args(["-K", &client.iface, "tx", "off"]));
        }
        if self == Self::XdpJumbo {
            for host in [&network.server, &network.client] {
                succeed(host.namespace.command("ip").args(["link", "set", &host.iface, "mtu", "9000"]));
            }
        }
        Some(network)
    }
}

/// The hosts and the control path of a router, which need not be running.
pub struct Site {
    pub network: Option<Network>,
    pub control: PathBuf,
    /// The router's first port.
    pub port: u16,
    _folder: TempDir,
}

impl Site {
    pub fn new(network: Option<Network>) -> Self {
        let folder = TempDir::new().unwrap();
        let port = if network.is_some() { 7777 } else { free_udp_port() };
        Self { network, control: folder.path().join("control"), port, _folder: folder }
    }

    /// A `net64` command on the server's host.
    pub fn net64<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Command {
        let mut command = self
            .network
            .as_ref()
            .map_or_else(|| Command::new(NET64), |network| network.server.namespace.command(NET64));
        command.args(args).env("NET64_CONTROL", &self.control).env_remove("SUDO_UID");
        command
    }

    /// Starts a router with these flags, and does not wait for it.
    pub fn spawn_router(&self, flags: &str) -> Process {
        let mut command = self.net64(["router", "--port", &self.port.to_string()]);
        command.args(flags.split_whitespace());
        // A test reads its node's inbox when it gets round to it.
        for limit in ["--stall-timeout", "--stale-after"].into_iter().filter(|limit| !flags.contains(limit)) {
            command.args([limit, "off"]);
        }
        // Nor does it always accept what it sends.
        for budget in ["--source-budget", "--total-budget"].into_iter().filter(|_| !flags.contains("-budget")) {
            command.args([budget, "100000000"]);
        }
        Process::spawn(command).unwrap()
    }

    /// Starts a router, and waits until it serves.
    pub fn start_router(self, flags: &str) -> Rig {
        let router = self.spawn_router(flags);
        router.wait_for_output("serving").unwrap();
        Rig { router, site: self }
    }

    pub fn server(&self) -> &Host {
        &self.network.as_ref().unwrap().server
    }

    pub fn client_host(&self) -> &Host {
        &self.network.as_ref().unwrap().client
    }

    pub fn on_server<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.network {
            Some(network) => network.server.namespace.run(work),
            None => work(),
        }
    }

    /// A node's settings, for one in this process.
    pub fn node(&self) -> Builder {
        Node::builder().control(&self.control).timeout(PATIENCE)
    }

    pub fn server_ip(&self, ipv6: bool) -> IpAddr {
        match (&self.network, ipv6) {
            (Some(network), false) => network.server.ipv4.into(),
            (Some(network), true) => network.server.ipv6.into(),
            (None, false) => Ipv4Addr::LOCALHOST.into(),
            (None, true) => Ipv6Addr::LOCALHOST.into(),
        }
    }

    /// A client of the router's first port, over IPv4.
    pub fn client(&self) -> Client {
        self.client_of((self.server_ip(false), self.port).into(), 0)
    }

    /// A client of `server`, from this port of the client's host, or from any if it is zero.
    pub fn client_of(&self, server: SocketAddr, port: u16) -> Client {
        let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let open = || {
            let socket = UdpSocket::bind((any, port))?;
            socket.connect(server)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            std::io::Result::Ok(Client(socket))
        };
        self.network.as_ref().map_or_else(open, |network| network.client.namespace.run(open)).unwrap()
    }
}

/// A router that is serving.
pub struct Rig {
    pub router: Process,
    pub site: Site,
}

impl std::ops::Deref for Rig {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Rig {
    /// Fails unless the router has the very backend that the setup names.
    pub fn start(setup: Setup, flags: &str) -> Self {
        let rig = Site::new(setup.network()).start_router(&setup.flags(flags));
        assert_eq!(rig.status().backend, setup.backend());
        rig
    }

    /// Kills the router if it is running, and starts another with these flags.
    pub fn crash_and_restart(&mut self, flags: &str) {
        kill(&self.router);
        self.router = self.spawn_router(flags);
        self.router.wait_for_output("serving").unwrap();
    }

    /// Has a router with these flags take over, and waits for the old one to end.
    pub fn take_over(&mut self, flags: &str) {
        let successor = self.spawn_router(&format!("--takeover {flags}"));
        successor.wait_for_output("serving").unwrap();
        assert!(std::mem::replace(&mut self.router, successor).wait_for_exit().unwrap().success());
    }

    /// Also checks that the ledger accounts for every frame.
    pub fn status(&self) -> Status {
        let status = Status::fetch(Some(&self.control)).unwrap();
        let frames = &status.frames;
        assert_eq!(frames.free + frames.with_kernel + frames.with_nodes, frames.total, "{frames:?}");
        status
    }

    pub fn wait_for(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        wait_until(what, || Some(self.status()).filter(&holds))
            .unwrap_or_else(|error| panic!("{error}: {:#?}", self.status()))
    }

    /// Starts `net64 echo` with these flags, and waits until it is attached.
    pub fn echo(&self, flags: &str) -> Process {
        let echo = Process::spawn(self.net64(["echo"].into_iter().chain(flags.split_whitespace()))).unwrap();
        echo.wait_for_output("echoing on port").unwrap();
        echo
    }

    /// A node in this process, in the default pool.
    pub fn attach(&self) -> (Inbox, Outbox) {
        self.node().attach().unwrap()
    }

    /// Waits until the client's echoes come back, and stay off the companion socket.
    pub fn assert_echoes_by_xdp(&self, client: &Client) {
        let by_socket = || {
            let packets = self.status().packets;
            (packets.received_by.socket, packets.sent_by.socket)
        };
        let by_xdp = || {
            let before = by_socket();
            (0..20).all(|_| client.try_echo()).then(by_socket).filter(|&after| after == before)
        };
        wait_until("twenty echoes in a row by XDP", by_xdp)
            .unwrap_or_else(|error| panic!("{error}: {:#?}", self.status()));
    }

    /// Sends a burst, in steps small enough for any socket buffer, and waits until the router has had it all.
    pub fn deliver(&self, client: &Client, packets: u64) {
        let before = self.status().packets.received;
        for sent in 1..=packets {
            client.send(b"burst");
            if sent % 100 == 0 || sent == packets {
                self.wait_for("a burst to arrive", |status| status.packets.received >= before + sent);
            }
        }
    }
}

/// The drop reasons that have counted anything.
pub fn drops(status: &Status) -> Vec<(&str, u64)> {
    status.drops.iter().filter(|&(_, &count)| count > 0).map(|(reason, &count)| (reason.as_str(), count)).collect()
}

/// A connected socket, so it hears only replies that come from the very address that it used.
pub struct Client(pub UdpSocket);

impl Client {
    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn send(&self, payload: &[u8]) {
        assert_eq!(self.0.send(payload).unwrap(), payload.len());
    }

    pub fn recv(&self) -> Vec<u8> {
        let mut buffer = vec![0; 1 << 16];
        let len = self.0.recv(&mut buffer).expect("no reply");
        buffer.truncate(len);
        buffer
    }

    /// For a network that may be losing packets: sends one, and says whether it came back soon.
    pub fn try_echo(&self) -> bool {
        let (mark, mut reply) = (fastrand::u128(..).to_ne_bytes(), [0; 16]);
        self.0.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        _ = self.0.send(&mark);
        while reply != mark && self.0.recv(&mut reply).is_ok() {}
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        reply == mark
    }

    /// Sends random bytes, and checks that they come back.
    pub fn assert_echo(&self, len: usize) {
        let mut payload = vec![0; len];
        fastrand::Rng::with_seed(len as u64).fill(&mut payload);
        self.send(&payload);
        assert!(self.recv() == payload, "the echo of {len} bytes differs");
    }
}

/// An [`Event`] that owns its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Seen {
    Opened(Session, SocketAddr),
    Inherited(Session, SocketAddr),
    Packet(Session, SocketAddr, Vec<u8>),
    Closed(Session, SocketAddr, CloseReason),
}

impl Seen {
    pub fn session(&self) -> Session {
        let (Self::Opened(session, ..)
        | Self::Inherited(session, ..)
        | Self::Packet(session, ..)
        | Self::Closed(session, ..)) = self;
        *session
    }
}

/// Reads until there are `count` events, and fails if there are more.
pub fn events(inbox: &mut Inbox, count: usize) -> Vec<Seen> {
    let (mut seen, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while seen.len() < count && Instant::now() < deadline {
        seen.extend(inbox.recv_until(deadline).unwrap().iter().map(|event| match event {
            Event::Opened { session, peer, .. } => Seen::Opened(session, peer),
            Event::Inherited { session, peer, .. } => Seen::Inherited(session, peer),
            Event::Packet { session, peer, payload, .. } => Seen::Packet(session, peer, payload.to_vec()),
            Event::Closed { session, peer, reason, .. } => Seen::Closed(session, peer, reason),
            other => panic!("unexpected {other:?}"),
        }));
    }
    assert_eq!(seen.len(), count, "{seen:?}");
    seen
}

/// Has the client open a session, which stays pending.
pub fn open_session(client: &Client, inbox: &mut Inbox, payload: &[u8]) -> Session {
    client.send(payload);
    let seen = events(inbox, 2);
    let (session, peer) = (seen[0].session(), client.address());
    assert_eq!(seen, [Seen::Opened(session, peer), Seen::Packet(session, peer, payload.to_vec())]);
    session
}

/// Runs a command that must succeed, and returns its output.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Runs shell commands on a host, all of which must succeed, and returns their output.
pub fn run_on(host: &Host, script: &str) -> String {
    succeed(host.namespace.command("sh").args(["-ec", script]))
}

/// Waits for a process to fail without a panic, and checks that it says all of `words`.
pub fn assert_fails_saying(process: &Process, words: &[&str]) {
    let code = process.wait_for_exit().unwrap().code();
    let output = process.output();
    assert!(matches!(code, Some(1 | 2)), "exit code {code:?}: {output}");
    assert!(words.iter().all(|word| output.contains(word)), "expected {words:?} in: {output}");
}

/// Sends SIGKILL, and waits until it has gone.
pub fn kill(process: &Process) {
    process.signal(Signal::KILL);
    process.wait_for_exit().unwrap();
}

/// Sends SIGSTOP, and waits until every thread has stopped.
pub fn freeze(process: &Process) {
    process.signal(Signal::STOP);
    let is_stopped = |task: std::fs::DirEntry| {
        let status = std::fs::read_to_string(task.path().join("status")).unwrap_or_default();
        status.to_lowercase().contains("state:\tt")
    };
    let tasks = || std::fs::read_dir(format!("/proc/{}/task", process.pid())).unwrap().flatten();
    wait_until("a process to stop", || tasks().all(is_stopped).then_some(())).unwrap();
}
