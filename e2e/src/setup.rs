//! The backends and thread layouts that a router is tested on.

use net64_router::status::Backend;
use net64_testbed::{Network, privileged};

use crate::run_on;

/// Makes a module of tests from a function of a [`Setup`], with one test for each setup that is listed.
///
/// For example, `on_setups!(it_echoes: xdp Xdp, socket Socket)` makes `it_echoes::xdp` and `it_echoes::socket`.
#[macro_export]
macro_rules! on_setups {
    ($test:ident: $($name:ident $setup:ident),* $(,)?) => {
        mod $test {$(
            #[test]
            fn $name() {
                if $crate::Setup::$setup.can_run() {
                    super::$test($crate::Setup::$setup);
                }
            }
        )*}
    };
}

/// Runs each of these functions of a [`Setup`] as a test on every setup.
#[macro_export]
macro_rules! on_every_setup {
    ($($test:ident),* $(,)?) => {$(
        $crate::on_setups!($test:
            xdp Xdp, xdp_threads XdpThreads, xdp_generic XdpGeneric, xdp_jumbo XdpJumbo,
            io_uring IoUring, io_uring_threads IoUringThreads,
            socket Socket, socket_threads SocketThreads,
        );
    )*};
}

/// Runs each of these functions of a [`Setup`] as a test on one setup of each backend. It is for tests that take a
/// while.
#[macro_export]
macro_rules! on_every_backend {
    ($($test:ident),* $(,)?) => {$(
        $crate::on_setups!($test: xdp XdpThreads, io_uring IoUring, socket Socket);
    )*};
}

/// A backend and a layout of threads. XDP setups run on a veth pair, and the others on loopback with no privileges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// Native XDP with one queue and one thread.
    Xdp,
    /// Native XDP with four queues, two loops, and TX workers on threads of their own.
    XdpThreads,
    /// Generic XDP: the server has fewer queues than the client, so veth refuses native mode. The client finishes its
    /// checksums.
    XdpGeneric,
    /// Native XDP on an MTU of 9,000 bytes, at which veth takes only a frags-aware program.
    XdpJumbo,
    /// io_uring with one thread.
    IoUring,
    /// io_uring with two loops, and TX workers on threads of their own.
    IoUringThreads,
    /// Kernel sockets with one thread.
    Socket,
    /// Kernel sockets with two loops, and TX workers on threads of their own.
    SocketThreads,
}

impl Setup {
    /// Returns whether this process has the privileges for the setup. If not, the test is reported as skipped.
    pub fn can_run(self) -> bool {
        !self.is_xdp() || privileged("XDP on a veth pair")
    }

    /// Returns a router's flags for this setup, followed by `others`.
    pub fn flags(self, others: &str) -> String {
        let backend = if self.is_xdp() { "xdp --iface server0".to_owned() } else { self.backend().to_string() };
        let threads = match self {
            Self::XdpThreads | Self::IoUringThreads | Self::SocketThreads => "--loops 2 --tx-worker thread",
            _ => "--loops 1 --tx-worker inline",
        };
        format!("--backend {backend} {threads} {others}")
    }

    /// Returns whether the setup uses XDP, in either mode.
    pub fn is_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpThreads | Self::XdpGeneric | Self::XdpJumbo)
    }

    /// Returns the backend that the router must report.
    pub fn backend(self) -> Backend {
        match self {
            Self::Xdp | Self::XdpThreads | Self::XdpJumbo => Backend::XdpCopy,
            Self::XdpGeneric => Backend::XdpGeneric,
            Self::IoUring | Self::IoUringThreads => Backend::IoUring,
            Self::Socket | Self::SocketThreads => Backend::Socket,
        }
    }

    /// Makes the setup's veth pair, or returns `None` if it runs on loopback.
    pub fn network(self) -> Option<Network> {
        if !self.is_xdp() {
            return None;
        }
        let queues = match self {
            Self::XdpThreads => 4,
            Self::XdpGeneric => 2,
            _ => 1,
        };
        let network = Network::new(queues).unwrap();

        if self == Self::XdpGeneric {
            run_on(&network.server, "ethtool -L server0 rx 1 tx 1");
            run_on(&network.client, "ethtool -K client0 tx off");
        }
        if self == Self::XdpJumbo {
            run_on(&network.server, "ip link set server0 mtu 9000");
            run_on(&network.client, "ip link set client0 mtu 9000");
        }
        Some(network)
    }
}
