//! What a TX worker needs in order to make Ethernet frames.

use std::sync::Arc;

use crate::routes::Routes;
use crate::wire::Framer;

/// Our end of the Ethernet link, and the routes that lead out of it.
#[derive(Clone, Debug)]
pub struct Ethernet {
    pub(super) routes: Arc<Routes>,
    pub(super) framer: Framer,
}

impl Ethernet {
    /// Describes an interface with this hardware address.
    pub fn new(mac: [u8; 6], routes: Arc<Routes>) -> Self {
        Self { routes, framer: Framer::new(mac) }
    }

    /// Stands for no link at all. It has no routes, so everything leaves through kernel sockets.
    pub(super) fn none() -> Self {
        Self::new([0; 6], Arc::new(Routes::new(Vec::new())))
    }

    pub(super) fn has_routes(&self) -> bool {
        !self.routes.routes().is_empty()
    }

    /// Sets whether the UDP checksums of [long frames](net64_abi::packet::OFFLOAD_FROM_BYTES) are left to the NIC.
    pub fn offloading(mut self, offloads: bool) -> Self {
        self.framer.set_offloads(offloads);
        self
    }
}
