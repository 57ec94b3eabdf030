//! A client of the server.

use std::iter;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use net64_testbed::Namespace;
use rustix::net::{RecvFlags, sockopt};

use super::seen::{Payload, Reply};

/// A socket that is not connected, so that it also shows a reply which comes from the wrong address.
pub struct Client {
    pub socket: UdpSocket,
    /// Where the client sends.
    pub target: SocketAddr,
    /// The length of the client's requests.
    pub request_len: usize,
}

impl Client {
    pub fn bind(host: &Namespace, address: SocketAddr, target: SocketAddr) -> Self {
        let socket = host.run(|| UdpSocket::bind(address)).unwrap();
        socket.set_broadcast(true).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, 4 << 20).unwrap();
        Self { socket, target, request_len: 100 }
    }

    /// Has the client send to another address.
    pub fn to(self, target: impl Into<SocketAddr>) -> Self {
        Self { target: target.into(), ..self }
    }

    /// Has the client send requests of another length.
    pub fn with_len(self, request_len: usize) -> Self {
        Self { request_len, ..self }
    }

    pub fn address(&self) -> SocketAddr {
        self.socket.local_addr().unwrap()
    }

    pub fn port(&self) -> u16 {
        self.address().port()
    }

    /// Sends a request that starts with this number.
    pub fn send(&self, number: u32) {
        self.socket.send_to(&Payload::numbered(number, self.request_len).0, self.target).unwrap();
    }

    /// Waits for at most `timeout` for the next reply.
    pub fn recv(&self, timeout: Duration) -> Option<Reply> {
        self.socket.set_read_timeout(Some(timeout)).unwrap();
        self.read(RecvFlags::empty())
    }

    /// Waits for at most `timeout` until there is a reply, and leaves that unread.
    pub fn wait_for_reply(&self, timeout: Duration) {
        self.socket.set_read_timeout(Some(timeout)).unwrap();
        self.read(RecvFlags::PEEK);
    }

    /// Returns the replies that have arrived.
    pub fn take_replies(&self) -> Vec<Reply> {
        iter::from_fn(|| self.read(RecvFlags::DONTWAIT)).collect()
    }

    fn read(&self, flags: RecvFlags) -> Option<Reply> {
        let mut buffer = [0; 1 << 14];
        let (len, _, source) = rustix::net::recvfrom(&self.socket, &mut buffer, flags).ok()?;
        Some(Reply { source: source?.try_into().unwrap(), payload: Payload(buffer[..len].to_vec()) })
    }
}
