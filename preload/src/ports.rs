//! The ports that the program has bound, and what the router should know of each.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use net64_abi::packet::Ip;
use net64_abi::preload::{Binding, Served};

use crate::epolls::Sockets;
use crate::ffi::sys;
use crate::socket::{FileId, Socket};

/// The user is told if the program has neither read a port nor waited for it after this long.
const UNUSED_AFTER: Duration = Duration::from_secs(5);

/// The most ports that the user is told of. A relay or a resolver may bind a new one for each request.
const MOST_NAMED: u64 = 16;

static NAMED_PORTS: AtomicU64 = AtomicU64::new(0);

/// The index of the loopback interface in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

/// How far the router has a port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// It does not know of it.
    Unknown,
    /// It shows the port as the node's, and leaves its packets to the kernel.
    Standby,
    /// It takes the port's packets.
    Active,
}

pub(crate) struct Port {
    number: u16,
    /// The port's sockets, in the order in which they were bound.
    members: Vec<FileId>,
    /// The bindings that the router has been given, and the addresses that it has bound for them.
    claimed: Vec<Binding>,
    served: Vec<Served>,
    /// No more is asked of the router until then, because it has failed to do what was last asked.
    retry_at: Option<Instant>,
    /// Whether the router has asked to bind the port on an address that has come since.
    is_rebind_wanted: bool,
    /// Why the port is not accelerated, as the user was last told.
    complaint: Option<String>,
    /// How many other ports had been complained of before this one was.
    place_among_named: Option<u64>,
    has_mentioned_loopback: bool,
    bound_at: Instant,
}

pub(crate) fn stage_of(bindings: &[Binding]) -> Stage {
    match bindings.first() {
        None => Stage::Unknown,
        Some(Binding { is_active: 0, .. }) => Stage::Standby,
        Some(_) => Stage::Active,
    }
}

/// Returns these bindings as they are in a stage.
pub(crate) fn in_stage(bindings: &[Binding], stage: Stage) -> Vec<Binding> {
    let staged = bindings.iter().map(|&binding| Binding { is_active: (stage == Stage::Active).into(), ..binding });
    staged.filter(|_| stage != Stage::Unknown).collect()
}

impl Port {
    pub(crate) fn new(number: u16) -> Self {
        Self {
            number,
            members: Vec::new(),
            claimed: Vec::new(),
            served: Vec::new(),
            retry_at: None,
            is_rebind_wanted: false,
            complaint: None,
            place_among_named: None,
            has_mentioned_loopback: false,
            bound_at: Instant::now(),
        }
    }

    pub(crate) fn members(&self) -> &[FileId] {
        &self.members
    }

    pub(crate) fn add(&mut self, id: FileId) {
        self.members.push(id);
    }

    pub(crate) fn remove(&mut self, id: FileId) {
        self.members.retain(|&member| member != id);
    }

    pub(crate) fn claimed(&self) -> &[Binding] {
        &self.claimed
    }

    pub(crate) fn stage(&self) -> Stage {
        stage_of(&self.claimed)
    }

    /// Notes what the router has agreed to.
    pub(crate) fn set_claimed(&mut self, claimed: Vec<Binding>, served: &[Served]) {
        self.claimed = claimed;
        self.is_rebind_wanted = false;
        self.served = served.iter().filter(|served| served.port == self.number).copied().collect();
    }

    /// Has the port's bindings repeated after a pause, if the router has the port.
    pub(crate) fn want_rebind(&mut self, pause: Duration) {
        if self.stage() == Stage::Active {
            self.is_rebind_wanted = true;
            self.retry_after(pause);
        }
    }

    pub(crate) fn is_rebind_wanted(&self) -> bool {
        self.is_rebind_wanted
    }

    /// Whether another process may have the port too.
    pub(crate) fn may_be_shared(&self, sockets: &Sockets) -> bool {
        self.sockets(sockets).any(|socket| socket.options.reuses_port || socket.is_inherited)
    }

    /// Whether the router has bound any address of the port.
    pub(crate) fn is_served(&self) -> bool {
        !self.served.is_empty()
    }

    /// Whether the router takes the port's packets for this address.
    pub(crate) fn is_served_on(&self, ip: IpAddr) -> bool {
        let covers = |served: IpAddr| served == ip || (served.is_unspecified() && served.is_ipv4() == ip.is_ipv4());
        self.stage() == Stage::Active && self.served.iter().any(|served| covers(Ip(served.ip).into()))
    }

    /// Tells each of the port's sockets with which hop limits the router sends for it.
    pub(crate) fn share_hop_limits(&self, sockets: &mut Sockets) {
        for id in &self.members {
            let Some(socket) = sockets.get_mut(id) else { continue };
            socket.routers_hop_limits = [true, false].map(|is_ipv4| {
                let is_own = |ip: IpAddr| ip.is_ipv4() == is_ipv4 && (ip.is_unspecified() || socket.has_ip(ip));
                self.served.iter().find(|served| is_own(Ip(served.ip).into())).map(|served| served.hop_limit)
            });
        }
    }

    /// The index of the interface by which a packet for this address has come, or zero if that is not known.
    pub(crate) fn interface_of(&self, ip: IpAddr) -> u32 {
        if ip.is_loopback() { LOOPBACK_INDEX } else { self.served.first().map_or(0, |served| served.interface) }
    }

