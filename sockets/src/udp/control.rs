//! The control messages that go with a datagram, as bytes.

use bytemuck::{Pod, Zeroable, bytes_of};
use libc::c_int;
use net64_abi::control::read_prefix;
use net64_abi::packet::Ip;

/// The room for the control messages of a received datagram: its packet info, and its TOS.
pub const DATAGRAM_CONTROL_BYTES: usize = 64;

/// The room for the control messages of anything that is sent or received.
pub const CONTROL_BYTES: usize = 160;

/// The kernel's `cmsghdr`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// The length of the header and its data, without padding.
    len: usize,
    level: c_int,
    kind: c_int,
}

const _: () = assert!(size_of::<Header>() == size_of::<libc::cmsghdr>());

/// The kernel's `in_pktinfo`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ipv4Info {
    interface: u32,
    /// The address of ours that an answer comes from.
    local: [u8; 4],
    /// The address in the packet's header.
    destination: [u8; 4],
}

/// The kernel's `in6_pktinfo`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ipv6Info {
    address: Ip,
    interface: u32,
}

/// The start of the kernel's `sock_extended_err`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExtendedError {
    errno: u32,
    origin: u8,
    icmp_fields: [u8; 3],
    info: u32,
}

/// A run of control messages.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Control {
    pub bytes: [[u8; 32]; CONTROL_BYTES / 32],
    /// How many of the bytes are in use.
    pub len: usize,
}

impl Control {
    /// Has the datagram leave from this address.
    #[inline]
    pub fn set_source(&mut self, ip: Ip) {
        match ip.as_v4() {
            Some(local) => self.push(libc::IPPROTO_IP, libc::IP_PKTINFO, Ipv4Info { local, ..Zeroable::zeroed() }),
            None => self.push(libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, Ipv6Info { address: ip, interface: 0 }),
        }
    }

    #[inline]
    pub fn set_tos(&mut self, is_ipv4: bool, tos: u8) {
        if is_ipv4 {
            self.push(libc::IPPROTO_IP, libc::IP_TOS, c_int::from(tos));
        } else {
            self.push(libc::IPPROTO_IPV6, libc::IPV6_TCLASS, c_int::from(tos));
        }
    }

    /// Has the kernel cut the message into datagrams of this length, and a last that may be shorter. It refuses the
    /// message if one would need fragments.
    #[inline]
    pub fn set_segment_size(&mut self, len: u16) {
        self.push(libc::SOL_UDP, libc::UDP_SEGMENT, len);
    }

    /// Has the kernel put the datagram's frame on the socket's error queue: once as each device takes it, and once more
    /// as the driver does.
    #[inline]
    pub fn ask_for_frame(&mut self) {
        let moments = libc::SOF_TIMESTAMPING_TX_SCHED | libc::SOF_TIMESTAMPING_TX_SOFTWARE;
        self.push(libc::SOL_SOCKET, libc::SO_TIMESTAMPING, moments);
    }

    /// Adds a message. There is room for one of each kind.
    #[inline]
    fn push(&mut self, level: c_int, kind: c_int, data: impl Pod) {
        let header = Header { len: size_of::<Header>() + size_of_val(&data), level, kind };
        let message = &mut self.bytes.as_flattened_mut()[self.len..][..header.len];
        let (header_bytes, data_bytes) = message.split_at_mut(size_of::<Header>());
        header_bytes.copy_from_slice(bytes_of(&header));
        data_bytes.copy_from_slice(bytes_of(&data));
        self.len += header.len.next_multiple_of(size_of::<usize>());
    }
}

/// What the control messages of a received message say. Whatever they leave out is zero.
#[derive(Clone, Copy, Zeroable)]
pub struct Received {
    /// The address to answer from. A group's address is not one: IPv4 names the interface's own address instead, and for
    /// IPv6 the unspecified address lets the kernel choose.
    pub local: Ip,
    /// Whether the datagram was sent to a broadcast or multicast address.
    pub is_for_group: bool,
    /// The index of the interface that the datagram came by, or that a frame from the error queue was leaving by.
    pub interface: u32,
    pub tos: u8,
    /// For a frame from the error queue, whether a driver had it.
    pub was_with_driver: bool,
}

impl Received {
    #[inline]
    pub fn parse(mut control: &[u8]) -> Self {
        let mut received = Self::zeroed();
        while let Some(Header { len, level, kind }) = read_prefix(control)
            && let Some(data) = control.get(size_of::<Header>()..len)
        {
            received.note(level, kind, data);
            control = control.get(len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
        received
    }

    /// Takes in one message. Returns `None` if it is cut short.
    #[inline]
    fn note(&mut self, level: c_int, kind: c_int, data: &[u8]) -> Option<()> {
        /// The kernel's `SCM_TSTAMP_SND`.
        const WITH_DRIVER: u32 = 0;

        match (level, kind) {
            (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                let info: Ipv4Info = read_prefix(data)?;
                self.local = Ip::v4(info.local);
                // The kernel has no local address for a datagram that was queued before the socket asked for it.
                self.is_for_group = info.destination != info.local && info.local != [0; 4];
                self.interface = info.interface;
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                let info: Ipv6Info = read_prefix(data)?;
                self.is_for_group = info.address.0[0] == 0xff;
                self.local = if self.is_for_group { Ip::zeroed() } else { info.address };
                self.interface = info.interface;
            }
            (libc::IPPROTO_IP, libc::IP_TOS) => self.tos = *data.first()?,
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => self.tos = read_prefix::<c_int>(data)? as u8,
            (libc::IPPROTO_IP, libc::IP_RECVERR) | (libc::IPPROTO_IPV6, libc::IPV6_RECVERR) => {
                let error: ExtendedError = read_prefix(data)?;
                self.was_with_driver = error.origin == libc::SO_EE_ORIGIN_TIMESTAMPING && error.info == WITH_DRIVER;
            }
            _ => {}
        }
        Some(())
    }
}
