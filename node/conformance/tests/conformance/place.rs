//! Where a node runs, and its clients on the loopback interface.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use net64_node::{Builder, Node};

pub const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Place {
    /// Two ports that a node may have.
    pub ports: [u16; 2],
    node: Builder,
    /// The router, if there is one, which ends with the test.
    _router: Option<Box<dyn std::any::Any>>,
}

impl Place {
    pub fn standalone() -> Self {
        Self { ports: [free_udp_port(), free_udp_port()], node: Node::builder().standalone(), _router: None }
    }

    #[cfg(target_os = "linux")]
    pub fn behind_a_router() -> Self {
        let other_port = free_udp_port();
        let router = net64_e2e::TestRouter::start(net64_e2e::Setup::Socket, &format!("--port {other_port}"));
        Self { ports: [router.port, other_port], node: router.node(), _router: Some(Box::new(router)) }
    }

    /// Returns a builder that has no port yet.
    pub fn builder(&self) -> Builder {
        self.node.clone()
    }

    /// Returns a builder for the owner of the first port.
    pub fn node(&self) -> Builder {
        self.builder().port(self.ports[0])
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.ports[0]).into()
    }

    pub fn client(&self) -> UdpSocket {
        client_of(self.address())
    }
}

#[cfg(target_os = "linux")]
use net64_testbed::free_udp_port;

/// Returns a port below those that the system gives to clients, which no other test of this process gets.
#[cfg(not(target_os = "linux"))]
fn free_udp_port() -> u16 {
    use std::sync::atomic::{AtomicU16, Ordering};
    static NEXT: AtomicU16 = AtomicU16::new(21_000);
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|&port| UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).is_ok()).unwrap()
}

pub fn bind(ip: impl Into<IpAddr>) -> UdpSocket {
    let socket = UdpSocket::bind((ip.into(), 0)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

pub fn client_of(server: SocketAddr) -> UdpSocket {
    let socket = bind(server.ip());
    socket.connect(server).unwrap();
    socket
}

#[track_caller]
pub fn recv_from(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = vec![0; 1 << 16];
    let (len, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..len].to_vec(), from)
}

#[track_caller]
pub fn recv(socket: &UdpSocket) -> Vec<u8> {
    recv_from(socket).0
}

/// Calls `poll` until it returns something.
#[track_caller]
pub fn until<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
