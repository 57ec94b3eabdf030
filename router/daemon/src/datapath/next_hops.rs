//! Turns the kernel's routes and neighbours into the table by which TX workers address replies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use net64_abi::packet::Ip;
use net64_engine::{Ethernet, Route, Routes};
use net64_userspace::neighbours::Neighbours;
use net64_userspace::routes::{self, Path};
use tracing::warn;

use super::addresses::ServedAddresses;
use crate::threads::Threads;

pub(super) struct NextHops<'a> {
    paths: Vec<Path>,
    /// Why there are no paths, if the survey failed.
    obstacle: Option<String>,
    /// What the TX workers have: our hardware address, and the table.
    published: Option<([u8; 6], Arc<Routes>)>,
    checksum_offload: bool,
    threads: &'a Threads,
}

impl<'a> NextHops<'a> {
    pub(super) fn new(threads: &'a Threads, checksum_offload: bool) -> Self {
        Self { paths: Vec::new(), obstacle: None, published: None, checksum_offload, threads }
    }

    /// Starts afresh, because the TX workers have lost their table along with their queues.
    pub(super) fn forget(&mut self) {
        *self = Self::new(self.threads, self.checksum_offload);
    }

    pub(super) fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }

    /// Keeps the kernel checking on every gateway, so that a first reply never waits for one, and on the clients on
    /// the link that have been sent something.
    fn note_uses(&self, neighbours: &mut Neighbours) {
        let used = self.published.iter().flat_map(|(_, routes)| routes.take_used());
        let clients = used.filter(|route| route.clients.start() == route.clients.end());
        let clients = clients.map(|route| Ip::from_bits(*route.clients.start()).into());
        let mut in_use: BTreeSet<IpAddr> = clients.filter(|&ip| neighbours.mac(ip).is_some()).collect();
        in_use.extend(self.paths.iter().filter_map(|path| path.gateway));
        for ip in in_use {
            // It fails if the entry or the interface has just changed, and then we are about to look again.
            _ = neighbours.note_use(ip);
        }
    }

    /// Reads the neighbours, and with `routes_too` the routes. TX workers get a new table if it differs.
    pub(super) fn follow(&mut self, addresses: &ServedAddresses, routes_too: bool) {
        let Some(interface) = addresses.device() else { return };
        let Some(mac) = interface.mac else { return };
        if routes_too {
            let surveyed = routes::survey(interface, &addresses.ips());
            let obstacle = surveyed.as_ref().err().map(ToString::to_string);
            if obstacle != self.obstacle
                && let Some(obstacle) = &obstacle
            {
                warn!("replies go through the kernel, which is slower, because {obstacle}");
            }
            self.paths = surveyed.unwrap_or_default();
            self.obstacle = obstacle;
        }

        let mut neighbours = match Neighbours::read(interface.index) {
            Ok(neighbours) => neighbours,
            Err(error) => return warn!("cannot read the neighbour table: {error}"),
        };
        self.note_uses(&mut neighbours);

        let known: BTreeMap<_, _> = neighbours.known().map(|(ip, mac)| (Ip::from(ip).to_bits(), mac)).collect();
        let table = Routes::new(self.paths.iter().flat_map(|path| routes_of(path, &known)).collect());
        if self.published.as_ref().is_some_and(|(old_mac, old)| (*old_mac, old.routes()) == (mac, table.routes())) {
            return;
        }
        let (_, table) = self.published.insert((mac, Arc::new(table)));
        self.threads.set_ethernet(|| Ethernet::new(mac, table.clone()).offloading(self.checksum_offload));
    }
}

/// A path through a gateway is one route, or none while the gateway does not answer. A path on the link is a route for
/// each known neighbour, and one for each gap between them.
fn routes_of(path: &Path, known: &BTreeMap<u128, [u8; 6]>) -> Vec<Route> {
    let route = |clients, next_hop| Route { locals: path.locals.clone(), clients, next_hop, mtu: path.mtu };
    if let Some(gateway) = path.gateway {
        let mac = known.get(&Ip::from(gateway).to_bits());
        return mac.map(|&mac| route(path.clients.clone(), Some(mac))).into_iter().collect();
    }
    let mut routes = Vec::new();
    let mut next = *path.clients.start();
    for (&client, &mac) in known.range(path.clients.clone()) {
        if next < client {
            routes.push(route(next..=client - 1, None));
        }
        routes.push(route(client..=client, Some(mac)));
        let Some(after) = client.checked_add(1) else { return routes };
        next = after;
    }
    if next <= *path.clients.end() {
        routes.push(route(next..=*path.clients.end(), None));
    }
    routes
}
