//! A single process on libxdp: the least work that any server on AF_XDP can do.
//!
//! It neither verifies nor computes a UDP checksum, keeps no session, applies no limit and looks up no route. Its echo
//! is the frame that it received with the addresses swapped, so it never touches the payload.

use std::convert::Infallible;

use anyhow::Result;
use libc::xdp_desc;
use rustix::event::{PollFd, PollFlags};

use super::xsk::{BATCH, FRAME_BYTES, Socket};
use super::{READY, SNAPSHOT_BYTES, Transport};
use crate::clients::sum;

/// The size of the rings of an echo server, which is libxdp's default.
const ECHO_ENTRIES: u32 = 2048;
/// The size of the rings of a game, which hold two ticks of a world.
const GAME_ENTRIES: u32 = 4096;

const IP_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;
/// The length of the Ethernet, IPv4 and UDP headers together.
const HEADER_BYTES: usize = IP_AT + IP_HEADER_BYTES + UDP_HEADER_BYTES;

// Offsets in a frame.
const MACS_AT: usize = 0;
const IP_AT: usize = 14;
const IP_LENGTH_AT: usize = 16;
const IP_CHECKSUM_AT: usize = 24;
const IP_ADDRESSES_AT: usize = 26;
const PORTS_AT: usize = 34;
const UDP_LENGTH_AT: usize = 38;
const UDP_CHECKSUM_AT: usize = 40;

pub fn echo(iface: &str) -> Result<Infallible> {
    let mut socket = Socket::open(iface, ECHO_ENTRIES)?;
    let mut packets = Vec::new();
    let mut frames = Vec::new();
    let mut in_flight = 0;
    println!("{READY}");
    loop {
        if socket.rx.pop(&mut packets) > 0 {
            for packet in &packets {
                swap_addresses(socket.bytes(packet.addr, packet.len as usize));
            }
            socket.tx.push(packets.iter().copied());
            in_flight += packets.len() as u32;
            socket.kick();
        } else {
            _ = rustix::event::poll(&mut [PollFd::new(&socket.fd, PollFlags::IN)], None);
        }
        if in_flight > 0 {
            in_flight -= socket.completion.pop(&mut frames);
            socket.fill.push(frames.iter().copied());
        }
    }
}

/// Swaps the MAC addresses, the IPv4 addresses and the ports, which leaves both checksums right.
fn swap_addresses(frame: &mut [u8]) {
    for (at, len) in [(MACS_AT, 6), (IP_ADDRESSES_AT, 4), (PORTS_AT, 2)] {
        let (source, destination) = frame[at..at + 2 * len].split_at_mut(len);
        source.swap_with_slice(destination);
    }
}

pub struct Server {
    socket: Socket,
    packets: Vec<xdp_desc>,
    /// Frames to send from, the most recently used last.
    free: Vec<u64>,
    completed: Vec<u64>,
}

impl Server {
    pub fn new(iface: &str) -> Result<Self> {
        let free = (GAME_ENTRIES..2 * GAME_ENTRIES).map(|frame| (frame * FRAME_BYTES).into()).collect();
        Ok(Self { socket: Socket::open(iface, GAME_ENTRIES)?, packets: Vec::new(), free, completed: Vec::new() })
    }
}

impl Transport for Server {
    /// The headers of the player's last packet.
    type Peer = [u8; HEADER_BYTES];

    fn drain(&mut self, mut each: impl FnMut(Self::Peer, &[u8])) -> Result<()> {
        while self.socket.rx.pop(&mut self.packets) > 0 {
            for packet in &self.packets {
                if let Some((headers, payload)) =
                    self.socket.bytes(packet.addr, packet.len as usize).split_first_chunk()
                {
                    each(*headers, payload);
                }
            }
            self.socket.fill.push(self.packets.iter().map(|packet| packet.addr));
        }
        Ok(())
    }

    fn send(&mut self, mut headers: Self::Peer, write: impl FnOnce(&mut [u8])) -> Result<()> {
        // A snapshot for which there is no frame shows as loss.
        let Some(addr) = self.free.pop() else { return self.flush() };
        swap_addresses(&mut headers);
        let set = |headers: &mut Self::Peer, at: usize, value: usize| {
            headers[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
        };
        set(&mut headers, IP_LENGTH_AT, IP_HEADER_BYTES + UDP_HEADER_BYTES + SNAPSHOT_BYTES);
        set(&mut headers, IP_CHECKSUM_AT, 0);
        set(&mut headers, UDP_LENGTH_AT, UDP_HEADER_BYTES + SNAPSHOT_BYTES);
        set(&mut headers, UDP_CHECKSUM_AT, 0);
        let checksum = !sum(&headers[IP_AT..IP_AT + IP_HEADER_BYTES]);
        set(&mut headers, IP_CHECKSUM_AT, checksum.into());

        let frame = self.socket.bytes(addr, HEADER_BYTES + SNAPSHOT_BYTES);
        frame[..HEADER_BYTES].copy_from_slice(&headers);
        write(&mut frame[HEADER_BYTES..]);
        self.packets.push(xdp_desc { addr, len: frame.len() as u32, options: 0 });
        if self.packets.len() == BATCH as usize { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        self.socket.tx.push(self.packets.drain(..));
        self.socket.kick();
        while self.socket.completion.pop(&mut self.completed) > 0 {
            self.free.append(&mut self.completed);
        }
        Ok(())
    }
}
