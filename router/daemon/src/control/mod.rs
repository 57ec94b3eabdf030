//! The control thread: it waits for callers, for nodes to end, for the network to change, and for the order to stop.

mod admin;
mod claims;
mod interface;
mod listeners;
mod next_hops;
mod nodes;
mod protocol;
mod queues;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use claims::Claims;
use interface::Follower;
use listeners::{Caller, Listener};
pub(crate) use listeners::{Listeners, admin_path, sudo_user};
use net64_engine::{Engine, NodeSlot};
use net64_userspace::umem::Umem;
use next_hops::NextHops;
use nodes::{Leaving, Node};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use tracing::{info, warn};

use crate::backend::Xdp;
use crate::ports::Port;
use crate::site::Site;
use crate::status::Backend;
use crate::threads::{Alarms, Threads};
use crate::{BackendChoice, Config, PortRange};

/// How long a caller may take to say what it wants, and how many may be doing so. The rest wait in the backlog.
const CALLER_PATIENCE: Duration = Duration::from_secs(5);
const MAX_CALLERS: usize = 128;

/// What start-up made, and what it decided.
pub(crate) struct Resources<'a> {
    pub(crate) config: &'a Config,
    pub(crate) engine: &'a Engine,
    pub(crate) umem: &'a Umem,
    pub(crate) alarms: &'a Alarms,
    /// The most frames that the kernel may hold for one loop.
    pub(crate) kernel_frames: u32,
    pub(crate) tx_threads: bool,
}

pub(crate) struct Control<'a> {
    resources: Resources<'a>,
    site: Site,
    /// What carries packets at the moment, and why.
    backend: Backend,
    reason: String,
    /// Dropped before the threads, so that traffic is the kernel's again before their sockets close.
    xdp: Option<Xdp>,
    queues: queues::State,
    next_hops: NextHops,
    /// If an interface was named.
    follower: Option<Follower>,
    claims: Claims,
    threads: Threads<'a>,
    nodes: BTreeMap<NodeSlot, Node>,
    leaving: Vec<Leaving>,
    /// By slot: how many nodes have had it.
    generations: Vec<u32>,
}

/// A caller that has yet to say what it wants.
struct Waiting {
    caller: Caller,
    is_admin: bool,
    deadline: Instant,
}

impl<'a> Control<'a> {
    /// `backend` is what the threads use until `xdp` has queues. If there is no `xdp`, `reason` says why.
    pub(crate) fn new(
        resources: Resources<'a>,
        site: Site,
        xdp: Option<Xdp>,
        backend: Backend,
        reason: String,
        threads: Threads<'a>,
    ) -> Result<Self> {
        Ok(Self {
            site,
            backend,
            reason,
            xdp,
            queues: queues::State::default(),
            next_hops: NextHops::default(),
            follower: resources.config.iface.clone().map(Follower::new).transpose()?,
            claims: Claims::new(),
            threads,
            nodes: BTreeMap::new(),
            leaving: Vec::new(),
            generations: vec![0; resources.config.max_nodes.into()],
            resources,
        })
    }

