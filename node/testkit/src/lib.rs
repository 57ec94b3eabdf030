//! Unit-test a node on the router's own engine, with no router process, no root and no network.
//!
//! A [`Network`] holds the engine, some clients and a simulated wire between them. Your node uses the real SDK. Time is
//! simulated too, and passes only in [`Network::advance`]. So a test is quick, and the same seed gives the same run.
//!
//! ```
//! use std::time::Duration;
//!
//! use net64_node::Event;
//! use net64_testkit::{Conditions, Network};
//!
//! let mut network = Network::new(7);
//! network.set_conditions(Conditions::new().loss(0.2).delay(Duration::from_millis(30)).reorder(0.1));
//! let (mut inbox, mut out) = network.attach(|node| node.port(7777).attach());
//! let client = network.client();
//!
//! let mut echoes = 0;
//! for _tick in 0..600 {
//!     network.send(client, 7777, b"ping");
//!     network.advance(Duration::from_secs(1) / 60);
//!     for event in &inbox.try_recv()? {
//!         if let Event::Packet { session, payload, .. } = event {
//!             out.accept(session)?;
//!             out.send(session, payload)?;
//!         }
//!     }
//!     out.flush();
//!     while network.recv(client).is_some() {
//!         echoes += 1;
//!     }
//! }
//! // A fifth is lost in each direction.
//! assert!((340..430).contains(&echoes));
//! # Ok::<(), net64_node::Error>(())
//! ```
//!
//! The limits are a router's defaults, except that a node may take any time over its packets. A packet's
//! [`Arrival::as_nanos`](net64_node::Arrival::as_nanos) is the network's [`elapsed`](Network::elapsed) time.

#![warn(missing_docs)]

mod core;
mod nodes;
mod router;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use net64_abi::address::Address;
use net64_engine::{Grant, Nanos, Placement, TokenPlace};
use net64_node::{Builder, Node, NodeId};
use router::{Router, server_for};
pub use wire::{Conditions, Received};
use wire::{ToRouter, Wire, nanos};

/// The engine must run at least this often, so that sessions expire on time.
const LONGEST_STEP: Nanos = 31_250_000;

/// A router, its clients, and the wire between them. It is meant for tests, so its calls panic when they fail.
pub struct Network {
    router: Router,
    wire: Wire,
    /// How many client addresses have been given out.
    clients: u32,
}

impl Network {
    /// Makes a network with a perfect wire, and room for eight nodes on any ports. The router's first port is 7777.
    /// `seed` decides every random choice that the wire makes.
    pub fn new(seed: u64) -> Self {
        let router = Router::new().unwrap_or_else(|error| panic!("cannot make a router: {error}"));
        Self { router, wire: Wire::new(seed), clients: 0 }
    }

    /// Sets what the wire does to each datagram from now on, in both directions.
    pub fn set_conditions(&mut self, conditions: Conditions) {
        self.wire.set_conditions(conditions);
    }

    /// Places sessions by a token in the first `bytes` of each datagram, as the router's `--placement prefix:BYTES` does.
    /// This applies to the nodes that attach from now on.
    pub fn route_by_prefix(&mut self, bytes: u8) {
        self.route_by(TokenPlace { bytes, is_suffix: false });
    }

    /// Places sessions by a token in the last `bytes` of each datagram, as the router's `--placement suffix:BYTES` does.
    /// This applies to the nodes that attach from now on.
    pub fn route_by_suffix(&mut self, bytes: u8) {
        self.route_by(TokenPlace { bytes, is_suffix: true });
    }

    fn route_by(&mut self, place: TokenPlace) {
        assert!((1..=TokenPlace::MAX_BYTES).contains(&place.bytes), "a token has 1 to {} bytes", TokenPlace::MAX_BYTES);
        self.router.set_placement(Placement::Token(place));
    }

    /// Sends the clients that present `token` within `ttl` to `node`, as `net64 token add` does.
    #[track_caller]
    pub fn add_token(&mut self, node: NodeId, token: &[u8], ttl: Duration) {
        self.insert_token(node, token, ttl, false);
    }

    /// Adds a token that can open only one session, as `net64 token add --single-use` does.
    #[track_caller]
    pub fn add_single_use_token(&mut self, node: NodeId, token: &[u8], ttl: Duration) {
        self.insert_token(node, token, ttl, true);
    }

