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

mod simulated;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use net64_abi::address::Address;
use net64_engine::{DropReason, Grant, Nanos, Placement, Policy, PoolPolicy, TokenPlace};
use net64_local::{Router, SharedRouter, Start};
use net64_node::{Builder, Node, NodeId};
use parking_lot::Mutex;
use simulated::{Simulated, server_for};
pub use wire::{Conditions, Received};
use wire::{ToRouter, Wire, nanos};

/// The engine must run at least this often, so that sessions expire on time.
const LONGEST_STEP: Nanos = 31_250_000;

const NO_SUCH_NODE: &str = "there is no such node";

const MAX_NODES: u16 = 8;
const MAX_SESSIONS: u32 = 16_384;

/// A router, its clients, and the wire between them. It is meant for tests, so its calls panic when they fail.
pub struct Network {
    router: SharedRouter,
    wire: Arc<Mutex<Wire>>,
    /// How many client addresses have been given out.
    clients: u32,
}

impl Network {
    /// Makes a network with a perfect wire, and room for eight nodes on any ports. The router's first port is 7777.
    /// `seed` decides every random choice that the wire makes.
    pub fn new(seed: u64) -> Self {
        let wire = Arc::new(Mutex::new(Wire::new(seed)));
        let routers_wire = wire.clone();
        let router = Router::new(Start {
            max_nodes: MAX_NODES,
            max_sessions: MAX_SESSIONS,
            policy: Policy { max_tokens: MAX_SESSIONS, ..Policy::default() },
            pool: PoolPolicy { stall_timeout: None, stale_after: None, ..PoolPolicy::default() },
            routing: Default::default(),
            // Nothing makes room while a node waits.
            send_timeout: Duration::ZERO,
            last_fence: 0,
            make_io: Box::new(move |memory| Box::new(Simulated { wire: routers_wire.clone(), memory })),
        });
        Self { router: router.unwrap_or_else(|error| panic!("cannot make a router: {error}")), wire, clients: 0 }
    }

    /// Sets what the wire does to each datagram from now on, in both directions.
    pub fn set_conditions(&mut self, conditions: Conditions) {
        self.wire.lock().set_conditions(conditions);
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
        self.router.lock().pool_mut().placement = Placement::Token(place);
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
        let now = self.wire.lock().now();
        let expires = now.saturating_add(nanos(ttl));
        let grant = Grant { node: Address::from_bits(node.to_bits()), expires, single_use };
        let router = self.router.lock();
        let config = router.nodes().find(|config| config.address == grant.node).expect(NO_SUCH_NODE);
        let place = config.pool.placement.token().expect("call `route_by_prefix` or `route_by_suffix` before `attach`");
        let has_left = |node| router.nodes().all(|config| config.address != node);
        if let Err(error) = router.engine().grant(config.port, place, token, grant, has_left, now) {
            panic!("cannot add the token: {error}");
        }
    }

    /// Attaches a node to this network.
    ///
    /// The closure is given a builder that leads here. It should add its settings, and end with [`Builder::attach`] or
    /// [`Builder::socket`]. This returns what that call made, and the node leaves when you drop it.
    #[track_caller]
    pub fn attach<T, E: fmt::Debug>(&mut self, attach: impl FnOnce(Builder) -> Result<T, E>) -> T {
        self.advance(Duration::ZERO);
        attach(Node::builder().test_router(self.router.clone())).expect("cannot attach the node")
    }

    /// The nodes that are attached, in the order in which they came.
    pub fn nodes(&self) -> Vec<NodeId> {
        let mut nodes = Vec::from_iter(self.router.lock().nodes().map(|config| config.address));
        nodes.sort_by_key(|address| address.generation());
        nodes.into_iter().map(|node| NodeId::from_bits(node.to_bits())).collect()
    }

    /// Stops or resumes giving a node new sessions, as `net64 drain` and its `--undo` do.
    #[track_caller]
    pub fn set_draining(&mut self, node: NodeId, is_draining: bool) {
        assert!(self.router.lock().set_draining(Address::from_bits(node.to_bits()), is_draining), "{NO_SUCH_NODE}");
    }

    /// Stops or resumes giving a node its events, as if it hung. Its receive calls return empty batches meanwhile.
    ///
    /// While any node is stalled, the router has its default `--stall-timeout`. So half a second after the node's first
    /// unread packet, new sessions go to the others and hand-offs to it fail.
    #[track_caller]
    pub fn set_stalled(&mut self, node: NodeId, is_stalled: bool) {
        assert!(self.router.lock().set_held_back(Address::from_bits(node.to_bits()), is_stalled), "{NO_SUCH_NODE}");
    }

    /// Crashes the router, and starts the next. Sessions, tokens and keys go on, and hand-offs that were under way fail.
    ///
    /// Each node moves to the new router once it has read what the last one gave it. The datagrams that it sends before
    /// that are lost, and [`drops`](Self::drops) starts again from nothing.
    pub fn restart_router(&mut self) {
        self.router.lock().restart().unwrap_or_else(|error| panic!("cannot make a router: {error}"));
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
        self.wire.lock().send_to_router(ToRouter { client, server, payload: payload.to_vec(), tos });
    }

    /// Takes the next datagram that has reached `client`, if there is one. To read a node's beacons, pass the broadcast
    /// or multicast address that they were sent to.
    pub fn recv(&mut self, client: SocketAddr) -> Option<Vec<u8>> {
        self.recv_with_info(client).map(|received| received.payload)
    }

    /// Takes a datagram as [`recv`](Self::recv) does, and also tells where it came from and what the node chose of its
    /// IP header.
    pub fn recv_with_info(&mut self, client: SocketAddr) -> Option<Received> {
        self.wire.lock().take_for_client(client)
    }

    /// Lets simulated time pass. The router carries out all that the nodes have flushed, and the datagrams that are due
    /// arrive. `time` may be zero.
    pub fn advance(&mut self, time: Duration) {
        let end = self.wire.lock().now().saturating_add(nanos(time));
        let mut router = self.router.lock();
        loop {
            router.send_and_receive();
            if router.remove_departed() {
                continue;
            }
            router.review();

            let mut wire = self.wire.lock();
            if wire.now() == end && !wire.has_due() {
                return;
            }
            let limit = end.min(wire.now() + LONGEST_STEP);
            wire.advance_towards(limit);
        }
    }

    /// How much simulated time has passed.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.wire.lock().now())
    }

    /// How many sessions are accepted.
    pub fn accepted_sessions(&self) -> u32 {
        self.router.lock().engine().session_counts().accepted
    }

    /// How many sessions are pending.
    pub fn pending_sessions(&self) -> u32 {
        self.router.lock().engine().session_counts().pending
    }

    /// How many packets the router has dropped, under each of the reasons that `net64 status` shows. What the wire has
    /// lost is not counted.
    pub fn drops(&mut self) -> BTreeMap<&'static str, u64> {
        let mut router = self.router.lock();
        DropReason::ALL
            .iter()
            .map(|&reason| (reason.name(), router.drops(reason)))
            .filter(|&(_, count)| count > 0)
            .collect()
    }
}

// Its calls panic only before they change anything.
impl std::panic::UnwindSafe for Network {}
impl std::panic::RefUnwindSafe for Network {}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("elapsed", &self.elapsed()).finish_non_exhaustive()
    }
}
