//! Clients on ordinary UDP sockets.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use crate::TEST_TIMEOUT;

const MAX_DATAGRAM: usize = 1 << 16;

/// A connected socket, which hears only replies that come from the exact address that it sent to.
pub struct Client(pub UdpSocket);

impl Client {
    /// Returns the client's own address.
    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    /// Sends one datagram.
    pub fn send(&self, payload: &[u8]) {
        assert_eq!(self.0.send(payload).unwrap(), payload.len());
    }

    /// Waits for one datagram.
    #[track_caller]
    pub fn recv(&self) -> Vec<u8> {
        let mut buffer = vec![0; MAX_DATAGRAM];
        let len = self.0.recv(&mut buffer).expect("no reply");
        buffer.truncate(len);
        buffer
    }

    /// Sends one datagram, and returns whether it came back soon. This is for a network that may be losing packets.
    pub fn try_echo(&self) -> bool {
        let request = fastrand::u128(..).to_ne_bytes();
        let mut reply = [0; 16];
        self.0.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
        _ = self.0.send(&request);
        while reply != request && self.0.recv(&mut reply).is_ok() {}
        self.0.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        reply == request
    }

    /// Sends `len` random bytes, and checks that they come back.
    #[track_caller]
    pub fn assert_echo(&self, len: usize) {
        let payload = random_bytes(len);
        self.send(&payload);
        assert!(self.recv() == payload, "the echo of {len} bytes differs");
    }

    /// Checks the echo of a datagram of each of these lengths.
    #[track_caller]
    pub fn assert_echoes(&self, lengths: impl IntoIterator<Item = usize>) {
        for len in lengths {
            self.assert_echo(len);
        }
    }
}

/// Waits for one datagram on an unconnected socket, and returns it with its source.
#[track_caller]
pub fn recv_from(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = vec![0; MAX_DATAGRAM];
    let (len, source) = socket.recv_from(&mut buffer).unwrap();
    buffer.truncate(len);
    (buffer, source)
}

/// Returns `len` random bytes, which are the same each time for a given length.
pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
