//! The router's side of [`net64_abi::control`].

use std::cmp::Ordering;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::bytes_of;
use net64_abi::address::Address;
use net64_abi::control::{Header, Hello, MAX_DESCRIPTORS, MAX_MESSAGE_BYTES, VERSION, Welcome, read_prefix};
use net64_abi::keys;
use net64_abi::preload::{self, Binding, MAX_BINDINGS, Served};
use net64_abi::record::MessageHeader;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::clock::{clock, clock_origin};

/// What a [`Hello`] asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// To share a port with other nodes.
    Pool,
    /// To have a port alone.
    Own,
    /// To attach as a [preloaded](preload) node.
    Preloaded,
    /// To change a preloaded node's bindings.
    Rebind,
    /// Only to hear whether some bindings could be had.
    Ask,
}

/// A node's [`Hello`], checked.
#[derive(Clone, Debug)]
pub struct NodeRequest {
    /// What the node asks for.
    pub claim: Claim,
    /// The sockets of a preloaded node, which has at least one. Any other node has none.
    pub bindings: Vec<Binding>,
    /// The port that the node asks for. Zero leaves the choice to the router.
    pub port: u16,
    /// The further ports that the node wants, in the same way as the first.
    pub other_ports: Vec<u16>,
    /// The node's name, escaped so that it is safe to print.
    pub name: String,
    /// The name as it was given, unless the node is unlisted.
    pub listed_name: Option<String>,
    /// Whether the node wants no new sessions.
    pub draining: bool,
    /// Whether the node is to take over from an earlier build.
    pub takes_over: bool,
    /// Whether the clients of the node's first port must return a cookie.
    pub wants_cookies: bool,
    /// Whether the node's replies are to keep its sessions open.
    pub keeps_while_sending: bool,
    /// Whether the node is only for trying Net64 out.
    pub is_trial: bool,
    /// Whether the node must stay out of a pool that serves a game.
    pub only_with_trials: bool,
    /// Zeros, or the secret by which an earlier router knew this node.
    pub ticket: [u8; 16],
}

/// Reads a caller's hello, or returns `None` if the caller hung up without sending one.
pub fn read_request(socket: BorrowedFd<'_>) -> Result<Option<NodeRequest>> {
    read_message(socket, &mut [0; MAX_MESSAGE_BYTES])?.map(parse_node_request).transpose()
}

/// Reads a node's next message into `buffer`, if one has come.
pub fn read_message<'b>(socket: BorrowedFd<'_>, buffer: &'b mut [u8; MAX_MESSAGE_BYTES]) -> Result<Option<&'b [u8]>> {
    // Reading a message closes the descriptors that came with it, which can block. Peeking leaves them in the socket.
    let no_room = &mut RecvAncillaryBuffer::default();
    let Ok(peeked) = rustix::net::recvmsg(socket, &mut [], no_room, RecvFlags::DONTWAIT | RecvFlags::PEEK) else {
        return Ok(None);
    };
    ensure!(!peeked.flags.contains(ReturnFlags::CTRUNC), "a node's message must carry no descriptors");

    match rustix::net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT) {
        Ok((0, _)) | Err(_) => Ok(None),
        Ok((len, _)) => Ok(Some(&buffer[..len])),
    }
}

/// Parses the first message of a caller at the nodes' socket.
pub fn parse_node_request(message: &[u8]) -> Result<NodeRequest> {
    let (Header { version, kind, .. }, body) = Header::split(message).context("that is not the Net64 node protocol")?;
    check_version(version)?;
    let hello: Hello = read_prefix(body).filter(|_| kind == Header::HELLO).context("the first message is no hello")?;
    let claim = match hello.claim {
        Hello::POOL => Claim::Pool,
        Hello::OWN => Claim::Own,
        preload::ATTACH => Claim::Preloaded,
        preload::REBIND => Claim::Rebind,
        preload::ASK => Claim::Ask,
        unknown => bail!("the claim {unknown} is unknown"),
    };
    let rest = &body[size_of::<Hello>()..];
    let (other_ports, bindings) = match claim {
        Claim::Pool | Claim::Own => (parse_ports(hello.port, rest)?, Vec::new()),
        Claim::Preloaded | Claim::Rebind | Claim::Ask => (Vec::new(), parse_bindings(rest)?),
    };

    let unpadded_name = hello.name.split(|&byte| byte == 0).next().unwrap_or_default();
    let name = String::from_utf8_lossy(unpadded_name);
    let Hello { port, ticket, flags, .. } = hello;
    let listed_name = (flags & Hello::UNLISTED == 0).then(|| name.to_string());
    Ok(NodeRequest {
        claim,
        bindings,
        port,
        other_ports,
        name: name.escape_debug().to_string(),
        listed_name,
        draining: flags & Hello::DRAINING != 0,
        takes_over: flags & Hello::TAKEOVER != 0,
        wants_cookies: flags & Hello::COOKIES != 0,
        keeps_while_sending: flags & Hello::KEEP_WHILE_SENDING != 0,
        is_trial: flags & Hello::TRIAL != 0,
        only_with_trials: flags & Hello::ONLY_WITH_TRIALS != 0,
        ticket,
    })
}

