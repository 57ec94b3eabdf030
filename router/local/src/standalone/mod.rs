//! A router for one node, on ordinary sockets.
//!
//! A thread of its own receives. The node's threads send for themselves, so a datagram that has been flushed is with the
//! kernel, as after a socket's send.

#[cfg(target_os = "linux")]
#[path = "linux.rs"]
mod sockets;
#[cfg(not(target_os = "linux"))]
#[path = "portable.rs"]
mod sockets;
mod thread;

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use net64_abi::control::Hello;
use net64_abi::routing::{Routing, Sources};
use net64_engine::{Bell, Policy, PoolPolicy};
use rustix::event::{PollFd, PollFlags};
use socket2::{Domain, Type};
use sockets::Socket;

use crate::nodes::FIRST_PORT;
use crate::{Request, Router, SharedRouter, Start, clock};

/// These three are as for a router with default settings.
const MAX_SESSIONS: u32 = 128_000;
const SEND_TIMEOUT: Duration = Duration::from_millis(250);
const LAST_SENDS_TIMEOUT: Duration = Duration::from_millis(50);

/// How soon the thread tries again if something waits for room.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// The longest sleep. A session that a node's own thread has opened is first looked at after this, and so are the kernel's
/// counts of drops.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

/// How often a port of the kernel's choice may turn out to be taken in the other IP family.
const PORT_ATTEMPTS: usize = 16;

/// A running router. Dropping it closes its sockets.
pub struct Standalone {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    router: SharedRouter,
    sockets: Arc<[Arc<Socket>]>,
    /// Wakes the thread.
    bell: Bell,
    is_stopped: AtomicBool,
}

impl Standalone {
    /// Binds a node's ports on every address, and starts a router for it. The request is given its first port's number.
    pub fn start(request: &mut Request) -> io::Result<Self> {
        if request.hello.port == 0 && request.hello.claim == Hello::POOL {
            request.hello.port = FIRST_PORT;
        }
        let mut sockets = bind(request.hello.port)?;
        request.hello.port = sockets[0].address().port();
        for &port in &request.other_ports {
            sockets.extend(bind(port)?);
        }
        let sockets: Arc<[_]> = sockets.into();

        let has_ipv6 = sockets.iter().any(|socket| socket.address().is_ipv6());
        let ipv6 = if has_ipv6 { Sources::Any } else { Sources::None };
        // The standard library keys its hashes from the system's source of randomness.
        let random = RandomState::new();
        let for_io = sockets.clone();
        let router = Router::new(Start {
            max_nodes: 1,
            max_sessions: MAX_SESSIONS,
            policy: Policy { hash_key: std::array::from_fn(|word| random.hash_one(word)), ..Policy::default() },
            pool: PoolPolicy::default(),
            routing: Routing { ipv4: Sources::Any, ipv6, shares_network: true },
            send_timeout: SEND_TIMEOUT,
            last_fence: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64,
            make_io: Box::new(move |memory| Box::new(sockets::Io::new(memory, for_io.clone()))),
        })?;
        let shared = Arc::new(Shared { router, sockets, bell: Bell::new()?, is_stopped: AtomicBool::new(false) });
        Ok(Self { shared, thread: None })
    }

    /// The router, to which the node must attach before it is [served](Self::serve).
    pub fn router(&self) -> &SharedRouter {
        &self.shared.router
    }

    /// Starts to receive.
    pub fn serve(&mut self) -> io::Result<()> {
        let shared = self.shared.clone();
        self.thread = Some(thread::spawn_without_signals("net64-standalone", move || shared.receive_until_stopped())?);
        Ok(())
    }

    /// Sends what the node has flushed, on this thread. What finds no room is left to the router's own.
    pub fn send(&self) {
        if self.shared.router.lock().send() {
            self.shared.bell.ring();
        }
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Relaxed);
        self.shared.bell.ring();
        _ = self.thread.take().map(JoinHandle::join);
        let deadline = Instant::now() + LAST_SENDS_TIMEOUT;
        while self.shared.router.lock().send() && Instant::now() < deadline {
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

impl Shared {
    fn receive_until_stopped(&self) {
        let mut polled = vec![PollFd::new(self.bell.source(), PollFlags::IN)];
        polled.extend(self.sockets.iter().map(|socket| PollFd::new(&**socket, PollFlags::IN)));
        let mut next_review = Instant::now();
        while !self.is_stopped.load(Relaxed) {
            let mut router = self.router.lock();
            let is_waiting = router.send_and_receive();
            if Instant::now() >= next_review {
                next_review = Instant::now() + REVIEW_INTERVAL;
                router.count_socket_drops(self.sockets.iter().map(|socket| socket.take_new_drops()).sum());
                router.review();
            }
            let until_timer = router.timer_due().map(|due| Duration::from_nanos(due.saturating_sub(clock::now())));
            drop(router);

            let longest = if is_waiting { RETRY_INTERVAL } else { REVIEW_INTERVAL };
            let timeout = until_timer.map_or(longest, |until_timer| until_timer.min(longest));
            // Whatever has ended the wait, the next turn looks at every socket.
            _ = rustix::event::poll(&mut polled, timeout.try_into().ok().as_ref());
            if !polled[0].revents().is_empty() {
                self.bell.silence();
            }
        }
    }
}

/// Binds a port for IPv4 and, if the host has that, for IPv6. Zero takes one that is free in both.
fn bind(port: u16) -> io::Result<Vec<Arc<Socket>>> {
    let naming_port = |error: io::Error| io::Error::new(error.kind(), format!("port {port}: {error}"));
    let mut attempts = 1;
    loop {
        let ipv4 = Socket::bind((Ipv4Addr::UNSPECIFIED, port).into()).map_err(naming_port)?;
        match Socket::bind((Ipv6Addr::UNSPECIFIED, ipv4.address().port()).into()) {
            Ok(ipv6) => return Ok(vec![Arc::new(ipv4), Arc::new(ipv6)]),
            Err(error) if error.kind() != ErrorKind::AddrInUse => return Ok(vec![Arc::new(ipv4)]),
            Err(_) if port == 0 && attempts < PORT_ATTEMPTS => attempts += 1,
            Err(error) => return Err(naming_port(error)),
        }
    }
}

/// Asks the kernel from which address it would send to `peer`, if it has a route. Connecting sends nothing.
fn probe_source(wanted: Option<IpAddr>, peer: SocketAddr) -> Option<SocketAddr> {
    let probe = socket2::Socket::new(Domain::for_address(peer), Type::DGRAM, None).ok()?;
    _ = probe.set_broadcast(true);
    if let Some(wanted) = wanted {
        probe.bind(&crate::socket_address(wanted.into(), 0, scope_of(peer)).into()).ok()?;
    }
    probe.connect(&peer.into()).ok()?;
    probe.local_addr().ok()?.as_socket()
}

fn scope_of(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}
