//! The clients: loading and driving the XDP program in `reflector/`, which sends each reply back as a request.

#[expect(dead_code, reason = "the program works out the checksums")]
#[path = "../reflector/src/shared.rs"]
mod shared;

use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData};
use aya::programs::{Xdp, XdpMode};
use net64_testbed::{Host, Network};

pub use self::shared::SERVER_PORT;
use self::shared::{FIRST_CLIENT_PORT, Slot, ones_complement_add};

/// Built by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../reflector/reflector.o");

const UDP_HEADER_BYTES: u16 = 8;
/// A packet that has not come home after this long is lost. Were it only late, it would swell the next window.
const DRAIN_LIMIT: Duration = Duration::from_millis(500);

/// The reflector, on the client's end of a network until this is dropped.
pub struct Reflector {
    _program: Ebpf,
    slots: Array<MapData, u64>,
    /// Sends the first lap. The replies never reach it.
    socket: UdpSocket,
    payload: Vec<u8>,
}

impl Reflector {
    /// Attaches a reflector, stopped, for payloads of `size` bytes.
    pub fn attach(Network { server, client }: &Network, size: u16) -> Result<Self> {
        let mut program = attach(client, "reflect")?;
        let slots =
            program.take_map("SLOTS").context("the reflector has no map; run `cargo xtask ebpf`")?.try_into()?;
        let socket = client.namespace.run(|| UdpSocket::bind((client.ipv4, FIRST_CLIENT_PORT)))?;
        socket.connect((server.ipv4, SERVER_PORT))?;
        let payload: Vec<u8> = (0..size).map(|index| (index as u8).wrapping_mul(151) ^ 0x64).collect();
        let sum = sum_without_port(client.ipv4, server.ipv4, &payload);

        let mut reflector = Self { _program: program, slots, socket, payload };
        reflector.set(Slot::UdpLength, (UDP_HEADER_BYTES + size).into())?;
        reflector.set(Slot::SumWithoutPort, sum.into())?;
        Ok(reflector)
    }

    /// Sets `window` packets circulating, as `flows` clients in turn.
    pub fn start(&mut self, window: u16, flows: u16) -> Result<()> {
        self.set(Slot::Absorbed, 0)?;
        self.set(Slot::Flows, flows.into())?;
        for _ in 0..window {
            self.socket.send(&self.payload).context("cannot send to the server")?;
        }
        Ok(())
    }

    /// How many echoes have come back and gone round again, ever.
    pub fn reflected(&self) -> Result<u64> {
        self.get(Slot::Reflected)
    }

    /// Takes the window out of circulation, and returns how many of its packets were lost.
    pub fn stop(&mut self, window: u16) -> Result<u64> {
        self.set(Slot::Flows, 0)?;
        let start = Instant::now();
        while self.get(Slot::Absorbed)? < window.into() && start.elapsed() < DRAIN_LIMIT {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(u64::from(window).saturating_sub(self.get(Slot::Absorbed)?))
    }

    fn get(&self, slot: Slot) -> Result<u64> {
        self.slots.get(&(slot as u32), 0).context("cannot read the reflector's map")
    }

    fn set(&mut self, slot: Slot, value: u64) -> Result<()> {
        self.slots.set(slot as u32, value, 0).context("cannot write the reflector's map")
    }
}

/// Attaches a program that passes every packet to the kernel, until the result is dropped.
pub fn attach_pass(host: &Host) -> Result<Ebpf> {
    attach(host, "pass")
}

fn attach(host: &Host, name: &str) -> Result<Ebpf> {
    let attach_inside = || -> Result<Ebpf> {
        let mut object = Ebpf::load(OBJECT)?;
        let program: &mut Xdp =
            object.program_mut(name).context("it is missing; run `cargo xtask ebpf`")?.try_into()?;
        program.load()?;
        program.attach(&host.iface, XdpMode::Driver)?;
        Ok(object)
    };
    host.namespace.run(attach_inside).with_context(|| format!("cannot attach the XDP program `{name}`"))
}

/// The value of [`Slot::SumWithoutPort`].
fn sum_without_port(client: Ipv4Addr, server: Ipv4Addr, payload: &[u8]) -> u16 {
    let length = (UDP_HEADER_BYTES + payload.len() as u16).to_be_bytes();
    let pseudo_header = [&client.octets()[..], &server.octets(), &[0, libc::IPPROTO_UDP as u8], &length].concat();
    let covered = [&pseudo_header[..], &SERVER_PORT.to_be_bytes(), &length, payload].concat();
    let words = covered.chunks(2).map(|pair| u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]));
    words.fold(0, ones_complement_add)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use net64_testbed::privileged;

    use super::*;
    use crate::sys;

    /// A reflector, and a kernel socket as its server, which drops any request whose checksum is wrong.
    fn set_up(size: u16) -> (Network, Reflector, UdpSocket) {
        let network = Network::new(1).unwrap();
        let server = &network.server;
        server.namespace.run(|| sys::enable_gro(&server.iface)).unwrap();
        let socket = server.namespace.run(|| UdpSocket::bind((server.ipv4, SERVER_PORT))).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let reflector = Reflector::attach(&network, size).unwrap();
        (network, reflector, socket)
    }

    #[test]
    fn one_packet_visits_every_flow_with_a_checksum_that_the_kernel_accepts() {
        if !privileged("XDP on a veth pair") {
            return;
        }
        for size in [0, 63, 64, 1472] {
            let (_network, mut reflector, socket) = set_up(size);
            reflector.start(1, 1000).unwrap();
            let (mut buffer, mut clients) = ([0; 2048], HashSet::new());
            for _ in 0..1000 {
                let (length, client) = socket.recv_from(&mut buffer).unwrap();
                assert_eq!(buffer[..length], reflector.payload);
                socket.send_to(&buffer[..length], client).unwrap();
                clients.insert(client);
            }
            socket.recv(&mut buffer).unwrap();
            assert_eq!((clients.len(), reflector.reflected().unwrap()), (1000, 1000));
        }
    }

    #[test]
    fn a_packet_that_the_server_damages_is_lost() {
        if !privileged("XDP on a veth pair") {
            return;
        }
        let (_network, mut reflector, socket) = set_up(64);
        reflector.start(1, 1).unwrap();
        let mut buffer = [0; 64];
        let (_, client) = socket.recv_from(&mut buffer).unwrap();
        buffer[0] ^= 1;
        socket.send_to(&buffer, client).unwrap();
        // An intact packet follows it round, to show when the damaged one has had its chance.
        socket.send_to(&reflector.payload, client).unwrap();
        socket.recv(&mut buffer).unwrap();
        assert_eq!(buffer[..], reflector.payload);
        assert_eq!(reflector.stop(1).unwrap(), 1);
    }
}
