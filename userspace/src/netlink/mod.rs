//! The netlink client: requests to the kernel, and its replies.
//!
//! [`Netlink`] frames, numbers and acknowledges messages in the same way for every netlink protocol. The messages of
//! rtnetlink are those of [`route`]. Of the other protocols only a few attributes are wanted, so `raw` leaves their
//! messages unparsed. `subscription` receives what the kernel announces unasked.

pub(crate) mod generic;
pub(crate) mod raw;
pub(crate) mod subscription;

use std::io;
use std::marker::PhantomData;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST};
pub use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable};
/// The messages of rtnetlink, which [`Netlink`] sends and receives by default.
pub use netlink_packet_route as route;
use netlink_packet_route::RouteNetlinkMessage;
use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

/// How often a dump starts again because its table changed under it. Fewer tries fail on a host that is starting
/// containers; without a bound, one that never stops would hang the caller.
const DUMP_TRIES: usize = 16;

/// The kernel sizes a dump's datagrams to the reader's buffer, up to this. A smaller buffer makes a long dump slower.
const DUMP_DATAGRAM_BYTES: usize = 32 << 10;

/// A blocking netlink socket for messages of type `M`. It stays in the network namespace of the thread that opened it.
#[derive(Debug)]
pub struct Netlink<M = RouteNetlinkMessage> {
    socket: OwnedFd,
    sequence: u32,
    message: PhantomData<M>,
}

/// All that the kernel sent in answer to one message.
struct Answer<M> {
    messages: Vec<M>,
    /// Whether the table changed during the dump, so that entries may be missing or doubled.
    inconsistent: bool,
}

impl Netlink<RouteNetlinkMessage> {
    /// Opens an rtnetlink socket in the calling thread's network namespace. Reading needs no privileges.
    pub fn open() -> io::Result<Self> {
        // The default protocol, 0, is NETLINK_ROUTE.
        Self::connect(None)
    }
}

impl<M: NetlinkSerializable + NetlinkDeserializable + Clone> Netlink<M> {
    /// Opens a socket of the netlink protocol whose messages are of type `M`.
    pub(crate) fn connect(protocol: Option<Protocol>) -> io::Result<Self> {
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        rustix::net::connect(&socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self { socket, sequence: 0, message: PhantomData })
    }

    /// Sends `message` with extra `flags`, such as [`NLM_F_CREATE`], and waits for the acknowledgement.
    ///
    /// Returns the replies, of which a change has none. A refusal comes back as its errno.
    pub fn request(&mut self, message: M, flags: u16) -> io::Result<Vec<M>> {
        Ok(self.exchange(message, flags | NLM_F_ACK, usize::MAX)?.messages)
    }

    /// Returns a consistent copy of the whole table that `message` asks for.
    pub fn dump(&mut self, message: M) -> io::Result<Vec<M>> {
        Ok(self.dump_at_most(message, usize::MAX)?.unwrap_or_default())
    }

    /// Returns a consistent copy of the table that `message` asks for, or `None` if it has more than `limit` entries.
    /// After `None` the socket can dump nothing else.
    pub fn dump_at_most(&mut self, message: M, limit: usize) -> io::Result<Option<Vec<M>>> {
        for _ in 0..DUMP_TRIES {
            let answer = self.exchange(message.clone(), NLM_F_DUMP, limit)?;
            if answer.messages.len() > limit {
                return Ok(None);
            }
            if !answer.inconsistent {
                return Ok(Some(answer.messages));
            }
        }
        Err(io::Error::other("the network configuration kept changing while it was read; try again"))
    }

    /// Sends `message`, and collects replies until the kernel has finished or there are more than `limit`.
    fn exchange(&mut self, message: M, flags: u16, limit: usize) -> io::Result<Answer<M>> {
        self.send(message, flags)?;

        let mut answer = Answer { messages: Vec::new(), inconsistent: false };
        while answer.messages.len() <= limit {
            let datagram = self.receive()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let reply = NetlinkMessage::<M>::deserialize(rest)
                    .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
                rest = rest.get((reply.header.length as usize).next_multiple_of(4)..).unwrap_or_default();
                if reply.header.sequence_number != self.sequence {
                    // This reply is left over from an exchange that failed part-way.
                    continue;
                }

                answer.inconsistent |= reply.header.flags & NLM_F_DUMP_INTR != 0;
                match reply.payload {
                    NetlinkPayload::InnerMessage(message) => answer.messages.push(message),
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    // An error message without a code is the acknowledgement.
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(answer),
                    _ => {}
                }
            }
        }
        Ok(answer)
    }

    fn send(&mut self, message: M, flags: u16) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut packet = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
        packet.header.flags = NLM_F_REQUEST | flags;
        packet.header.sequence_number = self.sequence;
        packet.finalize();

        let mut bytes = vec![0; packet.buffer_len()];
        packet.serialize(&mut bytes);
        retry_on_intr(|| rustix::net::send(&self.socket, &bytes, SendFlags::empty()))?;
        Ok(())
    }

    /// Receives one datagram whole, whatever its size.
    fn receive(&self) -> io::Result<Vec<u8>> {
        let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, length) = retry_on_intr(|| rustix::net::recv(&self.socket, &mut [0u8; 0], peek))?;

        let mut bytes = Vec::with_capacity(length.max(DUMP_DATAGRAM_BYTES));
        retry_on_intr(|| rustix::net::recv(&self.socket, spare_capacity(&mut bytes), RecvFlags::empty()))?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::link::LinkMessage;

    use super::*;

    fn get_link(index: u32) -> RouteNetlinkMessage {
        let mut link = LinkMessage::default();
        link.header.index = index;
        RouteNetlinkMessage::GetLink(link)
    }

    #[test]
    fn a_refusal_carries_its_errno_and_leaves_the_socket_usable() {
        let mut netlink = Netlink::open().unwrap();
        let error = netlink.request(get_link(i32::MAX as u32), 0).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENODEV));

        let replies = netlink.request(get_link(1), 0).unwrap();
        assert!(matches!(&replies[..], [RouteNetlinkMessage::NewLink(link)] if link.header.index == 1));
    }
}
