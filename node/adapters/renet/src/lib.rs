//! Run a [renet] server behind the Net64 router. Clients keep their `NetcodeClientTransport`.
//!
//! [`ServerTransport`] has the methods of [`renet_netcode::NetcodeServerTransport`], so only the line that makes it
//! changes:
//!
//! ```no_run
//! # fn serve(config: renet_netcode::ServerConfig, tick: std::time::Duration) -> Result<(), Box<dyn std::error::Error>> {
//! let mut server = renet::RenetServer::new(renet::ConnectionConfig::default());
//! let mut transport = net64_renet::ServerTransport::new(config, net64_node::Node::builder().port(7777))?;
//! loop {
//!     server.update(tick);
//!     transport.update(tick, &mut server)?;
//!     // The game reads and sends its messages here.
//!     transport.send_packets(&mut server);
//!     std::thread::sleep(tick);
//! }
//! # }
//! ```
//!
//! The adapter accepts a session when its client has answered netcode's challenge, and closes it when the client is
//! disconnected. If the router closes the session first, the client's next packet opens a new one, which is accepted at
//! its first authentic packet.
//!
//! Net64's hand-off does not work, because renet cannot export a connection. Nor does Net64's broadcast, because each
//! client has its own keys. [`RenetServer::broadcast_message`] works as ever.

#![warn(missing_docs)]

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use net64_node::{Builder, Event, Inbox, Outbox, Session};
use renet::{ClientId, RenetServer};
use renet_netcode::{NETCODE_USER_DATA_BYTES, NetcodeTransportError, ServerConfig};
use renetcode::{NETCODE_MAX_PACKET_BYTES, NetcodeServer, ServerResult};

/// A netcode packet's first byte has its kind in the low half, and the length of its sequence number in the high half.
const KIND_MASK: u8 = 0x0f;
/// The kind of a keep-alive packet.
const KEEP_ALIVE: u8 = 4;
const MAC_BYTES: usize = 16;

/// The netcode transport of a [`RenetServer`], as a Net64 node.
#[derive(Debug)]
pub struct ServerTransport {
    netcode: NetcodeServer,
    inbox: Inbox,
    clients: Clients,
}

// Bevy requires this of a resource.
const _: fn() = || {
    fn can_be_shared<T: Send + Sync>() {}
    can_be_shared::<ServerTransport>();
};

impl ServerTransport {
    /// Attaches `node` to the router, waiting for one if need be. The config's `public_addresses` are the router's.
    ///
    /// # Panics
    ///
    /// If `max_clients` is over netcode's limit of 1,024.
    pub fn new(config: ServerConfig, node: Builder) -> io::Result<Self> {
        let netcode = NetcodeServer::new(config);
        let (inbox, out) = node.unlisted().keep_while_sending().attach()?;
        Ok(Self { netcode, inbox, clients: Clients { out, by_address: HashMap::new() } })
    }

    /// Advances the transport by `duration`, and gives `server` the packets that have come. It never waits.
    ///
    /// It fails only when [`Inbox::try_recv`] does. A restart of the router is not a failure.
    pub fn update(&mut self, duration: Duration, server: &mut RenetServer) -> Result<(), NetcodeTransportError> {
        let Self { netcode, inbox, clients } = self;
        netcode.update(duration);
        let mut buffer = [0; NETCODE_MAX_PACKET_BYTES];
        for event in &inbox.try_recv().map_err(io::Error::from)? {
            if let Event::Packet { session, peer, payload, .. } = event
                && is_well_formed(payload)
            {
                // Netcode decrypts in place, and a received frame is read-only.
                let packet = &mut buffer[..payload.len()];
                packet.copy_from_slice(payload);
                clients.receive(session, peer, packet, netcode, server);
            }
        }
        for id in netcode.clients_id() {
            clients.carry_out(netcode.update_client(id), server);
        }
        for id in server.disconnections_id() {
            clients.carry_out(netcode.disconnect(id), server);
        }
        clients.out.flush();
        Ok(())
    }

    /// Sends what `server` has for its clients. A packet that finds the outbox full is lost, as it would be on a socket.
    pub fn send_packets(&mut self, server: &mut RenetServer) {
        for id in server.clients_id() {
            for packet in server.get_packets_to_send(id).unwrap_or_default() {
                if let Ok((address, payload)) = self.netcode.generate_payload_packet(id, &packet) {
                    self.clients.send(address, payload);
                }
            }
        }
        self.clients.out.flush();
    }

    /// Disconnects every client, and tells each at once. It is for a server that is about to exit.
    pub fn disconnect_all(&mut self, server: &mut RenetServer) {
        for id in self.netcode.clients_id() {
            self.clients.carry_out(self.netcode.disconnect(id), server);
        }
        self.clients.out.flush();
    }

