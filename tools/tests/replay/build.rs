//! Packets and capture files, written byte by byte so that they owe nothing to the code that reads them.

#![allow(dead_code, reason = "the unit tests and the end-to-end tests each use a part")]

pub const ETHERNET: u16 = 1;
pub const RAW: u16 = 101;
pub const UDP: u8 = 17;

pub fn udp(source: u16, destination: u16, payload: &[u8]) -> Vec<u8> {
    let header = [source, destination, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    [header.as_flattened(), payload].concat()
}

/// Returns an IPv4 packet from 127.0.0.1 to itself. `fragment` is the field of flags and offset.
pub fn ipv4(protocol: u8, id: u16, fragment: u16, payload: &[u8]) -> Vec<u8> {
    let words =
        [0x4500, 20 + payload.len() as u16, id, fragment, 0x4000 | u16::from(protocol), 0, 0x7f00, 1, 0x7f00, 1];
    [words.map(u16::to_be_bytes).as_flattened(), payload].concat()
}

/// Returns an IPv6 packet from ::1 to itself.
pub fn ipv6(next: u8, payload: &[u8]) -> Vec<u8> {
    let address = 1_u128.to_be_bytes();
    [&[0x60, 0, 0, 0][..], &(payload.len() as u16).to_be_bytes(), &[next, 64], &address, &address, payload].concat()
}

/// Returns an IPv4 packet of the flow from this port.
pub fn datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    ipv4(UDP, 0, 0, &udp(port, 9, payload))
}

/// Splits an IP payload into packets with `size` bytes of it each, a multiple of 8.
pub fn fragments(v6: bool, protocol: u8, id: u16, payload: &[u8], size: usize) -> Vec<Vec<u8>> {
    let fragment = |(index, piece): (usize, &[u8])| {
        let offset = (index * size) as u16;
        let more = u16::from((index + 1) * size < payload.len());
        if v6 {
            let header = [u16::from(protocol) << 8, offset | more, 0, id].map(u16::to_be_bytes);
            ipv6(44, &[header.as_flattened(), piece].concat())
        } else {
            ipv4(protocol, id, (offset / 8) | (more << 13), piece)
        }
    };
    payload.chunks(size).enumerate().map(fragment).collect()
}

/// Returns a frame with a VLAN tag of each of these types, padded to the least size.
pub fn ethernet(tags: &[u16], ip: &[u8]) -> Vec<u8> {
    let mut frame = vec![2; 12];
    frame.extend(tags.iter().flat_map(|&tag| [tag, 7]).flat_map(u16::to_be_bytes));
    frame.extend([&ether_type(ip), ip].concat());
    frame.resize(frame.len().max(60), 0xee);
    frame
}

pub fn ether_type(ip: &[u8]) -> [u8; 2] {
    if ip[0] >> 4 == 4 { [0x08, 0] } else { [0x86, 0xdd] }
}

/// A capture file in the making.
#[derive(Default)]
pub struct File {
    pub bytes: Vec<u8>,
    big_endian: bool,
}

impl File {
    pub fn pcap(big_endian: bool, nanoseconds: bool, link: u16) -> Self {
        let mut file = Self { bytes: Vec::new(), big_endian };
        let magic = if nanoseconds { 0xa1b2_3c4d } else { 0xa1b2_c3d4 };
        file.bytes = file.words(&[magic, file.halves(2, 4), 0, 0, 1 << 18, link.into()]);
        file
    }

    /// Makes a little-endian pcap file of these packets, all at one time.
    pub fn of(link: u16, packets: &[Vec<u8>]) -> Self {
        let mut file = Self::pcap(false, false, link);
        for packet in packets {
            file = file.record([0, 0], packet, packet.len());
        }
        file
    }

    /// Adds a pcap record with the first `kept` bytes of `packet`.
    pub fn record(mut self, [seconds, fraction]: [u32; 2], packet: &[u8], kept: usize) -> Self {
        self.bytes.extend(self.words(&[seconds, fraction, kept as u32, packet.len() as u32]));
        self.bytes.extend(&packet[..kept]);
        self
    }

    /// Starts a pcapng section.
    pub fn section(mut self, big_endian: bool) -> Self {
        self.big_endian = big_endian;
        let version = self.halves(1, 0);
        self.block(0x0a0d_0d0a, &[0x1a2b_3c4d, version, !0, !0], &[])
    }

    pub fn interface(self, link: u16, snap_length: u32, resolution: u8, offset_seconds: i64) -> Self {
        let offset = if self.big_endian { offset_seconds.to_be_bytes() } else { offset_seconds.to_le_bytes() };
        let option = |code, length| self.words(&[self.halves(code, length)]);
        let options = [option(9, 1), vec![resolution, 0, 0, 0], option(14, 8), offset.to_vec(), option(0, 0)].concat();
        let link = self.halves(link, 0);
        self.block(1, &[link, snap_length], &options)
    }

    pub fn packet(self, interface: u32, ticks: u64, packet: &[u8]) -> Self {
        let length = packet.len() as u32;
        self.block(6, &[interface, (ticks >> 32) as u32, ticks as u32, length, length], packet)
    }

    pub fn block(mut self, kind: u32, fields: &[u32], data: &[u8]) -> Self {
        let mut body = [&self.words(fields), data].concat();
        body.resize(body.len().next_multiple_of(4), 0);
        let length = body.len() as u32 + 12;
        self.bytes.extend([self.words(&[kind, length]), body, self.words(&[length])].concat());
        self
    }

    fn words(&self, words: &[u32]) -> Vec<u8> {
        words.iter().flat_map(|word| if self.big_endian { word.to_be_bytes() } else { word.to_le_bytes() }).collect()
    }

    fn halves(&self, first: u16, second: u16) -> u32 {
        let (high, low) = if self.big_endian { (first, second) } else { (second, first) };
        u32::from(high) << 16 | u32::from(low)
    }
}
