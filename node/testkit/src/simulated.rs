//! The wire, as the router's network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, Written};
use net64_engine::{Ingress, Nanos, Source};
use net64_local::{Io, receive_copy, socket_address};
use parking_lot::Mutex;

use crate::wire::{Received, ToRouter, Wire};

/// Takes the place of the kernel's sockets.
pub(crate) struct Simulated<'a> {
    pub(crate) wire: Arc<Mutex<Wire>>,
    pub(crate) memory: Memory<'a>,
}

/// The router's own address, in the client's family.
pub(crate) fn server_for(client: SocketAddr) -> IpAddr {
    match client.ip().to_canonical() {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 1).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
    }
}

impl Io for Simulated<'_> {
    fn now(&self) -> Nanos {
        self.wire.lock().now()
    }

    fn receive(&mut self, ingress: &mut Ingress<'_>, now: Nanos) {
        let mut wire = self.wire.lock();
        while let Some(ToRouter { client, server, payload, tos }) = wire.take_for_router() {
            receive_copy(ingress, self.memory, [client, server], tos, &payload, now);
        }
    }

    fn source_for(&mut self, wanted: Option<IpAddr>, peer: SocketAddr) -> Source {
        match (wanted, peer) {
            (Some(wanted), _) => Source::Address(wanted.into(), 0),
            (None, SocketAddr::V4(_)) => Source::Address(server_for(peer).into(), 0),
            (None, SocketAddr::V6(with_scope)) => Source::Address(server_for(peer).into(), with_scope.scope_id()),
        }
    }

    fn write(&mut self, datagrams: &[Datagram]) -> Written {
        for &Datagram { flow, scope, payload, options, .. } in datagrams {
            let mut bytes = vec![0; payload.len as usize];
            self.memory.read_bytes(payload.offset, &mut bytes).expect("the engine has checked the payload's bounds");
            let from = socket_address(flow.local_ip, flow.local_port, scope);
            let datagram = Received { payload: bytes, from, tos: options.tos, dont_fragment: options.dont_fragment };
            self.wire.lock().send_to_client(socket_address(flow.peer_ip, flow.peer_port, scope), datagram);
        }
        Written { sent: datagrams.len(), failed: 0 }
    }
}
