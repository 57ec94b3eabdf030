//! The control thread: it waits for callers, for nodes to end, for the network to change, and for orders.

mod admin;
mod captures;
mod claims;
mod interface;
mod listeners;
mod lists;
mod lock;
mod manager;
mod next_hops;
mod nodes;
mod queues;
mod reloading;
mod report;
mod sessions;
mod succession;
mod tokens;
mod yielding;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use captures::Capture;
use claims::Claims;
use interface::Follower;
pub use listeners::sudo_user;
use listeners::{Caller, Listener};
pub(crate) use listeners::{Listeners, admin_path};
pub(crate) use lists::MAX_RANGES;
use manager::ServiceManager;
use net64_attach::umem::Umem;
use net64_engine::{Engine, Nanos, NodeSlot, Roster};
use next_hops::NextHops;
use nodes::{Leaving, Node};
use rustix::event::{PollFd, PollFlags};
use tracing::{info, warn};
use yielding::Successor;

use crate::backend::Xdp;
use crate::channel::Channel;
use crate::estate::Estate;
use crate::monitoring::Monitor;
use crate::ports::Port;
use crate::site::Site;
use crate::status::Backend;
use crate::sys::poll;
use crate::threads::{Alarms, Threads};
use crate::{BackendChoice, Config, Lists, PortRange, Signal, Supervisor};

/// How long a caller may take to say what it wants, and how many may be doing so. The rest wait in the backlog.
const CALLER_PATIENCE: Duration = Duration::from_secs(5);
const MAX_CALLERS: usize = 128;

/// A node's first generation is below this, which keeps its address short enough to type.
const FIRST_GENERATIONS: u32 = 1_000_000;

/// What start-up made, and what it decided.
pub(crate) struct Resources<'a> {
    pub(crate) config: &'a Config,
    pub(crate) engine: &'a Engine,
    pub(crate) umem: &'a Umem,
    pub(crate) alarms: &'a Alarms,
    pub(crate) estate: &'a Estate,
    pub(crate) hash_key: [u64; 7],
    /// The most frames that the kernel may hold for one loop.
    pub(crate) kernel_frames: u32,
    pub(crate) tx_threads: bool,
}

pub(crate) struct Control<'a> {
    resources: Resources<'a>,
    /// As last loaded. What cannot change is read from the resources.
    settings: Config,
    config_reload_ok: bool,
    /// The real time of the start.
    started: Nanos,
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
    roster: Roster,
    /// By slot: the generation of its last node. They start at random, so that a node's peers from before a clean exit are not
    /// mistaken for those after it.
    generations: Vec<u32>,
    lists: Lists,
    /// The part that operators have listed. The next router takes the rest from its own settings.
    added_lists: Lists,
    successor: Option<Successor>,
    nodes_left: u64,
    captures: Vec<Capture>,
    monitor: Option<Monitor>,
    manager: ServiceManager,
}

/// A caller that has yet to say what it wants.
struct Waiting {
    who: Who,
    deadline: Instant,
}

enum Who {
    Node(Caller),
    /// With its user.
    Admin(Channel, u32),
}

impl Waiting {
    fn is_admin(&self) -> bool {
        matches!(self.who, Who::Admin(..))
    }

