//! Choosing how a node attaches.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use net64_abi::control::Hello;
use rustix::thread::CpuSet;

use crate::attachment::Attachment;
use crate::handshake::{AttachReply, AttachRequest};
use crate::inbox::{Connection, Peers, ReceiveLanes, Receiver};
use crate::relay::Relay;
use crate::send::{Messages, SendLanes};
use crate::{Error, Inbox, Outbox, WaitStrategy, handshake};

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
            rejoin_timeout: Duration::MAX,
            wait: WaitStrategy::default(),
            max_batch: usize::MAX,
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
    /// Each different way in which a port has been asked for. Only one can be honoured.
    claims: Vec<Claim>,
    name: Option<String>,
    flags: u32,
    control: Option<PathBuf>,
    timeout: Option<Duration>,
    rejoin_timeout: Duration,
    wait: WaitStrategy,
    max_batch: usize,
    core: Option<usize>,
}

/// How a node wants its port.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Claim {
    Own(u16),
    Pool(u16),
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
    /// A node serves one port, so [`attach`](Self::attach) fails if this or [`pool`](Self::pool) has named another.
    pub fn port(self, port: u16) -> Self {
        self.claim(Claim::Own(port))
    }

    /// Takes the [port](Self::port) over if another node of this user owns it, as an earlier build may.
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
    /// has the fewest.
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
        Self { rejoin_timeout, ..self }
    }

    /// Sets how the inbox waits for events. By default it spins for a moment before it sleeps, if packets have lately
    /// arrived within that moment.
    pub fn wait(self, wait: WaitStrategy) -> Self {
        Self { wait, ..self }
    }

    /// Limits the number of packets in a batch, and so how far the handling of one batch can run past a tick.
    ///
    /// By default a batch can hold all the packets that the router keeps for a node, so one call a tick reads them all.
    pub fn max_batch(self, packets: usize) -> Self {
        Self { max_batch: packets.max(1), ..self }
    }

    /// Pins the thread that calls [`attach`](Self::attach) to `core`, which must be one that the thread may run on.
    /// Other threads are not changed, but any that this thread spawns afterwards inherit the core.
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

    /// Attaches to the router, and returns the parts from which both an inbox and a socket are made.
    pub(crate) fn attach_receiver(self) -> Result<(Receiver, Outbox), Error> {
        let pinned = self.core.map(only_core).transpose()?;
        let hello = self.hello()?;
        let (reply, request) = handshake::attach(self.control, self.timeout, hello)?;
        let halves = open_halves(reply, request, self.rejoin_timeout, self.max_batch, self.wait)?;
        if let Some(core) = pinned {
            rustix::thread::sched_setaffinity(None, &core).map_err(Error::system("pin this thread"))?;
        }
        Ok(halves)
    }

    fn hello(&self) -> Result<Hello, Error> {
        let (claim, port) = match self.claims[..] {
            [] => (Hello::POOL, 0),
            [Claim::Pool(port)] => (Hello::POOL, port),
            [Claim::Own(port)] => (Hello::OWN, port),
            [first, second, ..] => {
                return Err(Error::Setting(format!(
                    "a node serves one port, but this one was given {first} and {second}: attach a node for each"
                )));
            }
        };
        if self.flags & Hello::TAKEOVER != 0 && (claim != Hello::OWN || port == 0) {
            return Err(Error::Setting(
                "`.takeover()` needs `.port(N)`: in a pool, drain the old node instead".to_owned(),
            ));
        }
        let name = match &self.name {
            Some(name) => padded(check_name(name)?),
            None => padded(&program_name()),
        };
        Ok(Hello { claim, port, name, ticket: [0; 16], flags: self.flags })
    }
}

/// Maps what a router has given a node, and returns the node's receiving half and its sending half.
pub(crate) fn open_halves(
    reply: AttachReply,
    request: AttachRequest,
    rejoin_timeout: Duration,
    max_batch: usize,
    wait: WaitStrategy,
) -> Result<(Receiver, Outbox), Error> {
    let (attachment, send_area) = Attachment::new(reply, request.relocate())?;

    // The outbox tells the inbox of new peers, and the inbox tells the outbox of new routers.
    let (to_inbox, new_peers) = mpsc::channel();
    let (to_outbox, next_routers) = mpsc::channel();
    let relay = Arc::new(Relay::default());

    let receive_lanes = ReceiveLanes::new(attachment.clone(), relay.clone(), max_batch)?;
    let connection = Connection::new(request, rejoin_timeout);
    let receiver = Receiver::new(receive_lanes, connection, Peers::new(new_peers), to_outbox, wait);
    let outbox = Outbox::new(SendLanes::new(attachment, send_area)?, next_routers, Messages::new(to_inbox), relay);
    Ok((receiver, outbox))
}

/// The set that holds only `core`, if this thread may run there.
fn only_core(core: usize) -> Result<CpuSet, Error> {
    let allowed = rustix::thread::sched_getaffinity(None).map_err(Error::system("read this thread's cores"))?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if !allowed.contains(&core) {
        return Err(Error::Setting(format!("cannot pin to core {core}: this thread may run only on {allowed:?}")));
    }
    let mut only = CpuSet::new();
    only.set(core);
    Ok(only)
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