    /// The config's `public_addresses`.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.netcode.addresses()
    }

    /// How many clients may be connected.
    pub fn max_clients(&self) -> usize {
        self.netcode.max_clients()
    }

    /// Changes how many clients may be connected. Lowering it disconnects nobody.
    pub fn set_max_clients(&mut self, max_clients: usize) {
        self.netcode.set_max_clients(max_clients);
    }

    /// How many clients are connected.
    pub fn connected_clients(&self) -> usize {
        self.netcode.connected_clients()
    }

    /// The user data in a connected client's token.
    pub fn user_data(&self, client_id: ClientId) -> Option<[u8; NETCODE_USER_DATA_BYTES]> {
        self.netcode.user_data(client_id)
    }

    /// A connected client's real address.
    pub fn client_addr(&self, client_id: ClientId) -> Option<SocketAddr> {
        self.netcode.client_addr(client_id)
    }

    /// How long a connected client has been silent.
    pub fn time_since_last_received_packet(&self, client_id: ClientId) -> Option<Duration> {
        self.netcode.time_since_last_received_packet(client_id)
    }
}

/// The connected clients, and the outbox that reaches them.
#[derive(Debug)]
struct Clients {
    out: Outbox,
    by_address: HashMap<SocketAddr, Client>,
}

#[derive(Clone, Copy, Debug)]
struct Client {
    id: ClientId,
    /// The session of the client's last authentic packet. The router may have closed it since.
    session: Session,
}

impl Clients {
    /// Gives a packet to netcode, and acts on the result.
    fn receive(
        &mut self,
        session: Session,
        peer: SocketAddr,
        packet: &mut [u8],
        netcode: &mut NetcodeServer,
        server: &mut RenetServer,
    ) {
        // A known client's keep-alive on a new session should get that session accepted. Netcode's result is the same
        // for a keep-alive as for a forgery, but only a real one ends the client's silence.
        let mut returning_client = None;
        if packet[0] & KIND_MASK == KEEP_ALIVE
            && let Some(client) = self.by_address.get(&peer)
            && client.session != session
            && is_silent(netcode, client.id)
        {
            returning_client = Some(client.id);
        }

        match netcode.process_packet(peer, packet) {
            ServerResult::PacketToSend { payload, .. } => _ = self.out.send(session, payload),
            ServerResult::ClientConnected { client_id, payload, .. } => {
                self.accept(peer, Client { id: client_id, session });
                server.add_connection(client_id);
                _ = self.out.send(session, payload);
            }
            ServerResult::Payload { client_id, payload } => {
                self.accept(peer, Client { id: client_id, session });
                // renet panics on a slice whose number is out of range. It has then touched only this client's state.
                if catch_unwind(AssertUnwindSafe(|| _ = server.process_packet_from(payload, client_id))).is_err() {
                    server.disconnect(client_id);
                }
            }
            result @ ServerResult::ClientDisconnected { .. } => {
                self.carry_out(result, server);
                self.out.close(session);
            }
            ServerResult::None => {
                if let Some(id) = returning_client
                    && !is_silent(netcode, id)
                {
                    self.accept(peer, Client { id, session });
                }
            }
        }
    }

    /// Accepts a client's session, and closes any other that its address had.
    fn accept(&mut self, address: SocketAddr, client: Client) {
        if let Some(last) = self.by_address.insert(address, client)
            && last.session != client.session
        {
            self.out.close(last.session);
        }
        _ = self.out.accept(client.session);
    }

    /// Does what netcode asks for a client that was connected.
    fn carry_out(&mut self, result: ServerResult, server: &mut RenetServer) {
        match result {
            ServerResult::PacketToSend { addr, payload } => self.send(addr, payload),
            ServerResult::ClientDisconnected { client_id, addr, payload } => {
                server.remove_connection(client_id);
                if let Some(payload) = payload {
                    self.send(addr, payload);
                }
                if let Some(client) = self.by_address.remove(&addr) {
                    self.out.close(client.session);
                }
            }
            _ => {}
        }
    }

    fn send(&mut self, address: SocketAddr, payload: &[u8]) {
        if let Some(client) = self.by_address.get(&address) {
            _ = self.out.send(client.session, payload);
        }
    }
}

/// Whether netcode has had no authentic packet from a client since its last update.
fn is_silent(netcode: &NetcodeServer, client: ClientId) -> bool {
    netcode.time_since_last_received_packet(client) > Some(Duration::ZERO)
}

/// Whether a packet is safe to give to renetcode. Before it has authenticated a packet, renetcode panics on a sequence
/// number that has over eight bytes, leaves no room for the MAC, or overflows its replay window.
fn is_well_formed(packet: &[u8]) -> bool {
    let Some((prefix, rest)) = packet.split_first() else { return false };
    let Some((sequence, sealed)) = rest.split_at_checked(usize::from(prefix >> 4)) else { return false };
    let is_in_range = sequence.len() < 8 || (sequence.len() == 8 && sequence[7] != 0xff);
    is_in_range && sealed.len() >= MAC_BYTES && packet.len() <= NETCODE_MAX_PACKET_BYTES
}
