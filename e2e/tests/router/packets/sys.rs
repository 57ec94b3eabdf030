//! The socket calls that neither std nor rustix has.

#![allow(unsafe_code)]

use std::io;
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, OwnedFd};

use net64_testbed::Host;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

/// Opens an AF_PACKET socket that sends whole frames from the host's interface, and receives nothing.
pub fn packet_socket(host: &Host) -> OwnedFd {
    let open = || socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None);
    let socket = host.namespace.run(open).unwrap();
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: netdevice::name_to_index(&socket, &host.iface).unwrap() as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };

    // SAFETY: the kernel only reads the address, within the size given.
    let status = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    socket
}

/// Makes each send a train of datagrams of `len` bytes, which travels as one packet for as far as it can.
pub fn set_segment_len(socket: &UdpSocket, len: libc::c_int) {
    let value = (&raw const len).cast();
    let size = size_of_val(&len) as u32;
    // SAFETY: the kernel only reads the value, within the size given.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, value, size) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
}
