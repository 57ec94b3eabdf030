//! The sockets that a preloaded node has bound itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use net64_abi::packet::Ip;
use net64_abi::preload;
use serde::{Deserialize, Serialize};

/// A preloaded node's [bindings](preload::Binding). Any other node has none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Bindings(Vec<Binding>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Binding {
    ip: IpAddr,
    port: u16,
    socket: u32,
    is_active: bool,
    hop_limit: u8,
}

impl Bindings {
    pub(crate) fn new(bindings: &[preload::Binding]) -> Self {
        let convert = |&preload::Binding { ip, socket, port, is_active, hop_limit }| Binding {
            ip: Ip(ip).into(),
            port,
            socket,
            is_active: is_active != 0,
            hop_limit,
        };
        Self(bindings.iter().map(convert).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn ports(&self) -> BTreeSet<u16> {
        self.0.iter().map(|binding| binding.port).collect()
    }

    /// Returns the ports whose packets the router is to take.
    pub(crate) fn active_ports(&self) -> BTreeSet<u16> {
        self.active().map(|binding| binding.port).collect()
    }

    /// Returns the addresses of one port whose packets the router is to take, each with the hop limit of its socket.
    pub(crate) fn active_ips(&self, port: u16) -> BTreeMap<IpAddr, u8> {
        self.active().filter(|binding| binding.port == port).map(|binding| (binding.ip, binding.hop_limit)).collect()
    }

    /// Returns whether both have the very same socket, as a process and its child do.
    pub(crate) fn share_a_socket_with(&self, other: &Self) -> bool {
        self.active().any(|ours| other.active().any(|theirs| (ours.port, ours.socket) == (theirs.port, theirs.socket)))
    }

    fn active(&self) -> impl Iterator<Item = &Binding> {
        self.0.iter().filter(|binding| binding.is_active)
    }
}
