//! The kernel sockets of one served port.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use net64_userspace::udp::{Socket, Spread};

/// How long it is before a port tries again for an address that another program had.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(1);

/// The addresses on which a preloaded program has a port, each with the hop limit of the program's socket.
pub(crate) type ProgramIps = BTreeMap<IpAddr, u8>;

/// Which sockets every port should have. All addresses here have port zero.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct SocketPlan {
    /// Addresses of this host, or wildcards.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Broadcast and multicast addresses, which are heard only on `interface`.
    pub(crate) groups: Vec<SocketAddr>,
    /// The index of the interface that `--iface` names, or zero.
    pub(crate) interface: u32,
    /// With XDP, each loop has a socket of its own for each address, which gets the packets of that loop's queues. A flow
    /// thus reaches the same loop whether it is steered or not.
    pub(crate) spread: Option<Spread>,
    /// Whether a port is also bound to any other address of the host from which one of its nodes sends first.
    pub(crate) reaches_out: bool,
}

impl SocketPlan {
    /// Returns the part of this plan that a program with sockets on `ips` would hear. It hears groups by itself.
    fn within(&self, ips: &ProgramIps) -> Self {
        let mut addresses = Vec::new();
        for &served in &self.addresses {
            let of_family = ips.keys().copied().filter(|ip| ip.is_ipv4() == served.is_ipv4());
            if of_family.clone().any(|ip| ip.is_unspecified() || ip == served.ip()) {
                addresses.push(served);
            } else if served.ip().is_unspecified() {
                addresses.extend(of_family.filter(|ip| !ip.is_multicast()).map(|ip| SocketAddr::new(ip, 0)));
            }
        }
        Self { addresses, groups: Vec::new(), reaches_out: false, ..*self }
    }
}

/// A port with kernel sockets on each served address. When it is dropped, the port is the kernel's again.
pub(crate) struct Port {
    number: u16,
    /// The sockets of each address, in the order in which they were bound.
    by_address: Vec<Vec<Arc<Socket>>>,
    /// For each loop with sockets of its own, one socket of each address. Without a spread there is one list for all.
    senders: Vec<Vec<Arc<Socket>>>,
    interface: u32,
    is_spread: bool,
    reaches_out: bool,
    /// The addresses to which the port could not be bound for sending first, and when it last tried each.
    refusals: BTreeMap<IpAddr, Instant>,
    /// If there are any, the router's sockets are bound over that program's, and on no other address.
    program_ips: ProgramIps,
}

impl Port {
    /// Binds all the sockets of a plan, or fails.
    pub(crate) fn bind(number: u16, plan: &SocketPlan) -> Result<Self> {
        let (port, errors) = Self::new(number, Vec::new(), plan).moved_to(plan);
        errors.into_iter().next().map_or(Ok(port), Err)
    }

    /// Makes a port that has no sockets yet.
    pub(crate) fn unbound(number: u16) -> Self {
        Self::new(number, Vec::new(), &SocketPlan::default())
    }

    /// Returns this port for a program that has it on `ips`. Its sockets change when it is next [moved](Self::moved_to).
    pub(crate) fn for_program_on(&self, ips: ProgramIps) -> Self {
        Self { program_ips: ips, ..Self::new(self.number, self.by_address.clone(), &SocketPlan::default()) }
    }

    /// Makes a port of the descriptors of another router's [`sockets`](Self::sockets).
    pub(crate) fn adopt(number: u16, descriptors: Vec<OwnedFd>) -> io::Result<Self> {
        let mut by_address: Vec<Vec<Arc<Socket>>> = Vec::new();
        for descriptor in descriptors {
            let socket = Socket::adopt(descriptor)?;
            match by_address.last_mut() {
                Some(sharing) if sharing[0].address() == socket.address() => {
                    sharing.push(socket.deaf_to_groups().into())
                }
                _ => by_address.push(vec![socket.into()]),
            }
        }
        Ok(Self::new(number, by_address, &SocketPlan::default()))
    }

    fn new(number: u16, by_address: Vec<Vec<Arc<Socket>>>, plan: &SocketPlan) -> Self {
        let senders_of =
            |index: usize| by_address.iter().map(|sharing| sharing[index % sharing.len()].clone()).collect();
        let senders = (0..plan.spread.map_or(1, |spread| spread.sockets as usize)).map(senders_of).collect();
        Self {
            number,
            by_address,
            senders,
            interface: plan.interface,
            is_spread: plan.spread.is_some(),
            reaches_out: plan.reaches_out,
            refusals: BTreeMap::new(),
            program_ips: ProgramIps::new(),
        }
    }