    #[track_caller]
    fn insert_token(&mut self, node: NodeId, token: &[u8], ttl: Duration, single_use: bool) {
        let now = self.wire.now();
        let expires = now.saturating_add(nanos(ttl));
        let grant = Grant { node: Address::from_bits(node.to_bits()), expires, single_use };
        if let Err(error) = self.router.add_token(token, grant, now) {
            panic!("cannot add the token: {error}");
        }
    }

    /// Attaches a node to this network.
    ///
    /// The closure is given a builder that leads here. It should add its settings, and end with [`Builder::attach`] or
    /// [`Builder::socket`]. This returns what that call made, and the node leaves when you drop it.
    #[track_caller]
    pub fn attach<T: Send, E: fmt::Debug + Send>(&mut self, attach: impl FnOnce(Builder) -> Result<T, E> + Send) -> T {
        self.advance(Duration::ZERO);
        let builder = Node::builder().control(self.router.control_path()).timeout(Duration::ZERO);
        let attached = std::thread::scope(|scope| {
            let attaching = scope.spawn(|| attach(builder));
            while !attaching.is_finished() {
                self.router.accept_node();
            }
            attaching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        attached.expect("cannot attach the node")
    }

    /// The nodes that are attached, in the order in which they came.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.router.node_addresses().into_iter().map(|node| NodeId::from_bits(node.to_bits())).collect()
    }

    /// Returns an address that no client has had yet. You may also make up addresses of your own, IPv4 or IPv6.
    pub fn client(&mut self) -> SocketAddr {
        self.clients += 1;
        (Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + self.clients), 40_000).into()
    }

    /// Puts a datagram from `client` to the router's `port` on the wire.
    #[track_caller]
    pub fn send(&mut self, client: SocketAddr, port: u16, payload: &[u8]) {
        self.send_with_tos(client, (server_for(client), port).into(), payload, 0);
    }

    /// Puts a datagram that has this TOS on the wire, from `client` to `server`. The router serves any address, so you
    /// may make one up. It must be of the client's family.
    #[track_caller]
    pub fn send_with_tos(&mut self, client: SocketAddr, server: SocketAddr, payload: &[u8], tos: u8) {
        let is_ipv4 = |address: SocketAddr| address.ip().to_canonical().is_ipv4();
        assert!(is_ipv4(client) == is_ipv4(server), "{client} cannot send to {server}, which is of another family");
        assert!(
            payload.len() <= net64_abi::packet::MAX_PAYLOAD.into(),
            "a router takes no datagram of {} bytes",
            payload.len()
        );
        self.wire.send_to_router(ToRouter { client, server, payload: payload.to_vec(), tos });
    }

    /// Takes the next datagram that has reached `client`, if there is one. To read a node's beacons, pass the broadcast
    /// or multicast address that they were sent to.
    pub fn recv(&mut self, client: SocketAddr) -> Option<Vec<u8>> {
        self.recv_with_info(client).map(|received| received.payload)
    }

    /// Takes a datagram as [`recv`](Self::recv) does, and also tells where it came from and what the node chose of its
    /// IP header.
    pub fn recv_with_info(&mut self, client: SocketAddr) -> Option<Received> {
        self.wire.take_for_client(client)
    }

    /// Lets simulated time pass. The router carries out all that the nodes have flushed, and the datagrams that are due
    /// arrive. `time` may be zero.
    pub fn advance(&mut self, time: Duration) {
        let end = self.wire.now().saturating_add(nanos(time));
        loop {
            while self.router.turn(&mut self.wire) {}
            if self.wire.now() == end {
                return;
            }
            self.wire.advance_towards(end.min(self.wire.now() + LONGEST_STEP));
        }
    }

    /// How much simulated time has passed.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.wire.now())
    }

    /// How many sessions are accepted.
    pub fn accepted_sessions(&self) -> u32 {
        self.router.engine().session_counts().accepted
    }

    /// How many sessions are pending.
    pub fn pending_sessions(&self) -> u32 {
        self.router.engine().session_counts().pending
    }

    /// How many packets the router has dropped, under each of the reasons that `net64 status` shows. What the wire has
    /// lost is not counted.
    pub fn drops(&mut self) -> BTreeMap<&'static str, u64> {
        self.router.drops()
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("elapsed", &self.elapsed()).finish_non_exhaustive()
    }
}
