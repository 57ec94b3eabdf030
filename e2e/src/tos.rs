//! The TOS of what an ordinary socket sends and receives. For IPv6 it is the traffic class.

use std::io::IoSliceMut;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};

/// Sets the TOS of all that a socket sends.
pub fn set_tos(socket: &UdpSocket, tos: u8) {
    if socket.local_addr().unwrap().is_ipv4() {
        setsockopt(socket, sockopt::Ipv4Tos, &tos.into()).unwrap();
    } else {
        setsockopt(socket, sockopt::Ipv6TClass, &tos.into()).unwrap();
    }
}

/// Waits for one datagram, and returns it with its TOS.
#[track_caller]
pub fn recv_with_tos(socket: &UdpSocket) -> (Vec<u8>, u8) {
    if socket.local_addr().unwrap().is_ipv4() {
        setsockopt(socket, sockopt::IpRecvTos, &true).unwrap();
    } else {
        setsockopt(socket, sockopt::Ipv6RecvTClass, &true).unwrap();
    }

    let mut payload = vec![0; 1 << 16];
    let mut control = nix::cmsg_space!(i32);
    let buffers = &mut [IoSliceMut::new(&mut payload)];
    let message = recvmsg::<()>(socket.as_raw_fd(), buffers, Some(&mut control), MsgFlags::empty()).expect("no reply");
    let tos = match message.cmsgs().unwrap().next() {
        Some(ControlMessageOwned::Ipv4Tos(tos)) => tos,
        Some(ControlMessageOwned::Ipv6TClass(class)) => class as u8,
        other => panic!("expected a TOS: {other:?}"),
    };
    let len = message.bytes;
    payload.truncate(len);
    (payload, tos)
}
