//! Generic netlink, whose families are found by name.

use std::io;

use rustix::net::netlink::GENERIC;

use super::Netlink;
use super::raw::{Attributes, RawMessage, attribute, malformed_reply};

/// The id of the family that gives the ids of the others.
const CONTROLLER: u16 = 0x10;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

/// The version of a family's interface that requests ask for.
const VERSION: u8 = 1;

/// Sends a command with encoded `attributes` to the family of this name, and returns the reply's encoded attributes.
pub fn request(family: &str, command: u8, attributes: &[u8]) -> io::Result<Vec<u8>> {
    let mut netlink = Netlink::connect(Some(GENERIC))?;

    let name = attribute(FAMILY_NAME, format!("{family}\0").as_bytes());
    let description = request_by_id(&mut netlink, CONTROLLER, GET_FAMILY, &name)?;
    let id = Attributes(&description).array(FAMILY_ID).ok_or_else(malformed_reply)?;

    request_by_id(&mut netlink, u16::from_ne_bytes(id), command, attributes)
}

fn request_by_id(
    netlink: &mut Netlink<RawMessage>,
    family: u16,
    command: u8,
    attributes: &[u8],
) -> io::Result<Vec<u8>> {
    // This is the kernel's `struct genlmsghdr`, with which replies start too.
    let header = [command, VERSION, 0, 0];
    let replies = netlink.request(RawMessage { kind: family, body: [&header, attributes].concat() }, 0)?;
    let reply = replies.first().and_then(|reply| reply.body.get(header.len()..));
    Ok(reply.ok_or_else(malformed_reply)?.to_vec())
}
