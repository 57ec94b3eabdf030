//! The next hop of each client, as the daemon has worked it out from the kernel's routes and neighbours.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use net64_abi::packet::Flow;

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
    used: Vec<AtomicBool>,
}

impl Routes {
    /// The routes must not overlap, and their `locals` must be equal or apart.
    pub fn new(mut routes: Vec<Route>) -> Self {
        routes.sort_by_key(|route| (*route.locals.start(), *route.clients.start()));
        Self { used: routes.iter().map(|_| AtomicBool::new(false)).collect(), routes }
    }

    /// All of them, in order.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// Those that have been used since the last call.
    pub fn take_used(&self) -> impl Iterator<Item = &Route> {
        self.routes
            .iter()
            .zip(&self.used)
            .filter(|(_, used)| used.swap(false, Ordering::Relaxed))
            .map(|(route, _)| route)
    }

    /// A flow's route. `hint` remembers where it was last time, in this table or an earlier one. It is checked and not
    /// trusted, so a new table needs no session to be told.
    #[inline(always)]
    pub(crate) fn find(&self, flow: &Flow, hint: &AtomicU32) -> Option<&Route> {
        let (local, client) = (flow.local_ip.to_bits(), flow.peer_ip.to_bits());
        let covers = |route: &&Route| {
            (*route.clients.start()..=*route.clients.end()).contains(&client)
                && (*route.locals.start()..=*route.locals.end()).contains(&local)
        };
        let mut index = hint.load(Ordering::Relaxed) as usize;
        let route = self.routes.get(index).filter(covers).or_else(|| {
            index = self.search(local, client);
            self.routes.get(index).filter(covers).inspect(|_| hint.store(index as u32, Ordering::Relaxed))
        })?;
        // Looking first keeps the line shared between TX workers.
        if !self.used[index].load(Ordering::Relaxed) {
            self.used[index].store(true, Ordering::Relaxed);
        }
        Some(route)
    }

    #[cold]
    fn search(&self, local: u128, client: u128) -> usize {
        self.routes.partition_point(|Route { locals, clients, .. }| {
            *locals.end() < local || (*locals.start() <= local && *clients.end() < client)
        })
    }
}

#[cfg(test)]
mod tests {
    use net64_abi::packet::Ip;

    use super::*;

    #[test]
    fn a_flow_finds_the_route_that_covers_it_whatever_its_hint() {
        let mut random = fastrand::Rng::with_seed(5);
        let hint = AtomicU32::new(0);
        for _ in 0..200 {
            let cells = (0..4).flat_map(|local| (0..8).map(move |client| (local * 5, client * 5)));
            let mut all: Vec<_> = cells
                .map(|(local, client)| Route {
                    locals: local..=local + 3,
                    clients: client..=client + 3,
                    ..Route::on_link(0)
                })
                .filter(|_| random.bool())
                .collect();
            random.shuffle(&mut all);
            let table = Routes::new(all.clone());
            for _ in 0..50 {
                let (local, client) = (random.u128(..22), random.u128(..42));
                let flow = Flow {
                    peer_ip: Ip::from_bits(client),
                    local_ip: Ip::from_bits(local),
                    peer_port: 1,
                    local_port: 1,
                };
                let expected =
                    all.iter().find(|route| route.locals.contains(&local) && route.clients.contains(&client));
                assert_eq!(table.find(&flow, &hint), expected);
                assert_eq!(table.take_used().collect::<Vec<_>>(), Vec::from_iter(expected));
            }
        }
    }
}
