//! A node's descriptor, registered with the runtime.

use std::io;
use std::task::{Context, Poll};

use tokio::io::Interest;

#[derive(Debug)]
pub(crate) struct Readiness(
    #[cfg(unix)] tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>,
    #[cfg(windows)] tokio::net::UdpSocket,
);

#[cfg(unix)]
impl Readiness {
    #[allow(unsafe_code)]
    pub(crate) fn new(descriptor: std::os::fd::OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` is open and stays the same, and nothing here asks the `AsyncFd` for a mutable reference to it.
        Ok(Self(unsafe { tokio::io::unix::AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?))
    }

    pub(crate) fn poll(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_read_ready(context).map_ok(drop)
    }

    /// Makes a call if the descriptor is readable. If it fails with `WouldBlock`, the descriptor no longer counts as that.
    pub(crate) fn try_io<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.0.try_io(Interest::READABLE, |_| call())
    }

    /// Repeats a call whenever the descriptor is readable, until it does not fail with `WouldBlock`.
    pub(crate) async fn async_io<T>(&self, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, |_| call()).await
    }
}

#[cfg(windows)]
impl Readiness {
    pub(crate) fn new(descriptor: std::os::windows::io::OwnedSocket) -> io::Result<Self> {
        tokio::net::UdpSocket::from_std(descriptor.into()).map(Self)
    }

    pub(crate) fn poll(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_recv_ready(context)
    }

    pub(crate) fn try_io<T>(&self, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.0.try_io(Interest::READABLE, call)
    }

    pub(crate) async fn async_io<T>(&self, call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.0.async_io(Interest::READABLE, call).await
    }
}
