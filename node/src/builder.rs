//! Choosing how a node attaches.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use net64_abi::control::{Hello, STANDALONE_VARIABLE, TAKEOVER_VARIABLE};
use net64_local::{Request, SharedRouter};

use crate::attachment::Attachment;
use crate::inbox::{Connection, Peers, ReceiveLanes, Receiver};
use crate::link::{self, Door, Grant};
use crate::relay::Relay;
use crate::send::{Messages, SendLanes};
use crate::{Error, Inbox, Outbox, WaitStrategy, pinning};

/// A game server process behind the router. Start with [`Node::builder`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Node;

impl Node {
    /// Returns the default settings, with which the node joins the pool on the router's first port.
    pub fn builder() -> Builder {
        Builder {
            claims: Vec::new(),
            name: None,
            flags: 0,
            control: None,
            timeout: None,
            is_standalone: false,
            test_router: None,
            halves: Halves { rejoin_timeout: Duration::MAX, max_batch: usize::MAX, ..Halves::default() },
            core: None,
        }
    }
}

/// The settings of a node that has yet to attach.
///
/// ```no_run
/// use net64_node::{Node, WaitStrategy};
///
/// let (inbox, out) = Node::builder().pool(7777).name("shard-3").pin(3).wait(WaitStrategy::Spin).attach()?;
/// # Ok::<(), net64_node::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    /// Each different way in which a port has been asked for, in order.
    claims: Vec<Claim>,
    name: Option<String>,
    flags: u32,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only a router process has a path"))]
    control: Option<PathBuf>,
    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only a router process is waited for"))]
    timeout: Option<Duration>,
    is_standalone: bool,
    test_router: Option<TestRouter>,
    halves: Halves,
    core: Option<usize>,
}

#[derive(Clone)]
struct TestRouter(SharedRouter);

impl fmt::Debug for TestRouter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TestRouter")
    }
}

// A builder only passes the router on.
impl std::panic::UnwindSafe for TestRouter {}
impl std::panic::RefUnwindSafe for TestRouter {}

/// The settings of a node's inbox and outbox, whichever router it has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Halves {
    pub(crate) rejoin_timeout: Duration,
    pub(crate) wait: WaitStrategy,
    pub(crate) max_batch: usize,
    pub(crate) watches_nodes: bool,
    pub(crate) has_cookies: bool,
    pub(crate) other_ports: Vec<u16>,
}

/// How a node wants its port.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Claim {
    Own(u16),
    Pool(u16),
}

impl Claim {
    /// The claim as a hello has it, and its port.
    fn parts(self) -> (u16, u16) {
        match self {
            Self::Own(port) => (Hello::OWN, port),
            Self::Pool(port) => (Hello::POOL, port),
        }
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(port) => write!(f, "`.port({port})`"),
            Self::Pool(port) => write!(f, "`.pool({port})`"),
        }
    }
}

impl Builder {
    /// Makes this the owner of `port`, which the router must allow. Zero takes any free port, and [`Inbox::port`]
    /// tells which.
    ///
    /// Call it again for each further port, such as one for queries, up to eight in all. A packet's
    /// [`local_addr`](crate::PacketInfo::local_addr) tells to which it came. The limits are those of the first port. A node
    /// owns all of its ports or shares all, so [`attach`](Self::attach) fails if [`pool`](Self::pool) has named one too.
    pub fn port(self, port: u16) -> Self {
        self.claim(Claim::Own(port))
    }

    /// Takes over from an earlier build of this user's: the node that owns the [port](Self::port) or, in a
    /// [pool](Self::pool), the one that has this [name](Self::name).
    ///
    /// New clients then come to this node. The other keeps its sessions, gets [`Event::Draining`](crate::Event::Draining),
    /// and may [hand them off](Outbox::begin_hand_off). It gets the new clients again if this node ends, stalls, is
    /// drained, or says that it is not [ready](Outbox::set_ready).
    pub fn takeover(self) -> Self {
        Self { flags: self.flags | Hello::TAKEOVER, ..self }
    }

    /// Joins the *pool* of nodes that share `port`. Zero means the router's first port.
    ///
    /// The router's `--placement` decides which node of a pool gets each new session. By default it is the node that
    /// has the fewest. Call this again for each further port that the pool is to share.
    pub fn pool(self, port: u16) -> Self {
        self.claim(Claim::Pool(port))
    }

    fn claim(mut self, claim: Claim) -> Self {
        if !self.claims.contains(&claim) {
            self.claims.push(claim);
        }
        self
    }

    /// Sets the name by which `net64 status` and other nodes know this one. The default is the program's name.
    ///
    /// [`attach`](Self::attach) fails if the name has more than 60 bytes, or a NUL.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Has each new client of the first port show that it is at its address, before this node hears of it. So it is safe to
    /// [accept](Outbox::accept) every session as it opens.
    ///
    /// The router answers a client's first datagram with a challenge, and drops that datagram. The client must
    /// [answer](crate::answer_challenge), and send its datagram again. All nodes of a pool thus have one secret, which
    /// outlasts a restart of the router.
    pub fn cookies(self) -> Self {
        Self { flags: self.flags | Hello::COOKIES, halves: Halves { has_cookies: true, ..self.halves }, ..self }
    }

