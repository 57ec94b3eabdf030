//! The server that gives the right results: a wildcard socket that answers from the address that its client used.

use std::io::{IoSlice, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use net64_router::status::Status;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};

use super::PORT;
use super::endpoint::Endpoint;
use super::seen::{Heard, Payload};

pub struct KernelSocket(UdpSocket);

impl KernelSocket {
    pub fn new(socket: UdpSocket) -> Self {
        socket.set_broadcast(true).unwrap();
        match socket.local_addr().unwrap() {
            SocketAddr::V4(_) => {
                setsockopt(&socket, sockopt::Ipv4PacketInfo, &true).unwrap();
                setsockopt(&socket, sockopt::IpRecvTos, &true).unwrap();
            }
            SocketAddr::V6(_) => {
                setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true).unwrap();
                setsockopt(&socket, sockopt::Ipv6RecvTClass, &true).unwrap();
            }
        }
        Self(socket)
    }

    fn send(&self, peer: SocketAddr, payload: &[u8], control: &[ControlMessage]) {
        let peer = SockaddrStorage::from(peer);
        _ = sendmsg(self.0.as_raw_fd(), &[IoSlice::new(payload)], control, MsgFlags::empty(), Some(&peer));
    }
}

impl Endpoint for KernelSocket {
    fn recv(&mut self, timeout: Duration) -> Option<Heard> {
        self.0.set_read_timeout(Some(timeout)).unwrap();
        let mut payload = vec![0; 1 << 16];
        let mut buffers = [IoSliceMut::new(&mut payload)];
        let mut control = nix::cmsg_space!(libc::in6_pktinfo, libc::c_int);
        let socket = self.0.as_raw_fd();
        let message = recvmsg::<SockaddrStorage>(socket, &mut buffers, Some(&mut control), MsgFlags::empty()).ok()?;

        let mut local = None;
        let mut tos = None;
        for control in message.cmsgs().unwrap() {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    local = Some((info.ipi_spec_dst.s_addr.to_ne_bytes(), PORT).into());
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => local = Some(local_ipv6_address(info)),
                ControlMessageOwned::Ipv4Tos(found) => tos = Some(found),
                ControlMessageOwned::Ipv6TClass(found) => tos = Some(found as u8),
                other => panic!("unexpected {other:?}"),
            }
        }
        let source = message.address.unwrap();
        let peer = match source.as_sockaddr_in() {
            Some(&ipv4) => ipv4.into(),
            None => (*source.as_sockaddr_in6().unwrap()).into(),
        };
        let len = message.bytes;
        payload.truncate(len);
        Some(Heard { peer, local: local.unwrap(), tos: tos.unwrap(), payload: Payload(payload) })
    }

    fn reply(&mut self, request: &Heard, payload: &[u8], tos: u8) {
        match request.local {
            SocketAddr::V4(local) => {
                let source = libc::in_addr { s_addr: u32::from_ne_bytes(local.ip().octets()) };
                let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: source, ipi_addr: source };
                self.send(
                    request.peer,
                    payload,
                    &[ControlMessage::Ipv4PacketInfo(&info), ControlMessage::Ipv4Tos(&tos)],
                );
            }
            SocketAddr::V6(local) => {
                let source = libc::in6_addr { s6_addr: local.ip().octets() };
                let info = libc::in6_pktinfo { ipi6_ifindex: local.scope_id(), ipi6_addr: source };
                let class = tos.into();
                let control = [ControlMessage::Ipv6PacketInfo(&info), ControlMessage::Ipv6TClass(&class)];
                self.send(request.peer, payload, &control);
            }
        }
    }

    fn send_to(&mut self, peer: SocketAddr, payload: &[u8]) {
        self.send(peer, payload, &[]);
    }

    fn status(&self) -> Option<Status> {
        None
    }
}

/// Returns the address from which to answer a datagram. After a multicast it is unspecified, and the kernel chooses.
fn local_ipv6_address(info: libc::in6_pktinfo) -> SocketAddr {
    let destination = Ipv6Addr::from(info.ipi6_addr.s6_addr);
    let ip = if destination.is_multicast() { Ipv6Addr::UNSPECIFIED } else { destination };
    let scope = if ip.is_unicast_link_local() { info.ipi6_ifindex } else { 0 };
    SocketAddrV6::new(ip, PORT, 0, scope).into()
}
