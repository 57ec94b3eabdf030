//! The kinds of server, and the calls that a scenario can make on each.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use net64_e2e::guest;
use net64_router::status::{Backend, Status};

use super::kernel_socket::KernelSocket;
use super::node::Node;
use super::preloaded::Preloaded;
use super::router::Router;
use super::seen::Heard;
use super::{Lab, PORT};

/// These keep a router small, since dozens run at once.
const SIZES: &str = "--max-nodes 1 --node-frames 1024 --max-sessions 2048 --tx-worker inline";

/// What serves the port in one run of a scenario.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A wildcard kernel socket, which gives the right result.
    Kernel,
    /// A node on native XDP.
    Xdp,
    /// A node on generic XDP.
    XdpGeneric,
    /// A node on the io_uring backend.
    IoUring,
    /// A node on the socket backend.
    Socket,
    /// The kernel socket's server, under the preload library and on native XDP.
    Preloaded,
}

impl Kind {
    /// Returns the kinds to compare, with the kernel socket first. A guest is slow, and is there for its NIC's driver.
    pub(super) fn all() -> &'static [Self] {
        if guest::is_guest() {
            &[Self::Kernel, Self::Xdp]
        } else {
            &[Self::Kernel, Self::Xdp, Self::XdpGeneric, Self::IoUring, Self::Socket, Self::Preloaded]
        }
    }

    /// Returns whether flows can leave the kernel's path for XDP.
    pub fn has_fast_path(self) -> bool {
        matches!(self, Self::Xdp | Self::XdpGeneric | Self::Preloaded)
    }

    pub fn is_on_native_xdp(self) -> bool {
        matches!(self, Self::Xdp | Self::Preloaded)
    }

    /// Starts a server of this kind. `flags` are for its router, if it has one.
    pub(super) fn start(self, lab: &Lab, flags: &str) -> Box<dyn Endpoint> {
        match Router::start(lab, &format!("{SIZES} {flags}")) {
            Some(router) if self == Self::Preloaded => Box::new(Preloaded::start(lab, router)),
            Some(router) => Box::new(Node::attach(router)),
            None => {
                let address = (lab.wildcard(), PORT);
                Box::new(KernelSocket::new(lab.server().namespace.run(|| UdpSocket::bind(address)).unwrap()))
            }
        }
    }

    /// Returns the backend that the router must have, if there is a router.
    pub(super) fn backend(self, lab: &Lab) -> Option<String> {
        let backend = match self {
            Self::Kernel => return None,
            // A bridge has no native mode.
            Self::Xdp | Self::Preloaded if lab.iface().starts_with("bridge") => Backend::XdpGeneric.to_string(),
            Self::Xdp if guest::is_guest() => guest::backend(),
            Self::Xdp | Self::Preloaded => Backend::XdpCopy.to_string(),
            Self::XdpGeneric => Backend::XdpGeneric.to_string(),
            Self::IoUring => Backend::IoUring.to_string(),
            Self::Socket => Backend::Socket.to_string(),
        };
        Some(backend)
    }
}

/// The server's end of the port. A send may fail or be lost, and only the client's side shows that.
pub trait Endpoint {
    /// Waits for at most `timeout` for the next datagram.
    fn recv(&mut self, timeout: Duration) -> Option<Heard>;

    /// Sends a datagram to the source of `request`, from the address to which that was sent.
    fn reply(&mut self, request: &Heard, payload: &[u8], tos: u8);

    /// Sends a datagram to an address that need not have sent any.
    fn send_to(&mut self, peer: SocketAddr, payload: &[u8]);

    /// Returns whether a datagram waits on a way that no marker takes.
    fn has_bypassed_datagram(&mut self) -> bool {
        false
    }

    /// Returns the router's status, if there is a router.
    fn status(&self) -> Option<Status>;

    /// Does something while the router, if there is one, stands still.
    fn while_frozen(&self, action: &mut dyn FnMut()) {
        action();
    }
}