    /// Serves the ports on ordinary sockets, on every address of this host, and looks for no router. Setting the environment
    /// variable `NET64_STANDALONE` to 1 does the same, and on systems other than Linux every node is standalone.
    ///
    /// Sessions, limits and events are as with a router that has default settings. But the node is alone: it finds no other,
    /// shares no port, and gets each key that it claims. A thread of its own receives for it.
    pub fn standalone(self) -> Self {
        Self { is_standalone: true, ..self }
    }

    /// Attaches to the router of a test, whatever the environment says.
    #[doc(hidden)]
    pub fn test_router(self, router: SharedRouter) -> Self {
        Self { test_router: Some(TestRouter(router)), ..self }
    }

    /// Asks for an [`Event::NodeJoined`](crate::Event::NodeJoined) for each other node that is there or that comes, and for
    /// an [`Event::NodeLeft`](crate::Event::NodeLeft) when it ends.
    pub fn watch_nodes(self) -> Self {
        Self { halves: Halves { watches_nodes: true, ..self.halves }, ..self }
    }

    /// Hides this node from the others, and them from it. No messages or hand-offs pass in either direction.
    pub fn unlisted(self) -> Self {
        Self { flags: self.flags | Hello::UNLISTED, ..self }
    }

    /// Attaches as if `net64 drain` had been run on this node, so that the router gives it no new sessions.
    ///
    /// That suits a node that only exchanges messages or takes hand-offs, such as a store or a monitor. It also suits a
    /// node that should get no players until an operator says so.
    pub fn draining(self) -> Self {
        Self { flags: self.flags | Hello::DRAINING, ..self }
    }

    /// Has the router keep a session open for as long as this node sends to it, even if its client is silent.
    ///
    /// That suits a server with time-outs of its own, or with spectators who only listen. The session closes once both sides
    /// have been silent for about 30 s. An `--idle-timeout` that the operator has set still counts the client alone.
    pub fn keep_while_sending(self) -> Self {
        Self { flags: self.flags | Hello::KEEP_WHILE_SENDING, ..self }
    }

    /// Marks this as a node for trying Net64 out. Unless `may_join_any_pool`, the router does not let it into a pool
    /// with any other kind of node, and drains it if one joins.
    #[doc(hidden)]
    pub fn trial(self, may_join_any_pool: bool) -> Self {
        let only_with_trials = if may_join_any_pool { 0 } else { Hello::ONLY_WITH_TRIALS };
        Self { flags: self.flags | Hello::TRIAL | only_with_trials, ..self }
    }

    /// Sets the path of the router's socket. The default is the environment variable `NET64_CONTROL`. Without that, the
    /// node looks for this user's router, and then for root's.
    pub fn control(self, path: impl Into<PathBuf>) -> Self {
        Self { control: Some(path.into()), ..self }
    }

    /// Sets how long [`attach`](Self::attach) waits for a router to start. By default it waits for ever. A node that has
    /// to wait says so once, on standard error.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets how long the node waits for another router after its own has gone. After that, the inbox's calls fail with
    /// [`Error::RouterGone`]. By default it waits for ever.
    pub fn rejoin_timeout(self, rejoin_timeout: Duration) -> Self {
        Self { halves: Halves { rejoin_timeout, ..self.halves }, ..self }
    }

    /// Sets how the inbox waits for events. By default it spins for a moment before it sleeps, if packets have lately
    /// arrived within that moment.
    pub fn wait(self, wait: WaitStrategy) -> Self {
        Self { halves: Halves { wait, ..self.halves }, ..self }
    }

    /// Limits the number of packets in a batch, and so how far the handling of one batch can run past a tick.
    ///
    /// By default a batch can hold all the packets that the router keeps for a node, so one call a tick reads them all.
    pub fn max_batch(self, packets: usize) -> Self {
        Self { halves: Halves { max_batch: packets.max(1), ..self.halves }, ..self }
    }

    /// Pins the thread that calls [`attach`](Self::attach) to `core`, which must be one that the thread may run on.
    /// Other threads are not changed, but any that this thread spawns afterwards inherit the core. Only Linux pins.
    pub fn pin(self, core: usize) -> Self {
        Self { core: Some(core), ..self }
    }

    /// Attaches to the router, and returns the two halves of the node. If no router is running, this waits for one.
    ///
    /// The port is served from the moment that this returns, until both halves are dropped or the process ends. Each
    /// half may go to a thread of its own.
    pub fn attach(self) -> Result<(Inbox, Outbox), Error> {
        let (receiver, mut outbox) = self.attach_receiver()?;
        let (inbox, outbox_share) = Inbox::new(receiver);
        outbox.stand_in_for(outbox_share);
        Ok((inbox, outbox))
    }

    pub(crate) fn has_several_ports(&self) -> bool {
        self.claims.len() > 1
    }

