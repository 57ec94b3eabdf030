//! The interface whose frames bypass the kernel.

use net64_abi::xdp::{ETHER_TYPE_VLAN, MAX_WIRES};

/// What the engine must know of the interface that AF_XDP receives for and sends for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    /// The kernel's index of the interface.
    pub interface: u32,
    /// The index of each device that carries the interface's frames now, by its *wire* number. The others are zero. A
    /// plain NIC is its own wire 0, and a bond's wires are its members.
    pub wires: [u32; MAX_WIRES],
    /// The id of the VLAN whose tag frames have on the wires, or zero.
    pub vlan: u16,
    /// The interface's hardware address.
    pub mac: [u8; 6],
    /// The longest IP packet that the interface carries.
    pub mtu: u32,
    /// Which of a reply's frames a lease waits for.
    pub last_frame: LastFrame,
    /// Whether the host has IPsec policies. A socket cannot tell that a packet was decrypted, so a session is then steered
    /// only once a reply has shown that its flow is plain.
    pub has_ipsec: bool,
}

impl Ethernet {
    /// Describes a device that carries its own frames, on a host without IPsec.
    pub fn plain(interface: u32, mac: [u8; 6], mtu: u32) -> Self {
        let wires = std::array::from_fn(|wire| if wire == 0 { interface } else { 0 });
        Self { interface, wires, vlan: 0, mac, mtu, last_frame: LastFrame::AtDevice, has_ipsec: false }
    }

    /// The wire number of the device with this index.
    pub(crate) fn wire_of(&self, device: u32) -> Option<u8> {
        self.wires.iter().position(|&index| index == device && index != 0).map(|wire| wire as u8)
    }

    /// The four bytes that follow a frame's hardware addresses, if the interface is a VLAN.
    pub(crate) fn tag(&self) -> Option<[u8; 4]> {
        (self.vlan != 0).then(|| bytemuck::cast([ETHER_TYPE_VLAN, self.vlan.to_be_bytes()]))
    }
}

/// Which of the [frames that the kernel shows](net64_abi::packet::SentFrame) of a reply is the last that can be had. The
/// later it is, the more of the host's rules the reply has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastFrame {
    /// The frame as a wire takes it, before its egress rules.
    AtDevice,
    /// The frame as a wire's driver takes it.
    AtDriver,
    /// The frame as a device beneath the only wire takes it, such as a bridge's port.
    AtLowerDevice,
}
