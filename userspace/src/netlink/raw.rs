//! Unparsed netlink messages, and looking up single attributes in them.

use std::convert::Infallible;
use std::io;

use netlink_packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NLA_HEADER_SIZE, NlasIterator};
use netlink_packet_core::{NetlinkDeserializable, NetlinkHeader, NetlinkSerializable};

use crate::sys::text_up_to_nul;

/// A message of any netlink protocol.
#[derive(Clone)]
pub struct RawMessage {
    /// The message type in the netlink header.
    pub kind: u16,
    /// All that follows the netlink header.
    pub body: Vec<u8>,
}

impl NetlinkSerializable for RawMessage {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.body.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.body);
    }
}

impl NetlinkDeserializable for RawMessage {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { kind: header.message_type, body: payload.to_vec() })
    }
}

/// A sequence of encoded attributes. Look-ups stop at the first attribute that is malformed.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Returns the value of each attribute of this kind.
    pub fn all(self, kind: u16) -> impl Iterator<Item = &'a [u8]> {
        let attributes = NlasIterator::new(self.0).map_while(Result::ok);
        attributes.filter(move |attribute| attribute.kind() == kind).filter_map(|attribute| {
            let end = attribute.length().into();
            attribute.into_inner().get(NLA_HEADER_SIZE..end)
        })
    }

    /// Returns the value of the first attribute of this kind.
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.all(kind).next()
    }

    /// Returns the attributes inside the first attribute of this kind.
    pub fn nested(self, kind: u16) -> Option<Self> {
        self.bytes(kind).map(Self)
    }

    /// Returns the value of the first attribute of this kind, if it has exactly `N` bytes.
    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.try_into().ok()
    }

    /// Returns the value of the first attribute of this kind as a number in the host's byte order.
    pub fn u32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    /// Returns the value of the first attribute of this kind as a big-endian number, which is how netfilter sends them.
    pub fn be_u32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    /// Returns the value of the first attribute of this kind as text.
    pub fn text(self, kind: u16) -> Option<String> {
        self.bytes(kind).map(text_up_to_nul)
    }
}

/// Splits a message's body into its fixed header of `N` bytes and the attributes that follow.
pub fn split_header<const N: usize>(body: &[u8]) -> Option<(&[u8; N], Attributes<'_>)> {
    body.split_first_chunk().map(|(header, rest)| (header, Attributes(rest)))
}

/// Encodes one attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

/// Encodes an attribute that holds other encoded attributes.
pub fn nested_attribute(kind: u16, attributes: &[u8]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, attributes)
}

/// Returns the error for a reply that lacks a part which the kernel always sends.
pub fn malformed_reply() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer is not in the expected form")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_found_past_padding_and_inside_nests() {
        let bytes = [attribute(1, b"odd\0\0"), nested_attribute(2, &attribute(1, &[7]))].concat();
        assert_eq!(Attributes(&bytes).text(1).unwrap(), "odd");
        assert_eq!(Attributes(&bytes).nested(2).unwrap().array(1), Some([7]));
        assert!(Attributes(&bytes[..bytes.len() - 5]).nested(2).is_none());
    }
}
