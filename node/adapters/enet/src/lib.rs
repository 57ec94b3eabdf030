//! Run an ENet server behind the Net64 router. Clients keep their ENet, in any language.
//!
//! [`Host`] is a [`rusty_enet::Host`], so only the line that makes it changes:
//!
//! ```no_run
//! use rusty_enet::{Event, HostSettings};
//!
//! let mut host = net64_enet::Host::new(net64_node::Node::builder().port(7777), HostSettings::default())?;
//! while let Some(event) = host.service()? {
//!     if let Event::Receive { peer, channel_id, packet } = event {
//!         _ = peer.send(channel_id, &packet);
//!     }
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! ENet's handshake has no secret in it, so a forger who knows the protocol can complete it. The adapter therefore only
//! [admits](net64_node::Outbox::admit) a client at ENet's `Connect` event, and the client becomes safe from floods by
//! playing. The adapter closes the session when the last peer at its address is disconnected. If the router ends the
//! session first, the next datagram in either direction opens another.
//!
//! Net64's hand-off does not work, because ENet cannot export a peer. Nor does Net64's broadcast, because each datagram
//! has its peer's id and sequence numbers. [`rusty_enet::Host::broadcast`] works as ever.

#![warn(missing_docs)]

mod socket;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};

use net64_node::Builder;
use rusty_enet::{Event, EventNoRef, HostSettings, PeerID, PeerState};
pub use socket::Socket;

/// An ENet host that is a Net64 node. It serves clients, and cannot connect to another host.
///
/// It dereferences to [`rusty_enet::Host`] for all other methods. Call `service` on this type and not on that one, which
/// would admit no session.
#[derive(Debug)]
pub struct Host {
    enet: rusty_enet::Host<Socket>,
    /// The peers that have completed the handshake, by id.
    connected: BTreeMap<usize, ConnectedPeer>,
}

#[derive(Debug)]
struct ConnectedPeer {
    address: SocketAddr,
    /// ENet's count of the peer's bytes at the last review. It grows only by datagrams that have the peer's address,
    /// ids and checksum, and is sometimes reset to zero.
    received: u32,
}

impl Host {
    /// Attaches `node` to the router, waiting for one if need be.
    pub fn new(node: Builder, settings: HostSettings) -> io::Result<Self> {
        let socket = Socket::attach(node, settings.checksum.is_some())?;
        let enet = rusty_enet::Host::new(socket, settings)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error.to_string()))?;
        Ok(Self { enet, connected: BTreeMap::new() })
    }

    /// Sends and receives, and returns the next event if there is one. It never waits.
    ///
    /// It fails only when [`net64_node::Inbox::try_recv`] does. A restart of the router is not a failure.
    pub fn service(&mut self) -> io::Result<Option<Event<'_, Socket>>> {
        self.enet.socket().start_buffering();
        let event = self.enet.service().map(|event| event.map(Event::no_ref));

        // ENet passes over every peer whenever it receives, so one more pass then does not change how it scales.
        if self.enet.socket_mut().take_was_read() || matches!(event, Ok(Some(EventNoRef::Disconnect { .. }))) {
            self.review_peers();
        }
        if let Ok(Some(EventNoRef::Connect { peer, .. })) = event {
            self.add_peer(peer);
        }
        self.enet.socket().flush();

        Ok(event?.map(|event| match event {
            EventNoRef::Connect { peer, data } => Event::Connect { peer: self.enet.peer_mut(peer), data },
            EventNoRef::Disconnect { peer, data } => Event::Disconnect { peer: self.enet.peer_mut(peer), data },
            EventNoRef::Receive { peer, channel_id, packet } => {
                Event::Receive { peer: self.enet.peer_mut(peer), channel_id, packet }
            }
        }))
    }

    /// Sends what is queued now, and not at the next [`service`](Self::service).
    pub fn flush(&mut self) {
        self.enet.socket().start_buffering();
        self.enet.flush();
        self.enet.socket().flush();
    }

    fn add_peer(&mut self, id: PeerID) {
        let peer = self.enet.peer(id);
        if let Some(address) = peer.address() {
            self.connected.insert(id.0, ConnectedPeer { address, received: peer.incoming_data_total() });
            self.enet.socket().admit(address);
        }
    }

    /// Admits the session of each peer that has been heard from, and closes those of the peers that have gone.
    ///
    /// ENet's events are not enough for this: `disconnect_now` and `reset` cause none, and nor does a peer that only pings.
    fn review_peers(&mut self) {
        let mut ended = Vec::new();
        self.connected.retain(|&id, known| {
            let peer = self.enet.peer(PeerID(id));
            let has_ended = matches!(peer.state(), PeerState::Disconnected | PeerState::AcknowledgingConnect);
            if has_ended || peer.address() != Some(known.address) {
                ended.push(known.address);
                return false;
            }
            let received = peer.incoming_data_total();
            if received != known.received && received != 0 {
                self.enet.socket().admit(known.address);
            }
            known.received = received;
            true
        });

        for address in ended {
            // One client's socket may have several connections, such as a new one and a dead one that has yet to time out.
            let is_in_use = self
                .enet
                .peers()
                .any(|peer| peer.address() == Some(address) && peer.state() != PeerState::Disconnected);
            if !is_in_use {
                self.enet.socket().close(address);
            }
        }
    }
}

impl Deref for Host {
    type Target = rusty_enet::Host<Socket>;

    fn deref(&self) -> &Self::Target {
        &self.enet
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.enet
    }
}
