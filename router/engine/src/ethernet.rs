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
    /// Whether the device's driver shows each [frame that is asked for](net64_abi::packet::SentFrame). If so, a lease
    /// waits for that, and so for the verdict of the device's egress rules.
    pub driver_shows_frames: bool,
    /// Whether the host has IPsec policies. A socket cannot tell that a packet was decrypted, so a session is then steered
    /// only once a reply has shown that its flow is plain.
    pub has_ipsec: bool,
    /// Whether the UDP checksums of [long frames](net64_abi::packet::OFFLOAD_FROM_BYTES) are left to the NIC.
    pub offloads_checksums: bool,
}
