//! The next hop of each client, as the daemon has worked it out from the kernel's routes and neighbours.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use bytemuck::cast;
use net64_abi::packet::Ip;

use crate::wire::{Addresses, NextHop, Origin};

/// How replies from any of `locals` reach any of `clients`. Addresses are as
/// [`Ip::to_bits`](net64_abi::packet::Ip::to_bits) has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our own addresses.
    pub locals: RangeInclusive<u128>,
    /// The clients' addresses.
    pub clients: RangeInclusive<u128>,
    /// `None` for clients on the link that the kernel has not met. Their replies go to where their packets came from.
    pub next_hop: Option<[u8; 6]>,
    /// The largest IP packet that may go this way.
    pub mtu: u32,
}

impl Route {
    /// The route of a link that has every client on it.
    pub fn on_link(mtu: u32) -> Self {
        Self { locals: 0..=u128::MAX, clients: 0..=u128::MAX, next_hop: None, mtu }
    }
}

/// A table that never changes: a new one takes its place. A reply that has no route is left to the kernel.
#[derive(Debug)]
pub struct Routes {
    routes: Vec<Route>,
    /// One for each route.
    hops: Vec<Hop>,
}

/// A route as packets use it.
#[derive(Debug)]
#[repr(align(64))]
struct Hop {
    neighbour: Option<Origin>,
    v4_locals: V4Range,
    v4_clients: V4Range,
    mtu: u32,
    is_used: AtomicBool,
}

impl Hop {
    fn of(route: &Route) -> Self {
        Self {
            neighbour: route.next_hop.map(Origin::neighbour),
            v4_locals: V4Range::within(&route.locals),
            v4_clients: V4Range::within(&route.clients),
            mtu: route.mtu,
            is_used: AtomicBool::new(false),
        }
    }

    /// The route's neighbour, or else the one from which the client's packets come, if they come by Ethernet.
    #[inline(always)]
    fn or_back(&self, origin: Origin) -> Option<NextHop> {
        let mtu = self.mtu;
        match self.neighbour {
            Some(neighbour) => Some(NextHop { neighbour, mtu }),
            None => origin.is_ethernet().then_some(NextHop { neighbour: origin, mtu }),
        }
    }
}

/// The IPv4 part of a range of addresses.
#[derive(Debug)]
struct V4Range {
    first: u32,
    len: u64,
}

impl V4Range {
    fn within(range: &RangeInclusive<u128>) -> Self {
        let [lowest, highest] = [[0; 4], [255; 4]].map(|octets| Ip::v4(octets).to_bits());
        let (first, last) = (lowest.max(*range.start()), highest.min(*range.end()));
        Self { first: first as u32, len: (last + 1).saturating_sub(first) as u64 }
    }

    #[inline(always)]
    fn contains(&self, address: u32) -> bool {
        u64::from(address.wrapping_sub(self.first)) < self.len
    }
}

impl Routes {
    /// The routes must not overlap, and their `locals` must be equal or apart.
    pub fn new(mut routes: Vec<Route>) -> Self {
        routes.sort_by_key(|route| (*route.locals.start(), *route.clients.start()));
        Self { hops: routes.iter().map(Hop::of).collect(), routes }
    }

    /// All of them, in order.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Those that have been used since the last call.
    pub fn take_used(&self) -> impl Iterator<Item = &Route> {
        self.routes
            .iter()
            .zip(&self.hops)
            .filter(|(_, hop)| hop.is_used.swap(false, Ordering::Relaxed))
            .map(|(route, _)| route)
    }

    #[inline]
    pub(crate) fn view(&self) -> RoutesView<'_> {
        RoutesView { routes: &self.routes, hops: &self.hops }
    }
}

/// The routes, in a form that is small enough for a loop to keep in registers.
#[derive(Clone, Copy)]
pub(crate) struct RoutesView<'a> {
    routes: &'a [Route],
    hops: &'a [Hop],
}

