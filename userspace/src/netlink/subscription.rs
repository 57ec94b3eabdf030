//! Listening to the notifications that the kernel sends to netlink's multicast groups.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::NetlinkBuffer;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType};

use crate::sys;

/// How many datagrams one call reads. A storm of changes must not keep the caller from its other work, and what is left
/// keeps the socket readable.
const DATAGRAMS_PER_READ: usize = 1024;

/// The socket's buffer, which holds some thousands of notifications. A longer burst is lost.
const QUEUE_BYTES: usize = 2 << 20;

/// More datagrams than the socket's buffer can hold. The kernel doubles its size, and charges over 512 bytes for each.
const QUEUE_DATAGRAMS: usize = 2 * QUEUE_BYTES / 512;

/// The room for one datagram. A longer one counts as lost.
const DATAGRAM_BYTES: usize = 64 << 10;

/// Some notifications were lost, and could have been about anything.
#[derive(Debug)]
pub struct Lost;

/// A socket that receives notifications from the network namespace of the thread that opened it.
pub struct Subscription {
    socket: OwnedFd,
    datagram: Box<[u8]>,
}

impl Subscription {
    /// Joins these groups of a netlink protocol, where `None` is rtnetlink. Groups are numbered from 1 to 32.
    pub fn open(protocol: Option<Protocol>, groups: &[u32]) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        sys::enlarge_buffers(&socket, QUEUE_BYTES)?;
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
        Ok(Self { socket, datagram: vec![0; DATAGRAM_BYTES].into() })
    }

    /// Calls `handle` with the type and the body of each notification that has come, up to a limit. Never blocks.
    ///
    /// After [`Lost`], the notifications that were waiting are gone too. So whatever the caller then reads from the
    /// kernel is followed by a notification of each later change.
    pub fn read(&mut self, mut handle: impl FnMut(u16, &[u8])) -> Result<(), Lost> {
        for _ in 0..DATAGRAMS_PER_READ {
            let mut rest = match rustix::net::recv(&self.socket, &mut *self.datagram, RecvFlags::TRUNC) {
                Ok((received, length)) if received == length => &self.datagram[..received],
                Err(Errno::AGAIN) => break,
                _ => {
                    self.discard_queue();
                    return Err(Lost);
                }
            };
            while let Ok(message) = NetlinkBuffer::new_checked(rest) {
                handle(message.message_type(), message.payload());
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
        Ok(())
    }

    /// Empties the socket's queue. After an overflow the kernel drops every notification, with no further error, until
    /// the queue has been empty.
    fn discard_queue(&self) {
        for _ in 0..QUEUE_DATAGRAMS {
            if rustix::net::recv(&self.socket, &mut [0u8; 0], RecvFlags::empty()) == Err(Errno::AGAIN) {
                break;
            }
        }
    }
}

impl AsFd for Subscription {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
