//! The sender of a flood, which gives each packet the next of its forged source addresses.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use net64_abi::packet::{FRAME_BYTES, Span};
use net64_attach::umem::Umem;
use net64_testbed::Network;
use net64_userspace::interface::Interface;
use net64_userspace::xdp::{BindMode, Socket, Window};

use crate::clients::{SERVER_PORT, sum};
use crate::link::run_in;

/// The subnet that holds all the source addresses. It has room for a million.
const FORGED_SUBNET: &str = "10.0.0.0/12";
const FIRST_SOURCE: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

pub const SOURCES: u32 = 1_000_000;

/// The packets a second of a flood, if the clients' core can send so many.
const RATE: u32 = 400_000;

const BURST: u32 = 64;
const FRAMES: u32 = 4 * BURST;

// Parts of a frame.
const IP_HEADER: Range<usize> = 14..34;
const IP_CHECKSUM: Range<usize> = 24..26;
const IP_SOURCE: Range<usize> = 26..30;

/// Sends 64-byte datagrams from the clients' host to the server, through an AF_XDP socket.
pub struct Flooder {
    socket: Socket,
    umem: Umem,
    /// The frames that the kernel is not reading.
    free: Vec<u32>,
    /// The packet that was sent last.
    packet: Vec<u8>,
    /// How many source addresses there are.
    sources: u32,
    sent: u32,
    dropped: u64,
}

impl Flooder {
    /// Gives the forged addresses to the clients' host, and opens the socket. Call it in that host's namespace.
    pub fn new(Network { server, client }: &Network, sources: u32) -> Result<Self> {
        run_in(&client.namespace, "ip", &format!("route add local {FORGED_SUBNET} dev lo"))?;
        run_in(&server.namespace, "ip", &format!("route add {FORGED_SUBNET} via {}", client.ipv4))?;
        // The replies to the flood are dropped early, so that they cost the clients' core as little as they can.
        run_in(
            &client.namespace,
            "nft",
            "add table t ; add chain t c { type filter hook prerouting priority -400 ; }",
        )?;
        run_in(&client.namespace, "nft", &format!("add rule t c ip daddr {FORGED_SUBNET} drop"))?;

        let umem = Umem::new(FRAMES * FRAME_BYTES, 0, 0)?;
        let mut socket = Socket::open(&umem, Window::ONLY_SENDING)?;
        socket.bind(Interface::by_name(&client.iface)?.index, 0, BindMode::Copy)?;
        let free = (0..FRAMES).map(|index| index * FRAME_BYTES).collect();

        // The IP header up to its destination. The checksum and the source are filled in for each packet.
        let ip = [0x45, 0, 0, 20 + 8 + 64, 0, 0, 0, 0, 64, 17, 0, 0, 0, 0, 0, 0];
        let udp = [40_000, SERVER_PORT, 8 + 64, 0].map(u16::to_be_bytes);
        let parts = [&server.mac[..], &client.mac, &[8, 0], &ip, &server.ipv4.octets(), udp.as_flattened(), &[0; 64]];
        Ok(Self { socket, umem, free, packet: parts.concat(), sources, sent: 0, dropped: 0 })
    }

    /// Sends a burst if one is due, when the link has taken so many packets in so much time. Returns how many more it took.
    pub fn keep_up(&mut self, time: Duration, taken: u32) -> u32 {
        if f64::from(taken) >= time.as_secs_f64() * f64::from(RATE) {
            return 0;
        }
        self.socket.transmitter.reap(|frame| self.free.push(frame));
        let count = BURST.min(self.free.len() as u32);
        for offset in self.free.drain(..count as usize) {
            let source = FIRST_SOURCE.to_bits() + self.sent % self.sources;
            self.packet[IP_SOURCE].copy_from_slice(&source.to_be_bytes());
            self.packet[IP_CHECKSUM].fill(0);
            let checksum = !sum(&self.packet[IP_HEADER]);
            self.packet[IP_CHECKSUM].copy_from_slice(&checksum.to_be_bytes());

            self.umem.memory().write_bytes(offset, &self.packet).expect("a packet lies within its frame");
            self.socket.transmitter.submit(&[Span { offset, len: self.packet.len() as u32 }]);
            self.sent += 1;
        }

        let dropped = self.socket.transmitter.kick();
        self.dropped += u64::from(dropped);
        count.saturating_sub(dropped)
    }

    /// How many packets of the flood the link has had no room for.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}
