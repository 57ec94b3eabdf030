//! Sends the same crafted datagram to `net64 echo` and to a plain kernel socket beside it, and compares.

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use net64_e2e::{Client, TEST_TIMEOUT, TestRouter, drops};
use net64_router::status::Status;
use net64_testbed::{Network, Process};
use rustix::net::SendFlags;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::craft::Datagram;
use super::sys::packet_socket;

/// What becomes of a datagram at the router.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The datagram came by XDP, and was echoed.
    Steered,
    /// The datagram came by the companion socket, and was echoed.
    ByKernel,
    /// The datagram came by XDP, and was dropped for this reason.
    Dropped(&'static str),
    /// The datagram was left to the kernel, which did not deliver it.
    Unseen,
}

/// One flow to a router on XDP, and a plain socket to compare the router with.
pub struct Comparison {
    pub router: TestRouter,
    pub client: Client,
    /// Sends whole frames from the client's interface.
    wire: OwnedFd,
    /// A kernel socket on the server's address, at another port.
    plain_socket: Client,
    _echo: Process,
}

impl Comparison {
    pub fn new(router: TestRouter, ipv6: bool) -> Self {
        let _echo = router.echo("");
        let ip = router.server_ip(ipv6);
        let client = router.client_of((ip, router.port).into(), 0);
        let plain_socket = router.on_server(|| UdpSocket::bind((ip, router.port + 1))).unwrap();
        plain_socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        client.assert_echo(1);
        let wire = packet_socket(router.client_host());
        Self { router, client, wire, plain_socket: Client(plain_socket), _echo }
    }

    pub fn network(&self) -> &Network {
        self.router.network.as_ref().unwrap()
    }

    pub fn is_ipv6(&self) -> bool {
        self.client.address().is_ipv6()
    }

    /// Returns an ordinary datagram of the flow, with `change` applied.
    pub fn datagram(&self, change: impl FnOnce(&mut Datagram)) -> Datagram {
        let Network { server, client } = self.network();
        let mut datagram =
            Datagram::new(client.mac, self.client.address(), server.mac, self.client.0.peer_addr().unwrap());
        change(&mut datagram);
        datagram
    }

    /// Checks a datagram's outcome, and that a plain socket gets it if and only if the node does.
    #[track_caller]
    pub fn expect(&self, what: &str, outcome: Outcome, change: impl FnOnce(&mut Datagram)) {
        let datagram = self.datagram(change);
        let delivered = matches!(outcome, Outcome::Steered | Outcome::ByKernel).then(|| datagram.payload.clone());
        assert_eq!(self.plain_socket_gets(&datagram), delivered, "{what}, on a plain socket");
        self.expect_at_router(what, outcome, &datagram);
    }

    /// Sends a datagram to the plain socket, and returns what that receives of it.
    pub fn plain_socket_gets(&self, datagram: &Datagram) -> Option<Vec<u8>> {
        let mut datagrams = [datagram.clone(), self.datagram(|marker| marker.payload = b"marker".into())];
        for Datagram { destination, .. } in &mut datagrams {
            *destination = SocketAddr::new(destination.ip(), self.router.port + 1);
        }
        self.send(&datagrams);
        let first = self.plain_socket.recv();
        if first == b"marker" {
            return None;
        }
        assert_eq!(self.plain_socket.recv(), b"marker");
        Some(first)
    }

    /// Checks a datagram's outcome at the router alone.
    ///
    /// A marker follows the datagram by each way. Once both are back, the router has had all that it ever will.
    #[track_caller]
    pub fn expect_at_router(&self, what: &str, outcome: Outcome, datagram: &Datagram) {
        let what = format!("{what}, to {}", datagram.destination);
        let before = self.router.status();
        let by_xdp = self.datagram(|marker| marker.payload = b"marker by XDP".into());

        let by_kernel = self.datagram(|marker| {
            marker.payload = b"marker by kernel".into();
            marker.trailer_len = 1;
        });
        self.send(&[datagram.clone(), by_xdp.clone(), by_kernel.clone()]);

        let mut echoes = vec![by_xdp.payload, by_kernel.payload];
        let mut drops = nonzero_drops(&before);
        let mut xdp = before.packets.received_by.xdp + 1;
        let mut socket = before.packets.received_by.socket + 1;

        match outcome {
            Outcome::Steered | Outcome::Dropped(_) => xdp += 1,
            Outcome::ByKernel => socket += 1,
            Outcome::Unseen => {}
        }

        match outcome {
            Outcome::Steered | Outcome::ByKernel => echoes.push(datagram.payload.clone()),
            Outcome::Dropped(reason) => *drops.entry(reason).or_default() += 1,
            Outcome::Unseen => {}
        }

        while !echoes.is_empty() {
            let echo = self.client.recv();
            let Some(position) = echoes.iter().position(|payload| *payload == echo) else {
                panic!("{what}: an unexpected echo, {:?}", String::from_utf8_lossy(&echo));
            };
            echoes.remove(position);
        }

        let after = self.router.status();
        assert_eq!(received_by(&after), [xdp, socket], "{what}");
        assert_eq!(nonzero_drops(&after), drops, "{what}");
        assert_eq!(after.sessions.accepted + after.sessions.pending, 1, "{what}");
    }

    /// Sends from one core, because the kernel keeps frames in order only within a core's backlog.
    pub fn send(&self, datagrams: &[Datagram]) {
        self.network().client.namespace.run(|| {
            let mut core = CpuSet::new();
            core.set(sched_getcpu());
            sched_setaffinity(None, &core).unwrap();
            for frame in datagrams.iter().flat_map(Datagram::frames) {
                assert_eq!(rustix::net::send(&self.wire, &frame, SendFlags::empty()), Ok(frame.len()));
            }
        });
    }
}

/// Returns how many packets the router has received by XDP, and how many by socket.
pub fn received_by(status: &Status) -> [u64; 2] {
    [status.packets.received_by.xdp, status.packets.received_by.socket]
}

fn nonzero_drops(status: &Status) -> BTreeMap<&str, u64> {
    drops(status).into_iter().collect()
}
