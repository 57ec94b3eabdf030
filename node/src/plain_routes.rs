//! Stands in for the check of routes on systems other than Linux, where only the router finds out that a send must fail.

use std::net::SocketAddr;

use net64_abi::routing::Routing;

use crate::SendError;

pub(crate) struct Routes;

impl Routes {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn check_route(&self, _: Routing, _: SocketAddr) -> Result<(), SendError> {
        Ok(())
    }

    pub(crate) fn check_fits(&mut self, _: Routing, _: SocketAddr, _: usize) -> Result<(), SendError> {
        Ok(())
    }
}