impl<'a> RoutesView<'a> {
    /// Makes `hint` say where a flow's route is, if it has one.
    ///
    /// A hint may be from an earlier table. It is checked and not trusted, so a new table needs no session to be told.
    #[inline]
    pub(crate) fn update_hint(self, addresses: Addresses, hint: &AtomicU32) {
        if self.routes.is_empty() || self.covering(hint, addresses).is_some() {
            return;
        }
        // A flow that has no route comes here with every reply, and must not write to its session's cache line each time.
        let index = self.search(addresses) as u32;
        if index != hint.load(Ordering::Relaxed) {
            hint.store(index, Ordering::Relaxed);
        }
    }

    #[cold]
    fn search(self, addresses: Addresses) -> usize {
        let [client, local] = match addresses {
            Addresses::V4(v4) => [v4.client, v4.local].map(|number| Ip::v4(number.to_be_bytes()).to_bits()),
            Addresses::V6(words) => cast::<_, [Ip; 2]>(words).map(Ip::to_bits),
        };
        self.routes.partition_point(|Route { locals, clients, .. }| {
            *locals.end() < local || (*locals.start() <= local && *clients.end() < client)
        })
    }

    /// A flow's next hop, if its [hint](Self::update_hint) is right.
    #[inline(always)]
    pub(crate) fn follow(self, addresses: Addresses, hint: &AtomicU32, origin: Origin) -> Option<NextHop> {
        let hop = self.covering(hint, addresses)?;
        // Looking first keeps the line shared between TX workers.
        if !hop.is_used.load(Ordering::Relaxed) {
            hop.is_used.store(true, Ordering::Relaxed);
        }
        hop.or_back(origin)
    }

    #[inline(always)]
    fn covering(self, hint: &AtomicU32, addresses: Addresses) -> Option<&'a Hop> {
        let index = hint.load(Ordering::Relaxed) as usize;
        let hop = self.hops.get(index)?;
        let covers = match addresses {
            Addresses::V4(v4) => hop.v4_clients.contains(v4.client) && hop.v4_locals.contains(v4.local),
            Addresses::V6(words) => {
                let [client, local]: [Ip; 2] = cast(words);
                let Route { locals, clients, .. } = self.routes.get(index)?;
                let within =
                    |range: &RangeInclusive<u128>, ip: Ip| (*range.start()..=*range.end()).contains(&ip.to_bits());
                within(clients, client) && within(locals, local)
            }
        };
        covers.then_some(hop)
    }
}

#[cfg(test)]
mod tests {
    use net64_abi::packet::Flow;

    use super::*;
    use crate::flow_key::FlowKey;
    use crate::wire::V4Template;

    #[test]
    fn a_flow_finds_the_route_that_covers_it_whatever_its_hint() {
        let mut random = fastrand::Rng::with_seed(5);
        let hint = AtomicU32::new(0);
        // Some routes lie across each end of the IPv4 addresses.
        let bases = [0, Ip::v4([0; 4]).to_bits() - 7, Ip::v4([10, 0, 0, 0]).to_bits(), Ip::v4([255; 4]).to_bits() - 7];
        for base in bases.repeat(100) {
            let cells = (0..4).flat_map(|local| (0..8).map(move |client| (base + local * 5, base + client * 5)));
            let mut all: Vec<_> = cells
                .map(|(local, client)| Route {
                    locals: local..=local + 3,
                    clients: client..=client + 3,
                    ..Route::on_link(fastrand::u32(1..))
                })
                .filter(|_| random.bool())
                .collect();
            random.shuffle(&mut all);
            let table = Routes::new(all.clone());
            for _ in 0..50 {
                let (local, client) = (base + random.u128(..22), base + random.u128(..42));
                let flow = Flow {
                    peer_ip: Ip::from_bits(client),
                    local_ip: Ip::from_bits(local),
                    peer_port: 1,
                    local_port: 1,
                };
                let expected =
                    all.iter().find(|route| route.locals.contains(&local) && route.clients.contains(&client));
                let addresses = match FlowKey::of(&flow) {
                    key if key.is_v6() => Addresses::V6(key.addresses),
                    key => Addresses::V4(V4Template::of(&key)),
                };
                table.view().update_hint(addresses, &hint);
                let found = table.view().follow(addresses, &hint, Origin::neighbour([2; 6]));
                assert_eq!(found.map(|hop| hop.mtu), expected.map(|route| route.mtu));
                assert_eq!(table.take_used().collect::<Vec<_>>(), Vec::from_iter(expected));
            }
        }
    }
}
