//! The device whose queues carry the frames.

use anyhow::{Context, Result};
use net64_engine::{Ethernet, LastFrame};
use net64_userspace::interface::Interface;

use super::addresses::ServedAddresses;

/// The device that gets the XDP program and the AF_XDP sockets, as it was when it was looked up.
///
/// It is a type of its own so that nothing which attaches or binds can be given the device that has the addresses.
#[derive(Clone, Copy)]
pub(super) struct WireDevice<'a>(&'a Interface);

impl<'a> WireDevice<'a> {
    /// Returns the wire device of the served addresses, if they are on a device. The router does not look beneath a bond
    /// or a VLAN, so it is the device that has the addresses.
    pub(super) fn of(addresses: &'a ServedAddresses) -> Option<Self> {
        addresses.device().map(Self)
    }

    pub(super) fn name(self) -> &'a str {
        &self.0.name
    }

    pub(super) fn index(self) -> u32 {
        self.0.index
    }

    /// Returns whether the device is switched on. It may still have no carrier.
    pub(super) fn is_up(self) -> bool {
        self.0.up
    }

    /// Returns whether the device is a bond or a team, whose packets arrive on other devices.
    pub(super) fn is_aggregate(self) -> bool {
        self.0.aggregate
    }

    /// Returns whether a NIC is behind the device.
    pub(super) fn is_hardware(self) -> bool {
        !self.0.software
    }

    /// Asks the driver how many receive queues are active now.
    pub(super) fn rx_queues(self) -> u32 {
        self.0.rx_queues()
    }

    /// Returns the number of queues, if a packet's queue follows from its hash. veth records no queue in a packet, and
    /// in native mode receives on the one that the sender's kernel picked.
    pub(super) fn hashed_queues(self, is_native: bool) -> Option<u32> {
        (self.0.kind.as_deref() == Some("veth") && is_native).then(|| self.rx_queues())
    }

    /// Describes the device to the engine, if it is Ethernet.
    pub(super) fn ethernet(self, offloads_checksums: bool, has_ipsec: bool) -> Option<Ethernet> {
        let last_frame = match self.0.kind.as_deref() {
            Some("bridge" | "bond" | "team" | "vlan" | "macvlan") => LastFrame::AtLowerDevice,
            None | Some("veth") if self.0.stamps_sent_frames() => LastFrame::AtDriver,
            _ => LastFrame::AtDevice,
        };
        Some(Ethernet {
            interface: self.0.index,
            mac: self.0.mac?,
            mtu: self.0.mtu,
            last_frame,
            has_ipsec,
            offloads_checksums,
        })
    }

    /// Returns the device's hardware address, or says why XDP cannot use the device.
    pub(super) fn ethernet_address(self) -> Result<[u8; 6]> {
        self.0.mac.with_context(|| format!("XDP needs Ethernet, which {} is not", self.name()))
    }
}
