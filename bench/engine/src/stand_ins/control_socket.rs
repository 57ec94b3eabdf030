//! The control socket, by which the SDK attaches as it does to any router.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_abi::control::{Header, MAX_MESSAGE_BYTES, Welcome};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SocketFlags, SocketType};
use tempfile::TempDir;

const ATTACH_TIMEOUT: Duration = Duration::from_secs(20);

pub struct ControlSocket {
    folder: TempDir,
    listener: OwnedFd,
}

impl ControlSocket {
    pub fn open() -> Result<Self> {
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let control = Self { folder: TempDir::new()?, listener };
        sockopt::set_socket_timeout(&control.listener, Timeout::Recv, Some(ATTACH_TIMEOUT))?;
        net::bind(&control.listener, &net::SocketAddrUnix::new(control.path())?)?;
        net::listen(&control.listener, 1)?;
        Ok(control)
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    /// Answers the next node, whatever it asks for. It stays attached for as long as the connection is kept.
    pub(super) fn welcome(&self, welcome: &Welcome, descriptors: [BorrowedFd<'_>; 7]) -> Result<OwnedFd> {
        let connection = net::accept_with(&self.listener, SocketFlags::CLOEXEC).context("no node came")?;
        rustix::io::read(&connection, &mut [0; MAX_MESSAGE_BYTES])?;
        let message = [bytemuck::bytes_of(&Header::new(Header::WELCOME)), bytemuck::bytes_of(welcome)].concat();
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(7))];
        let mut rights = SendAncillaryBuffer::new(&mut room);
        ensure!(rights.push(SendAncillaryMessage::ScmRights(&descriptors)), "the descriptors do not fit");
        net::sendmsg(&connection, &[IoSlice::new(&message)], &mut rights, net::SendFlags::NOSIGNAL)?;
        Ok(connection)
    }
}
