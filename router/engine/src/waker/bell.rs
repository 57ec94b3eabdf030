//! Something to wait on in `poll`, which another thread or process can make readable.

use std::io;

/// An eventfd.
#[cfg(target_os = "linux")]
pub struct Bell(std::os::fd::OwnedFd);

/// A loopback socket that is connected to itself, which is the one thing that every system can poll.
#[cfg(not(target_os = "linux"))]
pub struct Bell(std::net::UdpSocket);

#[cfg(target_os = "linux")]
impl Bell {
    /// Makes a bell that is not readable.
    pub fn new() -> io::Result<Self> {
        use rustix::event::EventfdFlags;
        Ok(Self(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Takes an eventfd that another process has made.
    pub fn from_eventfd(eventfd: std::os::fd::OwnedFd) -> Self {
        Self(eventfd)
    }

    /// Makes the bell readable. That fails only if it has long been so.
    #[inline]
    pub fn ring(&self) {
        _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Makes the bell unreadable.
    #[inline]
    pub fn silence(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// What to poll.
    #[inline]
    pub fn source(&self) -> &std::os::fd::OwnedFd {
        &self.0
    }
}

#[cfg(not(target_os = "linux"))]
impl Bell {
    /// Makes a bell that is not readable.
    pub fn new() -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true)?;
        Ok(Self(socket))
    }

    /// Makes the bell readable. That fails only if it has long been so.
    pub fn ring(&self) {
        _ = self.0.send(&[1]);
    }

    /// Makes the bell unreadable.
    pub fn silence(&self) {
        while self.0.recv(&mut [0]).is_ok() {}
    }

    /// What to poll.
    pub fn source(&self) -> &std::net::UdpSocket {
        &self.0
    }
}
