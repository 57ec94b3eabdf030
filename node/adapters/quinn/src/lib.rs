//! Run a [quinn] server behind the Net64 router. Clients keep their QUIC, from any library.
//!
//! [`Transport::endpoint`] returns an ordinary [`Endpoint`], so only the line that makes it changes:
//!
//! ```no_run
//! # async fn serve(config: quinn::ServerConfig) -> std::io::Result<()> {
//! use net64_node::Node;
//! use net64_quinn::Transport;
//!
//! let endpoint = Transport::attach(Node::builder().port(7777))?.endpoint(Default::default(), config)?;
//! while let Some(incoming) = endpoint.accept().await {
//!     tokio::spawn(async { /* ... */ drop(incoming) });
//! }
//! # Ok(())
//! # }
//! ```
//!
//! The adapter accepts a session when its TLS handshake completes. If the server's certificates come to more than about
//! 3,000 bytes, a pending session might not be allowed that much. The adapter then accepts at the client's first
//! Handshake packet, which is QUIC's own proof of an address.
//!
//! A client gets a new session when it moves to another address. That session is only
//! [admitted](net64_node::Outbox::admit), at its first authentic packet, because the packet does not prove the address. A
//! connection keeps the sessions of its last two addresses. They are closed when the connection has ended and you have
//! dropped its handles. If the router ends one first, the next packet in either direction opens another.
//!
//! ECN, path MTU discovery and [`quinn::Connection::local_ip`] work as they do on quinn's own socket.
//!
//! Net64's hand-off does not work, because quinn cannot export a connection. Nor does Net64's broadcast, because each
//! connection has its own keys.

#![warn(missing_docs)]
#![allow(clippy::disallowed_types, reason = "quinn's tasks share this state, and themselves lock for each packet")]

mod paths;
mod senders;
mod socket;
mod tls;

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use net64_node::Builder;
use quinn::{Endpoint, EndpointConfig, ServerConfig, TokioRuntime};

use crate::socket::Socket;

/// A Net64 node that carries one quinn [`Endpoint`]. The node leaves when both are gone.
#[derive(Clone, Debug)]
pub struct Transport(Arc<Socket>);

impl Transport {
    /// Attaches `node` to the router. If no router is running, this blocks until one is.
    ///
    /// # Panics
    ///
    /// If it is called outside a Tokio runtime that has I/O enabled.
    pub fn attach(node: Builder) -> io::Result<Self> {
        Ok(Self(Arc::new(Socket::attach(node)?)))
    }

    /// Makes the endpoint, which serves clients and cannot connect to another server. Call this only once, because two
    /// endpoints would take each other's packets.
    pub fn endpoint(&self, config: EndpointConfig, server: ServerConfig) -> io::Result<Endpoint> {
        Endpoint::new_with_abstract_socket(config, Some(self.adapt(server)), self.0.clone(), Arc::new(TokioRuntime))
    }

    /// Prepares a config for [`Endpoint::set_server_config`] or [`quinn::Incoming::accept_with`]. If a connection is made
    /// with a config that has not been through this call, its session is never accepted.
    pub fn adapt(&self, mut server: ServerConfig) -> ServerConfig {
        server.crypto = Arc::new(tls::Config::new(server.crypto, Arc::downgrade(&self.0)));
        server
    }
}

/// Locks a mutex, even a poisoned one. No update of this crate's state can panic half-way.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