fn parse_ports(first: u16, bytes: &[u8]) -> Result<Vec<u16>> {
    let ports: Vec<u16> = bytes.chunks_exact(size_of::<u16>()).map(bytemuck::pod_read_unaligned).collect();
    let is_new = |(position, port): (usize, &u16)| ![0, first].contains(port) && !ports[..position].contains(port);
    ensure!(
        ports.len() < Hello::MAX_PORTS && ports.iter().enumerate().all(is_new),
        "a node can have up to {} different ports",
        Hello::MAX_PORTS
    );
    Ok(ports)
}

fn parse_bindings(bytes: &[u8]) -> Result<Vec<Binding>> {
    let bindings: Vec<Binding> = bytes.chunks_exact(size_of::<Binding>()).map(bytemuck::pod_read_unaligned).collect();
    ensure!(
        (1..=MAX_BINDINGS).contains(&bindings.len()),
        "a node must have from 1 to {MAX_BINDINGS} addresses and ports"
    );
    Ok(bindings)
}

/// Fails unless a node speaks the one version of the protocol that the router does, and says which side must change.
fn check_version(version: u16) -> Result<()> {
    let remedy = match version.cmp(&VERSION) {
        Ordering::Equal => return Ok(()),
        Ordering::Less => "rebuild the node with the SDK of the router's release",
        Ordering::Greater => "upgrade the router",
    };
    bail!("the node speaks version {version} of the protocol, and the router version {VERSION}: {remedy}")
}

/// Sends a node its welcome and its descriptors, after filling in the welcome's clocks.
pub fn welcome(socket: BorrowedFd<'_>, welcome: Welcome, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    let welcome = Welcome { clock: clock(), clock_origin: clock_origin(), ..welcome };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ensure!(ancillary.push(SendAncillaryMessage::ScmRights(descriptors)), "there are too many lanes");

    let header = Header::new(Header::WELCOME);
    let parts = [IoSlice::new(bytes_of(&header)), IoSlice::new(bytes_of(&welcome))];
    rustix::net::sendmsg(socket, &parts, &mut ancillary, SendFlags::NOSIGNAL).context("cannot answer the node")?;
    Ok(())
}

/// Tells a preloaded node which addresses of its ports the router has, if it is still listening.
pub fn tell_served(socket: BorrowedFd<'_>, served: &[Served]) {
    let room = (MAX_MESSAGE_BYTES - size_of::<Header>()) / size_of::<Served>();
    let served = bytemuck::cast_slice(&served[..served.len().min(room)]);
    _ = rustix::net::send(socket, &[bytes_of(&Header::new(preload::SERVED)), served].concat(), SendFlags::NOSIGNAL);
}

/// Tells a node who owns a key, and under which fence, if it is still listening.
pub fn tell_owner(socket: BorrowedFd<'_>, key: &str, owner: Option<(Address, u64)>) {
    let (node, number) = owner.map_or((0, 0), |(node, fence)| (node.to_bits(), fence));
    let header = Header::new(keys::OWNER);
    let message = [bytes_of(&header), bytes_of(&MessageHeader { node, number }), key.as_bytes()].concat();
    _ = rustix::net::send(socket, &message, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

/// Tells a node why it is not served, if it is still listening.
pub fn refuse(socket: BorrowedFd<'_>, reason: &str) {
    let reason = &reason[..reason.floor_char_boundary(MAX_MESSAGE_BYTES - size_of::<Header>())];
    let message = [bytes_of(&Header::new(Header::REFUSAL)), reason.as_bytes()].concat();
    _ = rustix::net::send(socket, &message, SendFlags::NOSIGNAL);
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    fn parse_hello_of(version: u16) -> Result<NodeRequest> {
        let mut header = Header::new(Header::HELLO);
        header.version = version;
        parse_node_request(&[bytes_of(&header), bytes_of(&Hello::zeroed())].concat())
    }

    #[test]
    fn any_other_version_is_refused_with_the_side_that_must_change() {
        assert!(parse_hello_of(VERSION).is_ok());

        let older = parse_hello_of(VERSION - 1).unwrap_err().to_string();
        assert!(older.contains("rebuild the node"), "{older}");

        let newer = parse_hello_of(VERSION + 1).unwrap_err().to_string();
        assert!(newer.contains("upgrade the router"), "{newer}");
    }
}