    fn watch(&self) -> PollFd<'_> {
        match &self.who {
            Who::Node(caller) => PollFd::new(&caller.socket, PollFlags::IN),
            Who::Admin(channel, _) => PollFd::new(channel, PollFlags::IN),
        }
    }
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
        let mut control = Self {
            settings: resources.config.clone(),
            config_reload_ok: true,
            started: net64_attach::clock::real_time(),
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
            roster: Roster::default(),
            generations: vec![crate::sys::random::<u32>()? % FIRST_GENERATIONS; resources.config.max_nodes.into()],
            lists: Lists::new(),
            added_lists: Lists::new(),
            successor: None,
            nodes_left: 0,
            captures: Vec::new(),
            monitor: None,
            manager: ServiceManager::new(),
            resources,
        };
        control.set_lists(control.resources.config.lists.clone())?;
        Ok(control)
    }

    pub(crate) fn run(mut self, listeners: &Listeners, supervisor: &mut dyn Supervisor) -> Result<()> {
        let alarms = self.resources.alarms;
        self.monitor =
            listeners.metrics.as_ref().map(|listener| Monitor::start(listener, &alarms.control)).transpose()?;
        self.announce(listeners);
        self.manager.ready();
        let mut waiting: Vec<Waiting> = Vec::new();
        loop {
            let mut watched = vec![
                PollFd::from_borrowed_fd(supervisor.as_fd(), PollFlags::IN),
                PollFd::new(&alarms.control, PollFlags::IN),
            ];
            // Each socket has its own count, so that silent callers at the nodes' cannot keep an operator out.
            let has_room = |is_admin| waiting.iter().filter(|it| it.is_admin() == is_admin).count() < MAX_CALLERS;
            let doors =
                [(&listeners.nodes, false), (&listeners.admin, true)].map(|door| has_room(door.1).then_some(door));
            watched.extend(waiting.iter().map(Waiting::watch));
            watched.extend(doors.iter().flatten().map(|(listener, _)| PollFd::new(listener, PollFlags::IN)));
            watched.extend(self.nodes.values().filter_map(Node::watch));
            watched.extend(self.follower.iter().map(Follower::watch));
            watched.extend(self.successor.iter().map(Successor::watch));
            watched.extend(self.captures.iter().map(Capture::watch));
            let timers = [
                self.next_look_at_nodes(),
                self.manager.due(),
                self.follower.as_ref().map(Follower::due),
                self.successor.as_ref().map(|successor| successor.deadline),
            ];
            let deadline = waiting.iter().map(|waiting| waiting.deadline).chain(timers.into_iter().flatten()).min();
            let ready = poll(watched, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())))?;
            if ready[0]
                && supervisor.signals().into_iter().any(|order| self.obey(order, supervisor, listeners).is_break())
            {
                return Ok(());
            }
            // A thread that is stuck never returns from its job, and then the watchdog barks.
            self.manager.keep_alive(|| drop((self.threads.on_loops(|_| ()), self.threads.on_tx_workers(|_, _| ()))));

            self.follow_interface();
            for node in alarms.take_corrupt() {
                self.expel(node, "it wrote to its rings what no correct node writes");
            }
            // After the poll and before any request, so that a node that ended before a request was sent has left.
            self.see_off_ended_nodes()?;
            self.reclaim_from_leaving();
            self.end_captures(Capture::is_over);
            self.monitor.iter().for_each(|monitor| monitor.answer(|| self.status()));

            for (Waiting { who, deadline }, &has_spoken) in std::mem::take(&mut waiting).into_iter().zip(&ready[2..]) {
                let unanswered = match who {
                    Who::Admin(channel, user) if has_spoken => {
                        self.answer_admin(channel, user, listeners).map(|channel| Who::Admin(channel, user))
                    }
                    Who::Node(caller) if has_spoken => {
                        self.answer_node(caller);
                        None
                    }
                    silent => Some(silent),
                };
                waiting.extend(unanswered.filter(|_| Instant::now() < deadline).map(|who| Waiting { who, deadline }));
            }
            if self.go_on_yielding(listeners) {
                return Ok(());
            }
            waiting.extend(doors.into_iter().flatten().filter_map(|(listener, is_admin)| accept(listener, is_admin)));
        }
    }

    fn obey(&mut self, order: Signal, supervisor: &mut dyn Supervisor, listeners: &Listeners) -> ControlFlow<()> {
        match order {
            Signal::Reload => {
                self.reload(supervisor, listeners);
                return ControlFlow::Continue(());
            }
            Signal::Suspend => info!(event = "stopping", "stopping, and leaving the sessions to the next router"),
            Signal::Stop => {
                info!(event = "stopping", "stopping");
                self.resources.estate.remove();
            }
        }
        self.manager.stopping();
        self.end_captures(|_| true);
        ControlFlow::Break(())
    }

    fn announce(&self, listeners: &Listeners) {
        let config = self.resources.config;
        if config.iface.is_some() && config.backend == BackendChoice::Auto && self.xdp.is_none() {
            warn!(event = "backend", backend = %self.backend, "backend {}: {}", self.backend, self.full_reason());
        } else {
            info!(event = "backend", backend = %self.backend, "backend {}: {}", self.backend, self.full_reason());
        }
        if self.xdp.is_some() {
            warn!("packets that XDP steers bypass this host's firewall, and tcpdump: use `net64 capture`");
        }
        if let Some(name) = config.iface.as_ref().filter(|_| self.site.addresses.is_empty()) {
            warn!("{name} has no address yet; if it is a member of a bond or a bridge, name that instead");
        }
        let lone_ports = config.ports.iter().map(|range| range.ports()).filter(|ports| ports.len() == 1).flatten();
        for lone_port in lone_ports.filter(|&number| self.claims.served().all(|port| port.number != number)) {
            _ = self
                .claims
                .patiently(|| Port::bind(lone_port, &self.site.addresses))
                .inspect_err(|error| warn!("no node can attach yet: {error}"));
        }
        let (ports, control) = (PortRange::describe(&config.ports), listeners.nodes.path.display());
        if let Some(Monitor { address, .. }) = &self.monitor {
            info!(event = "metrics", %address, "metrics are at http://{address}/metrics");
        }
        info!(event = "serving", ports, %control, "serving port {ports} of {:?}; nodes attach at {control}", self.site.ips());
    }

    fn full_reason(&self) -> String {
        match self.next_hops.obstacle() {
            Some(obstacle) => format!("{}; replies go through the kernel, because {obstacle}", self.reason),
            None => self.reason.clone(),
        }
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
    let (user, deadline) = (caller.user, Instant::now() + CALLER_PATIENCE);
    match (listener.admits(&caller), is_admin) {
        (true, true) => return Some(Waiting { who: Who::Admin(Channel::new(caller.socket), user), deadline }),
        (true, false) => return Some(Waiting { who: Who::Node(caller), deadline }),
        (false, true) => Channel::new(caller.socket)
            .refuse(&anyhow!("user {user} did not start this router: use sudo, or `--allow-admin {user}`")),
        (false, false) => {
            let reason = format!("user {user} may not attach: start the router with `--allow-user {user}`");
            net64_attach::handshake::refuse(caller.socket.as_fd(), &reason);
        }
    }
    None
}
