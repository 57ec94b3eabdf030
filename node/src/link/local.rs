//! The link to a router inside the node's own process: a standalone one, or the test kit's.

use std::io::ErrorKind;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use net64_engine::Ownership;
use net64_local::{Attached, Request, Seat, SharedRouter, Standalone};

use super::{Grant, Link};
use crate::{Error, areas};

#[derive(Clone)]
struct LocalLink {
    router: SharedRouter,
    seat: Seat,
    /// Without this, the router runs only when its test has it.
    standalone: Option<Arc<Standalone>>,
}

// No call into the router runs code of the node's, so no panic of the node's can leave it half changed.
impl UnwindSafe for LocalLink {}
impl RefUnwindSafe for LocalLink {}

/// Attaches a node to the router of a test.
pub(crate) fn attach(router: SharedRouter, request: Request) -> Result<Grant, Error> {
    let (seat, attached) = router.lock().attach(request).map_err(Error::Refused)?;
    Ok(LocalLink { router, seat, standalone: None }.grant(attached))
}

/// Starts a router for this node alone, on ordinary sockets.
pub(crate) fn attach_standalone(mut request: Request) -> Result<Grant, Error> {
    let mut standalone = Standalone::start(&mut request).map_err(|cause| {
        let action = match cause.kind() {
            ErrorKind::AddrInUse => "bind a port (only nodes that have a router can share one, or take one over)",
            _ => "serve without a router",
        };
        Error::system(action)(cause)
    })?;
    let router = standalone.router().clone();
    let (seat, attached) = router.lock().attach(request).map_err(Error::Refused)?;
    standalone.serve().map_err(Error::system("start a thread"))?;
    Ok(LocalLink { router, seat, standalone: Some(Arc::new(standalone)) }.grant(attached))
}

impl LocalLink {
    fn grant(self, Attached { welcome, lanes, frames, send_area, join_area, bell }: Attached) -> Grant {
        let (receive_area, send_area) = areas::within(frames, send_area, join_area);
        Grant {
            welcome,
            receive_area,
            send_area,
            segment: lanes,
            node_bell: bell,
            clock_shift: 0,
            link: Box::new(self),
        }
    }
}

impl Link for LocalLink {
    fn ring(&self, _: usize) {
        if let Some(standalone) = &self.standalone {
            standalone.send();
        }
    }

    fn check(&self) -> Result<Option<Grant>, Error> {
        if self.has_ended() {
            return Err(Error::Protocol("memory"));
        }
        let next = self.router.lock().welcome(&self.seat);
        Ok(next.map(|attached| self.clone().grant(attached)))
    }

    fn has_ended(&self) -> bool {
        self.router.lock().is_corrupt(&self.seat)
    }

    fn request(&self, kind: u16, key: &str) {
        self.router.lock().request(&self.seat, kind, key);
    }

    fn take_notices(&self) -> Vec<Ownership> {
        self.router.lock().take_notices(&self.seat)
    }

    fn is_held_back(&self) -> bool {
        self.router.lock().is_held_back(&self.seat)
    }
}
