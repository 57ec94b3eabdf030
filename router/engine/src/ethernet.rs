//! The device whose frames bypass the kernel.

/// What the engine must know of the device that AF_XDP receives from and sends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    /// The kernel's index of the device.
    pub interface: u32,
    /// The device's hardware address.
    pub mac: [u8; 6],
    /// The longest IP packet that the device carries.
    pub mtu: u32,
    /// Which of a reply's frames a lease waits for.
    pub last_frame: LastFrame,
    /// Whether the host has IPsec policies. A socket cannot tell that a packet was decrypted, so a session is then steered
    /// only once a reply has shown that its flow is plain.
    pub has_ipsec: bool,
    /// Whether the UDP checksums of [long frames](net64_abi::packet::OFFLOAD_FROM_BYTES) are left to the NIC.
    pub offloads_checksums: bool,
}

/// Which of the [frames that the kernel shows](net64_abi::packet::SentFrame) of a reply is the last that can be had. The
/// later it is, the more of the host's rules the reply has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastFrame {
    /// The frame as the device takes it, before its egress rules.
    AtDevice,
    /// The frame as the device's driver takes it.
    AtDriver,
    /// The frame as a device beneath this one takes it, such as a bridge's port.
    AtLowerDevice,
}
