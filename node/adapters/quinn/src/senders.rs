//! Who sent a packet.
//!
//! The socket knows a packet's address but not whether it is authentic. The key that decrypts it, later and in another
//! task, knows the opposite. Both see the authentication tag at its end, so that is what joins them.

use std::net::SocketAddr;
use std::sync::Mutex;

use bytes::Buf;
use quinn_proto::VarInt;
use quinn_proto::coding::Codec;

use crate::lock;

/// How many senders are remembered. With too few, a sender is overwritten before its packet is decrypted, and an
/// accept waits for a later packet.
const SLOTS: usize = 8192;

/// The bit of a packet's first byte that marks a long header.
pub(crate) const LONG_HEADER: u8 = 0x80;
/// The bits of that byte that give a long header's kind, and their value for an Initial packet.
const KIND: u8 = 0x30;
const INITIAL: u8 = 0x00;

/// The authentication tag at the end of a packet. It has this size with every cipher of QUIC.
pub(crate) type Tag = [u8; 16];

/// The senders of the latest packets. No traffic makes it grow.
pub(crate) struct Senders(Box<[Slot]>);

type Slot = Mutex<Option<Sighting>>;

#[derive(Clone, Copy)]
struct Sighting {
    tag: Tag,
    sender: SocketAddr,
}

impl Senders {
    pub(crate) fn new() -> Self {
        Self((0..SLOTS).map(|_| Mutex::new(None)).collect())
    }

    /// Remembers the sender of each packet in a datagram.
    pub(crate) fn record(&self, mut datagram: &[u8], sender: SocketAddr) {
        while let Some(packet) = first_packet_len(datagram).and_then(|len| datagram.split_off(..len))
            && let Some(tag) = packet.last_chunk()
        {
            let mut slot = lock(self.slot(tag));
            // A copy does not take the original's place.
            if slot.is_none_or(|earlier| earlier.tag != *tag) {
                *slot = Some(Sighting { tag: *tag, sender });
            }
        }
    }

    pub(crate) fn find(&self, tag: &Tag) -> Option<SocketAddr> {
        let sighting = (*lock(self.slot(tag)))?;
        (sighting.tag == *tag).then_some(sighting.sender)
    }

    fn slot(&self, tag: &Tag) -> &Slot {
        &self.0[usize::from(u16::from_le_bytes([tag[0], tag[1]])) % SLOTS]
    }
}

/// The length of a datagram's first packet. A packet with a long header gives its own length, and another may follow it
/// (RFC 9000, section 17.2).
fn first_packet_len(datagram: &[u8]) -> Option<usize> {
    let first = *datagram.first()?;
    if first & LONG_HEADER == 0 {
        return Some(datagram.len());
    }
    // Skip the first byte and the version.
    let mut rest = datagram.get(5..)?;
    for _connection_id in 0..2 {
        let len = rest.try_get_u8().ok()?;
        rest = rest.get(len.into()..)?;
    }
    // An Initial packet has a token before its payload.
    if first & KIND == INITIAL {
        rest = skip_field(rest)?;
    }
    rest = skip_field(rest)?;
    Some(datagram.len() - rest.len())
}

/// Skips a variable-length integer, and that many bytes after it.
fn skip_field(mut bytes: &[u8]) -> Option<&[u8]> {
    let len = VarInt::decode(&mut bytes).ok()?.into_inner();
    bytes.get(len.try_into().ok()?..)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn coalesced() -> Vec<u8> {
        let initial = [&[0xc0, 0, 0, 0, 1, 2, 9, 9, 0, 1, 7, 16][..], &[1; 16]].concat();
        let handshake = [&[0xe0, 0, 0, 0, 1, 0, 1, 9, 0x40, 17, 0][..], &[2; 16]].concat();
        [initial, handshake, vec![0x40], vec![3; 16]].concat()
    }

    #[test]
    fn each_packet_of_a_datagram_leads_to_its_first_sender() {
        let senders = Senders::new();
        let first = SocketAddr::from(([192, 0, 2, 2], 1));
        let copier = SocketAddr::from(([192, 0, 2, 2], 2));
        senders.record(&coalesced(), first);
        senders.record(&coalesced(), copier);
        for byte in 1..=3 {
            assert_eq!(senders.find(&[byte; 16]), Some(first));
        }
        assert_eq!(senders.find(&[4; 16]), None);
    }

    #[test]
    fn no_length_leads_past_the_datagram() {
        for position in 0..coalesced().len() {
            for byte in [0, 0x3f, 0x80, 0xff] {
                let mut datagram = coalesced();
                datagram[position] = byte;
                assert!((0..datagram.len()).all(|len| first_packet_len(&datagram[..len]) <= Some(len)));
            }
        }
    }
}
