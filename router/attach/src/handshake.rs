//! The router's side of [`net64_abi::control`].

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use bytemuck::bytes_of;
use net64_abi::control::{Header, Hello, MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, VERSION, Welcome, read_prefix};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::clock::{clock, clock_origin};

/// A node's [`Hello`], checked.
#[derive(Debug)]
pub struct NodeRequest {
    /// Whether it would share its port.
    pub pool: bool,
    /// Zero leaves the choice to the router.
    pub port: u16,
    /// Safe to print.
    pub name: String,
    /// As it was given, unless the node is unlisted.
    pub listed_name: Option<String>,
    /// Whether it wants no new sessions.
    pub draining: bool,
    /// Zeros, or the secret by which an earlier router knew this node.
    pub ticket: [u8; 16],
}

/// `None` if the caller hung up without a word.
pub fn read_request(socket: BorrowedFd<'_>) -> Result<Option<NodeRequest>> {
    let mut message = [0; MAX_MESSAGE_BYTES];
    match rustix::net::recv(socket, &mut message, RecvFlags::DONTWAIT) {
        Ok((0, _)) | Err(_) => Ok(None),
        Ok((len, _)) => parse_node_request(&message[..len]).map(Some),
    }
}

/// Reads the first message of a caller at the nodes' socket.
pub fn parse_node_request(message: &[u8]) -> Result<NodeRequest> {
    let (Header { version, kind, .. }, body) = Header::split(message).context("that is not the Net64 node protocol")?;
    ensure!(
        (1..=VERSION).contains(&version),
        "the node speaks version {version} of the protocol, and the router version {VERSION}: upgrade the router"
    );
    let hello: Hello = read_prefix(body).filter(|_| kind == Header::HELLO).context("the first message is no hello")?;
    ensure!(matches!(hello.claim, Hello::POOL | Hello::OWN), "the claim {} is unknown", hello.claim);
    let name = String::from_utf8_lossy(hello.name.split(|&byte| byte == 0).next().unwrap_or_default());
    let Hello { port, ticket, flags, .. } = hello;
    let listed_name = (flags & Hello::UNLISTED == 0).then(|| name.to_string());
    Ok(NodeRequest {
        pool: hello.claim == Hello::POOL,
        port,
        name: name.escape_debug().to_string(),
        listed_name,
        draining: flags & Hello::DRAINING != 0,
        ticket,
    })
}

/// Fills in the clocks, and sends it.
pub fn welcome(socket: BorrowedFd<'_>, welcome: Welcome, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let welcome = Welcome { clock: clock(), clock_origin: clock_origin(), ..welcome };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ensure!(ancillary.push(SendAncillaryMessage::ScmRights(descriptors)), "there are too many lanes");
    let header = Header::new(Header::WELCOME);
    let parts = [bytes_of(&header), bytes_of(&welcome)].map(IoSlice::new);
    rustix::net::sendmsg(socket, &parts, &mut ancillary, SendFlags::NOSIGNAL).context("cannot answer the node")?;
    Ok(())
}

/// Tells a node why it is not served, if it is still listening.
pub fn refuse(socket: BorrowedFd<'_>, reason: &str) {
    let reason = &reason[..reason.floor_char_boundary(MAX_MESSAGE_BYTES - size_of::<Header>())];
    let message = [bytes_of(&Header::new(Header::REFUSAL)), reason.as_bytes()].concat();
    _ = rustix::net::send(socket, &message, SendFlags::NOSIGNAL);
}