    pub(crate) fn run(mut self, listeners: &Listeners, stop: BorrowedFd<'_>) -> Result<()> {
        self.announce(listeners);
        let alarms = self.resources.alarms;
        let mut waiting: Vec<Waiting> = Vec::new();
        loop {
            let accepting = if waiting.len() < MAX_CALLERS { PollFlags::IN } else { PollFlags::empty() };
            let mut watched = vec![PollFd::new(&stop, PollFlags::IN), PollFd::new(&alarms.control, PollFlags::IN)];
            watched.extend([&listeners.nodes, &listeners.admin].map(|listener| PollFd::new(listener, accepting)));
            watched.extend(waiting.iter().map(|waiting| PollFd::new(&waiting.caller.socket, PollFlags::IN)));
            watched.extend(self.nodes.values().map(Node::watch));
            watched.extend(self.follower.iter().map(Follower::watch));
            let timers = self.next_look_at_leaving().into_iter().chain(self.follower.iter().map(Follower::due));
            let deadline = waiting.iter().map(|waiting| waiting.deadline).chain(timers).min();
            let ready = poll(watched, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))?;
            if ready[0] {
                info!("stopping");
                return Ok(());
            }

            self.follow_interface();
            for node in alarms.take_corrupt() {
                self.expel(node, "it wrote to its rings what no correct node writes");
            }
            // After the poll and before any request, so that a node that ended before a request was sent has left.
            self.see_off_ended_nodes()?;
            self.reclaim_from_leaving();

            for (waiter, &has_spoken) in std::mem::take(&mut waiting).into_iter().zip(&ready[4..]) {
                match waiter {
                    Waiting { caller, is_admin: true, .. } if has_spoken => self.answer_admin(caller),
                    Waiting { caller, .. } if has_spoken => self.answer_node(caller),
                    _ if Instant::now() < waiter.deadline => waiting.push(waiter),
                    _ => {}
                }
            }
            waiting.extend(accept(&listeners.nodes, false));
            waiting.extend(accept(&listeners.admin, true));
        }
    }

    fn announce(&self, listeners: &Listeners) {
        let config = self.resources.config;
        if config.iface.is_some() && config.backend == BackendChoice::Auto && self.xdp.is_none() {
            warn!("backend {}: {}", self.backend, self.full_reason());
        } else {
            info!("backend {}: {}", self.backend, self.full_reason());
        }
        if self.xdp.is_some() {
            warn!("packets that XDP steers bypass this host's firewall, and tcpdump");
        }
        if let Some(name) = config.iface.as_ref().filter(|_| self.site.addresses.is_empty()) {
            warn!("{name} has no address yet; if it is a member of a bond or a bridge, name that instead");
        }
        for lone_port in config.ports.iter().map(|range| range.ports()).filter(|ports| ports.len() == 1).flatten() {
            _ = self
                .claims
                .patiently(|| Port::bind(lone_port, &self.site.addresses))
                .inspect_err(|error| warn!("no node can attach yet: {error}"));
        }
        let (ports, control) = (PortRange::describe(&config.ports), listeners.nodes.path.display());
        info!("serving port {ports} of {:?}; nodes attach at {control}", self.site.ips());
    }

    fn full_reason(&self) -> String {
        match self.next_hops.obstacle() {
            Some(obstacle) => format!("{}; replies go through the kernel, because {obstacle}", self.reason),
            None => self.reason.clone(),
        }
    }
}

/// Waits, and returns which descriptors are ready.
fn poll(mut watched: Vec<PollFd<'_>>, timeout: Option<Duration>) -> Result<Vec<bool>> {
    let timeout = timeout.map(TryInto::try_into).transpose()?;
    match rustix::event::poll(&mut watched, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(watched.iter().map(|fd| !fd.revents().is_empty()).collect()),
        Err(errno) => Err(errno.into()),
    }
}

/// Takes a caller if there is one, and turns it away unless its user is allowed.
fn accept(listener: &Listener, is_admin: bool) -> Option<Waiting> {
    let caller = listener.accept().unwrap_or_else(|error| {
        // The caller is still there, so without a pause we would be back at once.
        warn!("cannot accept a caller at {}: {error}", listener.path.display());
        std::thread::sleep(Duration::from_millis(100));
        None
    })?;
    if listener.admits(&caller) {
        return Some(Waiting { caller, is_admin, deadline: Instant::now() + CALLER_PATIENCE });
    }
    let user = caller.user;
    if is_admin {
        admin::refuse(caller, &format!("user {user} did not start this router: use sudo"));
    } else {
        let reason = format!("user {user} may not attach: start the router with `--allow-user {user}`");
        protocol::refuse(caller.socket.as_fd(), &reason);
    }
    None
}
