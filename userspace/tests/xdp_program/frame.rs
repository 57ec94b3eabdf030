//! Builds Ethernet frames to show to the program. It verifies no checksum, so they have none.

use std::net::IpAddr;

/// The MAC address to which every frame is sent.
pub const MAC: [u8; 6] = [2, 0, 0, 0, 0x64, 1];

/// The port from which every datagram comes.
pub const CLIENT_PORT: u16 = 40_000;

/// The offset of the IP header.
pub const IP: usize = 14;
/// The offsets of the UDP header.
pub const UDP_V4: usize = IP + 20;
pub const UDP_V6: usize = IP + 40;

/// Builds an ordinary datagram to `address` and `port`, from a client of the same family.
pub fn datagram(address: IpAddr, port: u16, payload_len: usize) -> Vec<u8> {
    let udp_len = u16::try_from(8 + payload_len).unwrap();
    let mut frame = [MAC, [2, 0, 0, 0, 0x64, 2]].concat();
    match address {
        IpAddr::V4(address) => {
            frame.extend([0x08, 0x00, 0x45, 0]);
            frame.extend((20 + udp_len).to_be_bytes());
            frame.extend([0x12, 0x34, 0, 0, 64, 17, 0, 0, 198, 51, 100, 9]);
            frame.extend(address.octets());
        }
        IpAddr::V6(address) => {
            frame.extend([0x86, 0xdd, 0x60, 0, 0, 0]);
            frame.extend(udp_len.to_be_bytes());
            frame.extend([17, 64]);
            frame.extend(0x2001_0db8_0001_0000_0000_0000_0000_0009_u128.to_be_bytes());
            frame.extend(address.octets());
        }
    }
    frame.extend([CLIENT_PORT, port, udp_len, 0].into_iter().flat_map(u16::to_be_bytes));
    frame.extend((0..payload_len).map(|index| index as u8));
    frame
}

/// Returns the offset of the UDP checksum in an ordinary datagram, and the sum of its pseudo-header.
pub fn partial_checksum(frame: &[u8]) -> (usize, u16) {
    let (addresses, udp) = if frame[12] == 0x08 { (IP + 12, UDP_V4) } else { (IP + 8, UDP_V6) };
    let words = frame[addresses..udp].chunks(2).chain([&frame[udp + 4..udp + 6]]);
    let sum = 17 + words.map(|word| u32::from(word[0]) * 256 + u32::from(word[1])).sum::<u32>();
    (udp + 6, ((sum - 1) % 0xffff + 1) as u16)
}

/// Changes to a frame, which can be chained.
pub trait Edit {
    fn with(self, offset: usize, bytes: &[u8]) -> Self;
    fn with_u16(self, offset: usize, value: u16) -> Self;
    fn with_inserted(self, offset: usize, bytes: &[u8]) -> Self;
    /// Cuts the frame short or pads it, and leaves its headers as they are.
    fn resized(self, len: usize) -> Self;
}

impl Edit for Vec<u8> {
    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn with_u16(self, offset: usize, value: u16) -> Self {
        self.with(offset, &value.to_be_bytes())
    }

    fn with_inserted(self, offset: usize, bytes: &[u8]) -> Self {
        [&self[..offset], bytes, &self[offset..]].concat()
    }

    fn resized(mut self, len: usize) -> Self {
        self.resize(len, 0);
        self
    }
}