    /// Attaches to the router, and returns the parts from which both an inbox and a socket are made.
    pub(crate) fn attach_receiver(self) -> Result<(Receiver, Outbox), Error> {
        let pin = self.core.map(pinning::prepare).transpose()?;
        let request = self.request()?;
        let halves = Halves { other_ports: request.other_ports.clone(), ..self.halves.clone() };
        let (grant, door) = self.find_router(request)?;
        let halves = halves.open(grant, door)?;
        pin.map_or(Ok(()), |pin| pin())?;
        Ok(halves)
    }

    fn find_router(self, request: Request) -> Result<(Grant, Option<Box<dyn Door>>), Error> {
        if let Some(TestRouter(router)) = self.test_router {
            return Ok((link::local::attach(router, request)?, None));
        }
        match self.is_standalone || is_set(STANDALONE_VARIABLE)? {
            #[cfg(target_os = "linux")]
            false => {
                let (grant, door) = link::handshake::attach(self.control, self.timeout, request)?;
                Ok((grant, Some(Box::new(door))))
            }
            _ => Ok((link::local::attach_standalone(request)?, None)),
        }
    }

    fn request(&self) -> Result<Request, Error> {
        let (&first, others) = self.claims.split_first().unwrap_or((&Claim::Pool(0), &[]));
        let (claim, port) = first.parts();
        let mistake = |text: String| Err(Error::Setting(text));
        if let Some(other) = others.iter().find(|other| other.parts().0 != claim) {
            return mistake(format!("a node owns all of its ports or shares all, but was given {first} and {other}"));
        }
        let other_ports = Vec::from_iter(others.iter().map(|other| other.parts().1));
        if other_ports.len() >= Hello::MAX_PORTS || other_ports.contains(&0) {
            return mistake(format!("a node can have {} ports, and only the first can be zero", Hello::MAX_PORTS));
        }

        let mut flags = self.flags;
        match first {
            Claim::Own(1..) if is_set(TAKEOVER_VARIABLE)? => flags |= Hello::TAKEOVER,
            Claim::Own(0) | Claim::Pool(_)
                if flags & Hello::TAKEOVER != 0 && (claim == Hello::OWN || self.name.is_none()) =>
            {
                return mistake(
                    "`.takeover()` needs `.port(N)` or, in a pool, the `.name(…)` of the node to replace".to_owned(),
                );
            }
            _ => {}
        }
        let name = match &self.name {
            Some(name) => padded(check_name(name)?),
            None => padded(&program_name()),
        };
        Ok(Request { hello: Hello { claim, port, name, ticket: [0; 16], flags }, other_ports })
    }
}

impl Halves {
    /// Returns the receiving half and the sending half of a node that a router has let in.
    pub(crate) fn open(self, grant: Grant, door: Option<Box<dyn Door>>) -> Result<(Receiver, Outbox), Error> {
        let (attachment, send_area) = Attachment::new(grant);

        // The outbox tells the inbox of new peers, and the inbox tells the outbox of new routers.
        let (to_inbox, new_peers) = mpsc::channel();
        let (to_outbox, next_routers) = mpsc::channel();
        let relay = Arc::new(Relay::new(self.watches_nodes));

        let receive_lanes = ReceiveLanes::new(attachment.clone(), relay.clone(), self.max_batch, self.has_cookies)?;
        let connection = Connection::new(door, self.rejoin_timeout);
        let peers = Peers::new(new_peers, self.watches_nodes);
        let receiver = Receiver::new(receive_lanes, connection, peers, to_outbox, self.wait);
        let send_lanes = SendLanes::new(attachment, send_area)?;
        Ok((receiver, Outbox::new(send_lanes, next_routers, Messages::new(to_inbox), relay, self.other_ports)))
    }
}

/// Reads an environment variable that is a switch.
fn is_set(variable: &str) -> Result<bool, Error> {
    let value = std::env::var_os(variable).unwrap_or_default();
    // Windows's `set NAME=1 && command` keeps the space.
    match value.to_string_lossy().trim() {
        "" | "0" | "false" => Ok(false),
        "1" | "true" => Ok(true),
        other => Err(Error::Setting(format!("{variable} must be 1 or 0, and is {other:?}"))),
    }
}

pub(crate) fn program_name() -> String {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Fails if the router could not keep all of a name, so that other nodes would not find this one by it.
fn check_name(name: &str) -> Result<&str, Error> {
    if name.len() > Hello::NAME_BYTES {
        let limit = Hello::NAME_BYTES;
        return Err(Error::Setting(format!("a node's name can have {limit} bytes, and this one has {}", name.len())));
    }
    if name.contains('\0') {
        return Err(Error::Setting(format!("a node's name cannot contain a NUL, as {name:?} does")));
    }
    Ok(name)
}

/// Cuts or pads a name to the length that it has in a hello.
pub(crate) fn padded(name: &str) -> [u8; Hello::NAME_BYTES] {
    let mut bytes = [0; Hello::NAME_BYTES];
    let len = name.floor_char_boundary(bytes.len());
    bytes[..len].copy_from_slice(&name.as_bytes()[..len]);
    bytes
}
