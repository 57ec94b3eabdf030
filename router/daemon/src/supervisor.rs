//! Whoever runs a router, and tells it to stop or to reload.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;

use crate::config::Config;

/// What a router can be told to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// End, and close every session.
    Stop,
    /// End, and leave the nodes and the sessions to the next router.
    Suspend,
    /// Call [`Supervisor::reload`].
    Reload,
}

/// The source of a router's signals and settings. Its descriptor is readable when it may have signals.
pub trait Supervisor: AsFd {
    /// Returns the signals that have come since the last call.
    fn signals(&mut self) -> Vec<Signal>;

    /// Reads the settings again, and has the router `apply` those that can change. After an error, none has changed.
    fn reload(&mut self, apply: &mut dyn FnMut(Config) -> Result<()>) -> Result<()>;
}

/// A stream stops the router when its peer closes.
impl Supervisor for UnixStream {
    fn signals(&mut self) -> Vec<Signal> {
        vec![Signal::Stop]
    }

    fn reload(&mut self, _: &mut dyn FnMut(Config) -> Result<()>) -> Result<()> {
        Ok(())
    }
}
