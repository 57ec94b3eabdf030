//! `/metrics`, `/live` and `/ready`.
//!
//! They have a thread of their own, with no capabilities. It asks the control thread for the status at most a few times
//! a second, however often it is asked itself, so no caller can make more work than that for the packet path.

mod http;
mod listener;
mod metrics;
mod pages;

use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
pub(crate) use listener::listen_for_http;
use pages::{Pages, StatusRequest};
use rustix::thread::CapabilitySet;

use crate::privileges;
use crate::protocol::status::Status;
use crate::threads::Bell;

/// The control thread's handle on the HTTP thread. Dropping it ends that thread.
pub(crate) struct MetricsServer {
    address: SocketAddr,
    requests: Receiver<StatusRequest>,
    /// The HTTP thread stops when this closes.
    _stop_on_drop: UnixStream,
}

impl MetricsServer {
    /// Starts the HTTP thread, which rings `bell` when it wants an [`answer`](Self::answer).
    pub(crate) fn start(listener: &TcpListener, bell: Arc<Bell>) -> Result<Self> {
        let address = listener.local_addr()?;
        let listener = listener.try_clone()?;
        let (request_sender, requests) = mpsc::channel();
        let (stop_on_drop, stop) = UnixStream::pair()?;

        let mut pages = Pages::new(request_sender, bell);
        let run = move || {
            if privileges::keep_only(CapabilitySet::empty()).is_ok() {
                http::serve(&listener, &stop, |target| pages.get(target));
            }
        };
        std::thread::Builder::new().name("net64-http".to_owned()).spawn(run).context("cannot start a thread")?;
        Ok(Self { address, requests, _stop_on_drop: stop_on_drop })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Gives the HTTP thread the status, if it has asked for it.
    pub(crate) fn answer(&self, status: impl Fn() -> Status) {
        for reply in self.requests.try_iter() {
            // The HTTP thread may have given up waiting.
            _ = reply.send(status());
        }
    }
}