    /// Picks the socket that gets a datagram, as the kernel would: the best fit, and then the last to be bound or, with
    /// `SO_REUSEPORT`, one by a hash.
    #[inline]
    pub(crate) fn choose(&self, peer: SocketAddr, local_ip: IpAddr, sockets: &Sockets) -> Option<FileId> {
        let order = |&id: &FileId| {
            let socket = sockets.get(&id)?;
            let is_hashed = socket.options.reuses_port && self.members.len() > 1;
            let tiebreak = if is_hashed { FixedState::default().hash_one((peer, socket.identity)) } else { id };
            Some((socket.rank_for(peer, local_ip)?, tiebreak, id))
        };
        self.members.iter().filter_map(order).max().map(|(.., id)| id)
    }

    fn sockets<'s>(&self, sockets: &'s Sockets) -> impl Iterator<Item = &'s Socket> {
        self.members.iter().filter_map(|id| sockets.get(id))
    }

    /// Returns what keeps the library from receiving for one of the port's sockets.
    pub(crate) fn obstacle(&self, sockets: &Sockets) -> Option<&'static str> {
        self.sockets(sockets).find_map(|socket| socket.obstacle.or(socket.options.obstacle))
    }

    /// Returns the bindings that the router should be given next, unless it has those already. The stage rises by one at a
    /// time. `has_read` says whether the program has ever received through the library.
    pub(crate) fn next_claim(&self, sockets: &Sockets, has_read: bool, now: Instant) -> Option<Vec<Binding>> {
        let mut bindings: Vec<Binding> = Vec::new();
        for socket in self.sockets(sockets) {
            for ip in socket.bound_ips() {
                let (hop_limit, ip) = (socket.options.of_family(ip.is_ipv4()).hop_limit, Ip::from(ip).0);
                if bindings.iter().all(|binding| binding.ip != ip) {
                    let socket = socket.identity.1 as u32;
                    bindings.push(Binding { ip, socket, port: self.number, is_active: 0, hop_limit });
                }
            }
        }

        let may_retry = self.retry_at.is_none_or(|at| now >= at);
        let wanted = match self.stage() {
            _ if bindings.is_empty() || self.obstacle(sockets).is_some() => Stage::Unknown,
            // The router would give this process the new clients of whichever one listens.
            _ if self.may_be_shared(sockets) && self.sockets(sockets).all(|socket| socket.connection.is_some()) => {
                Stage::Unknown
            }
            Stage::Unknown
                if may_retry && self.sockets(sockets).any(|socket| !socket.is_inherited || socket.allows_router()) =>
            {
                Stage::Standby
            }
            Stage::Standby if may_retry && self.may_activate(sockets, has_read) => Stage::Active,
            stage => stage,
        };
        // The router must let go of the packets before the node leaves, so that none is left in the rings.
        let next = match (self.stage(), wanted) {
            (Stage::Active, Stage::Unknown) => in_stage(&self.claimed, Stage::Standby),
            _ => in_stage(&bindings, wanted),
        };
        (next != self.claimed || (self.is_rebind_wanted && may_retry)).then_some(next)
    }

    fn may_activate(&self, sockets: &Sockets, has_read: bool) -> bool {
        // If another process has the port on the router already, no packet will come for this one to read.
        (has_read || self.may_be_shared(sockets))
            && self.sockets(sockets).any(Socket::allows_router)
            && self.sockets(sockets).all(|socket| socket.blocked_readers == 0)
    }

    pub(crate) fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Asks no more of the router for a while.
    pub(crate) fn retry_after(&mut self, pause: Duration) {
        self.retry_at = Some(Instant::now() + pause);
    }

    /// Tells the user why the port is not accelerated, unless that is what it was last told.
    pub(crate) fn complain(&mut self, reason: String) {
        if self.complaint.as_ref() == Some(&reason) {
            return;
        }
        match *self.place_among_named.get_or_insert_with(|| NAMED_PORTS.fetch_add(1, Relaxed)) {
            ..MOST_NAMED => sys::say(format_args!("port {} is not accelerated or guarded: {reason}", self.number)),
            MOST_NAMED => sys::say(format_args!("more ports are not accelerated or guarded, and will not be named")),
            _ => {}
        }
        self.complaint = Some(reason);
    }

    /// Tells the user once if other hosts can reach the port, and the router has it only on loopback.
    pub(crate) fn mention_loopback(&mut self) {
        let is_loopback = |ip| IpAddr::from(Ip(ip)).is_loopback();
        if self.served.iter().all(|served| is_loopback(served.ip))
            && !self.claimed.iter().all(|binding| is_loopback(binding.ip))
            && !std::mem::replace(&mut self.has_mentioned_loopback, true)
        {
            let port = self.number;
            sys::say(format_args!("port {port} is guarded only on loopback: for other hosts, give the router --iface"));
        }
    }

    /// Tells the user that the port is accelerated after all, if it was told otherwise.
    pub(crate) fn withdraw_complaint(&mut self) {
        if self.complaint.take().is_some() {
            sys::say(format_args!("port {} is now accelerated and guarded", self.number));
        }
    }

    /// Complains if the program does not seem to use the port through the library.
    pub(crate) fn complain_if_unused(&mut self, sockets: &Sockets, now: Instant) {
        let is_unused = !self.sockets(sockets).any(|socket| socket.habits.allow_router());
        if is_unused
            && self.stage() == Stage::Standby
            && self.complaint.is_none()
            && now >= self.bound_at + UNUSED_AFTER
        {
            self.complain(
                "so far the program has not waited for it through the C library. It may be busy, or use io_uring"
                    .into(),
            );
        }
    }

    /// Forgets what the parent had of the router. It is for a child of `fork`.
    pub(crate) fn start_in_child(&mut self) {
        *self = Self {
            members: std::mem::take(&mut self.members),
            complaint: self.complaint.take(),
            ..Self::new(self.number)
        };
    }
}
