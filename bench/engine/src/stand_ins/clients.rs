//! Clients' packets, and what the replies must be. Both are built by etherparse, which shares no code with the engine.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};
use etherparse::{Ipv4Header, PacketBuilder};
use net64_abi::packet::Flow;

use super::{GATEWAY_MAC, PORT, SERVER_MAC};

const ETHERNET_BYTES: usize = 14;

/// The version of IP.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4,
    V6,
}

/// Clients that all send the same payload, each from an address of its own.
pub struct Clients {
    server: SocketAddr,
    addresses: Vec<SocketAddr>,
    /// Every client's headers, one after another.
    headers: Vec<u8>,
    header_len: usize,
    payload: Vec<u8>,
    random: fastrand::Rng,
}

impl Clients {
    pub fn new(count: usize, family: Family, payload_len: usize) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let payload: Vec<u8> = (0..payload_len).map(|_| random.u8(..)).collect();
        let address = |host: u32, port: u16| match family {
            Family::V4 => SocketAddr::from((Ipv4Addr::from_bits(10 << 24 | host), port)),
            Family::V6 => SocketAddr::from((Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(host)), port)),
        };
        let server = address(1, PORT);
        let addresses: Vec<_> = (2..).take(count).map(|host| address(host, random.u16(1024..))).collect();
        let mut headers = Vec::new();
        for &client in &addresses {
            let frame = frame(Endpoint::client(client), Endpoint::server(server), &payload)?;
            headers.extend_from_slice(&frame[..frame.len() - payload_len]);
        }
        Ok(Self { server, addresses, header_len: headers.len() / count, headers, payload, random })
    }

    pub fn count(&self) -> usize {
        self.addresses.len()
    }

    /// Draws a client at random, so that there is no order for a cache or a branch predictor to learn.
    pub fn draw(&mut self) -> usize {
        self.random.usize(..self.addresses.len())
    }

    pub fn flow(&self, client: usize) -> Flow {
        Flow::new(self.addresses[client], self.server)
    }

    pub fn headers(&self, client: usize) -> &[u8] {
        &self.headers[client * self.header_len..][..self.header_len]
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Fails unless every byte of `reply` is that of a frame that carries `payload` to the client.
    pub fn check_reply(&self, client: usize, reply: &[u8], payload: &[u8]) -> Result<()> {
        let mut expected = frame(Endpoint::server(self.server), Endpoint::client(self.addresses[client]), payload)?;
        if self.server.is_ipv4() {
            // The sender is free to choose these two.
            let (theirs, _) = Ipv4Header::from_slice(reply.get(ETHERNET_BYTES..).context("a reply is too short")?)?;
            let (mut ours, _) = Ipv4Header::from_slice(&expected[ETHERNET_BYTES..])?;
            ours.identification = theirs.identification;
            ours.dont_fragment = theirs.dont_fragment;
            ours.write(&mut &mut expected[ETHERNET_BYTES..])?;
        }
        ensure!(reply == expected, "a reply is {reply:02x?}, and should be {expected:02x?}");
        Ok(())
    }
}

/// The source or the destination of a frame.
struct Endpoint {
    mac: [u8; 6],
    address: SocketAddr,
}

impl Endpoint {
    fn client(address: SocketAddr) -> Self {
        Self { mac: GATEWAY_MAC, address }
    }

    fn server(address: SocketAddr) -> Self {
        Self { mac: SERVER_MAC, address }
    }
}

fn frame(from: Endpoint, to: Endpoint, payload: &[u8]) -> Result<Vec<u8>> {
    let link = PacketBuilder::ethernet2(from.mac, to.mac);
    let network = match (from.address, to.address) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => link.ipv4(from.ip().octets(), to.ip().octets(), 64),
        (SocketAddr::V6(from), SocketAddr::V6(to)) => link.ipv6(from.ip().octets(), to.ip().octets(), 64),
        _ => bail!("a packet cannot mix families"),
    };
    let mut bytes = Vec::new();
    network.udp(from.address.port(), to.address.port()).write(&mut bytes, payload)?;
    Ok(bytes)
}
