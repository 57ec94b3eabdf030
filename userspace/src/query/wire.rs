//! Netlink as bytes, for the families of which only a few attributes are wanted.

use std::io;
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NlasIterator};
use rustix::io::retry_on_intr;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_BYTES: usize = 16;
/// The kernel puts at most 32 KiB in a datagram.
const DATAGRAM_BYTES: usize = 64 << 10;
pub const NESTED: u16 = 1 << 15;

/// Returns the body of each message of a table.
pub fn dump(protocol: Protocol, kind: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    exchange(protocol, kind, NLM_F_DUMP, body)
}

/// Sends a command to a generic netlink family, and returns the reply's attributes.
pub fn generic(family: &str, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
    const CONTROLLER: u16 = 0x10;
    const GET_FAMILY: u8 = 3;
    const FAMILY_ID: u16 = 1;
    const FAMILY_NAME: u16 = 2;
    let ask = |id, command, attributes: &[u8]| {
        let replies = exchange(netlink::GENERIC, id, 0, &[&[command, 1, 0, 0], attributes].concat())?;
        replies.first().and_then(|reply| reply.get(4..)).map(<[u8]>::to_vec).ok_or_else(garbled)
    };
    let found = ask(CONTROLLER, GET_FAMILY, &attribute(FAMILY_NAME, &[family.as_bytes(), &[0]].concat()))?;
    ask(u16::from_ne_bytes(fixed(&found, FAMILY_ID).ok_or_else(garbled)?), command, attributes)
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(value.len() as u16 + 4).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The values of the attributes of this kind.
pub fn all(attributes: &[u8], kind: u16) -> impl Iterator<Item = &[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).filter(move |found| found.kind() == kind);
    found.filter_map(|found| {
        let length = found.length().into();
        found.into_inner().get(4..length)
    })
}

pub fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    all(attributes, kind).next()
}

pub fn fixed<const N: usize>(attributes: &[u8], kind: u16) -> Option<[u8; N]> {
    find(attributes, kind)?.try_into().ok()
}

pub fn text(attributes: &[u8], kind: u16) -> Option<String> {
    find(attributes, kind).map(up_to_nul)
}

pub fn up_to_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer is not in the expected form")
}

fn exchange(protocol: Protocol, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let socket = send(protocol, kind, flags, body)?;
    let (mut bodies, mut datagram) = (Vec::new(), vec![0; DATAGRAM_BYTES]);
    loop {
        let (length, _) = retry_on_intr(|| rustix::net::recv(&socket, &mut datagram[..], RecvFlags::empty()))?;
        let mut rest = &datagram[..length];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or_else(garbled)?;
            if matches!(u16::from_ne_bytes([e, f]), NLMSG_DONE | NLMSG_ERROR) {
                let code = body.first_chunk().map_or(0, |&code| i32::from_ne_bytes(code));
                return if code < 0 { Err(io::Error::from_raw_os_error(-code)) } else { Ok(bodies) };
            }
            bodies.push(body.to_vec());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        if flags & NLM_F_DUMP == 0 {
            return Ok(bodies);
        }
    }
}

fn send(protocol: Protocol, kind: u16, flags: u16, body: &[u8]) -> io::Result<OwnedFd> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(protocol))?;
    let (length, flags) = ((HEADER_BYTES + body.len()) as u32, NLM_F_REQUEST | flags);
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    retry_on_intr(|| rustix::net::sendto(&socket, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0)))?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_found_past_padding_and_inside_nests() {
        let bytes = [attribute(1, b"odd\0\0"), attribute(2 | NESTED, &attribute(1, &[7]))].concat();
        assert_eq!(text(&bytes, 1).unwrap(), "odd");
        assert_eq!(fixed(find(&bytes, 2).unwrap(), 1), Some([7]));
        assert_eq!(find(&bytes[..bytes.len() - 5], 2), None);
    }
}
