//! A node in the shape of quinn's socket.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::io::{self, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use net64_node::{Builder, Received};
use quinn::udp::{EcnCodepoint, RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

use crate::lock;
use crate::senders::{Senders, Tag};

/// How many datagrams of a connection may share a flush. quinn makes no more at a time.
const SEGMENTS: usize = 10;

pub(crate) struct Socket {
    node: net64_tokio::Socket,
    senders: Senders,
    /// How many connections use each address. One client's socket may have several.
    users: Mutex<HashMap<SocketAddr, usize>>,
}

impl Socket {
    pub(crate) fn attach(node: Builder) -> io::Result<Self> {
        let node = node.unlisted().socket()?;
        node.set_manual_accept(true);
        node.set_buffered(true);
        node.set_dont_fragment(true);
        Ok(Self { node: net64_tokio::Socket::new(node)?, senders: Senders::new(), users: Mutex::default() })
    }

    /// Who sent the packet that ends with this tag, if it came recently.
    pub(crate) fn sender_of(&self, tag: &Tag) -> Option<SocketAddr> {
        self.senders.find(tag)
    }

    /// Accepts the session at an address that a handshake has proved, unless that is another address's session.
    pub(crate) fn accept(&self, address: SocketAddr) {
        let node = self.node.get_ref();
        _ = node.accept(address);
        node.flush();
    }

    /// Admits the session at an address. If the address has brought a token, that token's session moves there only if
    /// it is at one of the connection's `own_addresses`.
    pub(crate) fn admit(&self, address: SocketAddr, own_addresses: &VecDeque<SocketAddr>) {
        let node = self.node.get_ref();
        if node.admit(address).is_err() && node.moved_from(address).is_some_and(|old| own_addresses.contains(&old)) {
            _ = node.confirm_address(address);
        }
        node.flush();
    }

    /// Counts one more connection that uses an address.
    pub(crate) fn retain(&self, address: SocketAddr) {
        *lock(&self.users).entry(address).or_default() += 1;
    }

    /// Counts one connection fewer, and closes the address's session if that was its last.
    pub(crate) fn release(&self, address: SocketAddr) {
        if let Entry::Occupied(mut users) = lock(&self.users).entry(address) {
            *users.get_mut() -= 1;
            if *users.get() == 0 {
                users.remove();
                self.node.get_ref().close(address);
                self.node.get_ref().flush();
            }
        }
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    /// A datagram that cannot be sent is lost, and QUIC recovers. An error would end the connection.
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let node = self.node.get_ref();
        let tos = transmit.ecn.map_or(0, |ecn| ecn as u8);
        for datagram in transmit.contents.chunks(transmit.segment_size.unwrap_or(usize::MAX)) {
            _ = node.send_with_tos(datagram, transmit.destination, tos);
        }
        node.flush();
        Ok(())
    }

    fn poll_recv(&self, cx: &mut Context, bufs: &mut [IoSliceMut], meta: &mut [RecvMeta]) -> Poll<io::Result<usize>> {
        let Received { len, peer, local_addr, tos, .. } = ready!(self.node.poll_recv_with_info(cx, &mut bufs[0]))?;
        self.senders.record(&bufs[0][..len], peer);
        let dst_ip = Some(local_addr.ip()).filter(|ip| !ip.is_unspecified());
        meta[0] = RecvMeta { addr: peer, len, stride: len, ecn: EcnCodepoint::from_bits(tos), dst_ip };
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok((Ipv6Addr::UNSPECIFIED, self.node.get_ref().port()).into())
    }

    fn max_transmit_segments(&self) -> usize {
        SEGMENTS
    }

    /// quinn probes for the path's MTU only on a socket that never fragments.
    fn may_fragment(&self) -> bool {
        false
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.node.fmt(f)
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