    /// Returns this port with the sockets of another plan. It shares those that stay, so they lose nothing. What cannot be
    /// bound is left out, and its error is returned.
    pub(crate) fn moved_to(&self, plan: &SocketPlan) -> (Self, Vec<anyhow::Error>) {
        let plan = &self.part_of(plan);
        let bind = |address: SocketAddr| match self.programs_hop_limit(address.ip()) {
            Some(hop_limit) => Socket::bind_over(address, hop_limit),
            None => Socket::bind(address),
        };
        let mut by_address = Vec::new();
        let mut errors = Vec::new();
        for address in plan.addresses.iter().map(|&address| with_port(address, self.number)) {
            let mut sharing = self.sockets_on(address).to_vec();
            if let Err(error) = bind_missing(|| bind(address), plan.spread, &mut sharing) {
                errors.push(explain(address, &error));
            }
            by_address.push(sharing);
        }

        for group in plan.groups.iter().map(|&group| with_port(group, self.number)) {
            match self.sockets_on(group) {
                [kept] if kept.interface() == plan.interface => by_address.push(vec![kept.clone()]),
                _ => match Socket::bind_group(group, plan.interface) {
                    Ok(socket) => by_address.push(vec![socket.into()]),
                    // Another program listens to the group, and has no use for the addresses.
                    Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                    Err(error) => errors.push(explain(group, &error)),
                },
            }
        }

        by_address.retain(|sharing| !sharing.is_empty());
        let moved = Self::new(self.number, by_address, plan);
        (Self { refusals: self.refusals.clone(), program_ips: self.program_ips.clone(), ..moved }, errors)
    }

    /// Returns whether the port's sockets are bound over those of a preloaded program.
    pub(crate) fn is_over_program(&self) -> bool {
        !self.program_ips.is_empty()
    }

    /// Returns the hop limit of the preloaded program's socket that has this address, if there is one.
    fn programs_hop_limit(&self, ip: IpAddr) -> Option<u8> {
        let wildcard = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        self.program_ips.get(&ip).or_else(|| self.program_ips.get(&wildcard)).copied()
    }

    /// Returns the part of a plan that concerns this port.
    fn part_of(&self, plan: &SocketPlan) -> SocketPlan {
        if self.is_over_program() { plan.within(&self.program_ips) } else { plan.clone() }
    }

    /// Returns whether the port has a socket on every address that a plan has for it.
    pub(crate) fn is_fully_bound(&self, plan: &SocketPlan) -> bool {
        self.part_of(plan).addresses.into_iter().all(|address| self.is_bound_to(address))
    }

    /// Notes that the port cannot be bound to an address, and returns whether that is news.
    pub(crate) fn note_refusal(&mut self, ip: IpAddr) -> bool {
        self.refusals.insert(ip, Instant::now()).is_none()
    }

    /// Returns whether the port is bound to other addresses of the host when its nodes send first from there.
    pub(crate) fn reaches_out(&self) -> bool {
        self.reaches_out
    }

    /// Returns whether it is worth asking for this port to be bound to `ip`, so that a node can send first from there.
    pub(crate) fn may_reach_out_from(&self, ip: IpAddr) -> bool {
        self.reaches_out && self.refusals.get(&ip).is_none_or(|at| at.elapsed() >= REFUSAL_LIFETIME)
    }

    fn sockets_on(&self, address: SocketAddr) -> &[Arc<Socket>] {
        self.by_address.iter().find(|sharing| sharing[0].address() == address).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn number(&self) -> u16 {
        self.number
    }

    /// Returns the index of the interface on which a link-local peer is looked for, or zero.
    pub(crate) fn interface(&self) -> u32 {
        self.interface
    }

    /// Returns every socket. Those of one address are together, in the order in which they were bound.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = &Arc<Socket>> {
        self.by_address.iter().flatten()
    }

    /// Returns the sockets that loop `index` of `loops` reads. Each socket has one reader.
    pub(crate) fn sockets_read_by(&self, index: usize, loops: usize) -> Vec<Arc<Socket>> {
        // Without a spread, different ports go to different loops.
        let first_loop = if self.is_spread { 0 } else { self.number.into() };
        let with_readers = self.by_address.iter().flat_map(|sharing| sharing.iter().zip(first_loop..));
        with_readers.filter(|(_, reader)| reader % loops == index).map(|(socket, _)| socket.clone()).collect()
    }

    /// Returns a socket of each address for loop `index` to send through. With a spread they are ones that it reads.
    #[inline]
    pub(crate) fn senders(&self, index: usize) -> &[Arc<Socket>] {
        &self.senders[index % self.senders.len()]
    }

    /// Returns whether a socket is bound to exactly this address, whatever its port.
    pub(crate) fn is_bound_to(&self, address: SocketAddr) -> bool {
        !self.sockets_on(with_port(address, self.number)).is_empty()
    }

    /// Returns whether a socket can send from this address, as a wildcard socket can from any of its family.
    pub(crate) fn serves(&self, ip: IpAddr) -> bool {
        self.senders(0).iter().any(|socket| socket.serves(ip.into()))
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// Adds to the sockets that share an address until there are as many as the spread needs. Sockets beyond those stay,
/// because they may hold datagrams.
fn bind_missing(
    bind_first: impl FnOnce() -> io::Result<Socket>,
    spread: Option<Spread>,
    sharing: &mut Vec<Arc<Socket>>,
) -> io::Result<()> {
    if sharing.is_empty() {
        sharing.push(bind_first()?.into());
    }
    let Some(spread) = spread else { return Ok(()) };
    while sharing.len() < spread.sockets as usize {
        sharing.push(sharing[0].bind_beside()?.into());
    }
    if sharing.len() > 1 {
        sharing[0].spread(spread)?;
    }
    Ok(())
}

fn explain(address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let port = address.port();
    match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("another program has {address}: stop it (`ss -ulpn sport = {port}` names it), or use another port")
        }
        ErrorKind::PermissionDenied => anyhow!("the router needs CAP_NET_BIND_SERVICE for port {port}"),
        _ => anyhow!("cannot bind {address}: {error}"),
    }
}
