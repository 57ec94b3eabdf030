//! Requests to an interface's driver through the `SIOCETHTOOL` ioctl. Only those that change something need privileges.
//!
//! Ethtool's netlink family would not do: it does not give the driver's name, and a kernel can be built without it,
//! while the router must always know how many queues to serve.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;

use bytemuck::{Pod, Zeroable};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::sys::text_up_to_nul;

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GFLAGS: u32 = 0x25;
const ETHTOOL_SFLAGS: u32 = 0x26;
const ETHTOOL_GRXFH: u32 = 0x29;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const ETHTOOL_GET_TS_INFO: u32 = 0x41;

/// The active and the greatest numbers of an interface's queues, as `ethtool -l` shows them.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Channels {
    pub rx: u32,
    pub tx: u32,
    pub combined: u32,
    pub max_rx: u32,
    pub max_tx: u32,
    pub max_combined: u32,
}

impl Channels {
    /// Returns how many active queues receive. A driver that reports none is taken to have one.
    pub fn rx_queues(&self) -> u32 {
        (self.rx + self.combined).max(1)
    }

    /// Returns how many active queues send. A driver that reports none is taken to have one.
    pub fn tx_queues(&self) -> u32 {
        (self.tx + self.combined).max(1)
    }
}

/// The kernel's `struct ethtool_channels`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ChannelsRequest {
    command: u32,
    max_rx: u32,
    max_tx: u32,
    max_other: u32,
    max_combined: u32,
    rx: u32,
    tx: u32,
    other: u32,
    combined: u32,
}

/// The kernel's `struct ethtool_drvinfo`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DriverRequest {
    command: u32,
    driver: [u8; 32],
    other_fields: [u8; 160],
}

/// The kernel's `struct ethtool_ts_info`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TimestampRequest {
    command: u32,
    so_timestamping: u32,
    other_fields: [u32; 9],
}

/// Asks which of the `SOF_TIMESTAMPING` flags an interface's driver supports.
pub fn timestamping(interface: &str) -> io::Result<u32> {
    let mut request = TimestampRequest { command: ETHTOOL_GET_TS_INFO, ..Zeroable::zeroed() };
    // SAFETY: ETHTOOL_GET_TS_INFO takes a `struct ethtool_ts_info`.
    unsafe { ioctl(interface, &mut request) }?;
    Ok(request.so_timestamping)
}

/// Asks for an interface's numbers of queues. Fails if its driver does not say.
pub fn channels(interface: &str) -> io::Result<Channels> {
    let mut request = ChannelsRequest { command: ETHTOOL_GCHANNELS, ..Zeroable::zeroed() };
    // SAFETY: ETHTOOL_GCHANNELS takes a `struct ethtool_channels`.
    unsafe { ioctl(interface, &mut request) }?;

    let ChannelsRequest { rx, tx, combined, max_rx, max_tx, max_combined, .. } = request;
    Ok(Channels { rx, tx, combined, max_rx, max_tx, max_combined })
}

/// Asks for the name of an interface's driver.
pub fn driver(interface: &str) -> io::Result<String> {
    let mut request = DriverRequest { command: ETHTOOL_GDRVINFO, ..Zeroable::zeroed() };
    // SAFETY: ETHTOOL_GDRVINFO takes a `struct ethtool_drvinfo`.
    unsafe { ioctl(interface, &mut request) }?;
    Ok(text_up_to_nul(&request.driver))
}

/// Asks how many entries each of the NIC's own receive rings has.
pub fn rx_ring_entries(interface: &str) -> io::Result<u32> {
    let mut request = [ETHTOOL_GRINGPARAM, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: ETHTOOL_GRINGPARAM takes a `struct ethtool_ringparam`, which is the command and eight more words.
    unsafe { ioctl(interface, &mut request) }?;
    let [.., entries, _mini, _jumbo, _tx] = request;
    Ok(entries)
}

/// Asks whether the ports of a UDP datagram over IPv4 have a part in the NIC's choice of its queue.
pub fn hashes_udp_ports(interface: &str) -> io::Result<bool> {
    const UDP_V4_FLOW: u32 = 2;
    const SOURCE_PORT: u64 = 1 << 6;

    let mut request = [bytemuck::cast([ETHTOOL_GRXFH, UDP_V4_FLOW]), 0_u64];
    // SAFETY: for ETHTOOL_GRXFH, the kernel uses only these first three fields of a `struct ethtool_rxnfc`.
    unsafe { ioctl(interface, &mut request) }?;
    Ok(request[1] & SOURCE_PORT != 0)
}

/// Asks which of a few offloads are on, as the kernel's `ETH_FLAG` bits. They include LRO and the stripping of VLAN tags,
/// which are the two that XDP can leave switched off.
pub fn offload_flags(interface: &str) -> io::Result<u32> {
    let mut request = [ETHTOOL_GFLAGS, 0];
    // SAFETY: ETHTOOL_GFLAGS takes a `struct ethtool_value`, which is the command and one more word.
    unsafe { ioctl(interface, &mut request) }?;
    Ok(request[1])
}

/// Sets an interface's [`offload_flags`].
pub fn set_offload_flags(interface: &str, flags: u32) -> io::Result<()> {
    // SAFETY: ETHTOOL_SFLAGS takes a `struct ethtool_value`, which is the command and one more word.
    unsafe { ioctl(interface, &mut [ETHTOOL_SFLAGS, flags]) }
}

/// Has the NIC leave 802.1Q tags in the frames that it receives, where XDP can see them. Returns whether that is a change.
pub fn stop_stripping_tags(interface: &str) -> io::Result<bool> {
    const RX_VLAN: u32 = 1 << 8;

    let flags = offload_flags(interface)?;
    if flags & RX_VLAN != 0 {
        set_offload_flags(interface, flags & !RX_VLAN)?;
    }
    Ok(flags & RX_VLAN != 0)
}

/// Has the interface's driver fill in `request`.
///
/// # Safety
///
/// `request` must start with an ethtool command, and be the whole structure that the kernel writes for that command.
unsafe fn ioctl(interface: &str, request: &mut impl Pod) -> io::Result<()> {
    let mut argument = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: std::ptr::from_mut(request).cast() },
    };
    for (to, from) in argument.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }

    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: SIOCETHTOOL takes an `ifreq`, and writes only within the structure that it points to, whose size the
    // caller vouches for. Both outlive the call, and any bytes are a valid `Pod`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut argument) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
