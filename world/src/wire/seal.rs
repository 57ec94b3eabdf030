//! Encrypting and authenticating datagrams, with ChaCha20-Poly1305.
//!
//! A datagram is a [`PacketHeader`], the ciphertext and a tag. The header is also the nonce, and no header can come
//! twice under one key:
//!
//! - Each session has a key of its own.
//! - A client counts its packets.
//! - A shard's header has the shard's index and the tick, and a shard seals at most one packet of each kind for a
//!   session in a tick. So there is no counter to pass on at a hand-off, and even two shards that both take a session
//!   to be theirs never use the same nonce.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;
use serde::{Deserialize, Serialize};

pub const HEADER_BYTES: usize = 6;
const TAG_BYTES: usize = 16;

/// The bytes that sealing adds to a plain text.
pub const OVERHEAD: usize = HEADER_BYTES + TAG_BYTES;

/// The values of a datagram's first byte. Each change of the protocol takes new ones, so that older clients are
/// ignored.
pub mod kind {
    pub const HELLO: u8 = 1;
    pub const CHALLENGE: u8 = 2;
    pub const PROOF: u8 = 3;
    pub const CONTROLS: u8 = 4;
    pub const SNAPSHOT: u8 = 5;
    pub const DISCONNECT: u8 = 6;
    /// The answer to a proof that is repeated while its login is under way. It has no text.
    pub const WAIT: u8 = 7;
    /// A snapshot from a shard that has paused play.
    pub const PAUSED_SNAPSHOT: u8 = 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PacketHeader {
    pub kind: u8,
    /// The index of the shard that sent the packet, or zero from a client.
    pub shard: u8,
    /// A shard's tick, or a client's count.
    pub counter: u32,
}

impl PacketHeader {
    pub fn of(datagram: &[u8]) -> Option<Self> {
        let &[kind, shard, counter @ ..] = datagram.first_chunk::<HEADER_BYTES>()?;
        Some(Self { kind, shard, counter: u32::from_le_bytes(counter) })
    }

    fn nonce(self) -> [u8; 12] {
        let [a, b, c, d] = self.counter.to_le_bytes();
        [self.kind, self.shard, a, b, c, d, 0, 0, 0, 0, 0, 0]
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub(super) [u8; 32]);

impl Key {
    /// Derives another key, for this purpose and these bytes alone.
    pub fn derive(&self, purpose: &str, bytes: &[u8]) -> Self {
        let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, &self.0));
        context.update(purpose.as_bytes());
        context.update(&[0]);
        context.update(bytes);
        Self(*context.sign().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
    }

    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &self.0).expect("its keys have 32 bytes"))
    }

    /// Makes a datagram in `buffer`, and returns its length. `write` puts the plain text in the slice that it is given
    /// and returns the text's length, and the text is then encrypted where it lies.
    #[inline]
    pub fn seal(&self, header: PacketHeader, buffer: &mut [u8], write: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let (front, rest) = buffer.split_at_mut(HEADER_BYTES);
        front.copy_from_slice(&header.nonce()[..HEADER_BYTES]);
        let room = rest.len() - TAG_BYTES;
        let len = write(&mut rest[..room]);

        let (text, tail) = rest.split_at_mut(len);
        let nonce = Nonce::assume_unique_for_key(header.nonce());
        let tag = self.cipher().seal_in_place_separate_tag(nonce, Aad::empty(), text);
        tail[..TAG_BYTES].copy_from_slice(tag.expect("a datagram is far below the cipher's limit").as_ref());
        len + OVERHEAD
    }

    /// Decrypts a datagram into `scratch`, and returns the plain text. Returns `None` if it is forged or does not fit.
    pub fn open<'a>(&self, datagram: &[u8], scratch: &'a mut [u8]) -> Option<&'a [u8]> {
        let nonce = Nonce::assume_unique_for_key(PacketHeader::of(datagram)?.nonce());
        let sealed = &datagram[HEADER_BYTES..];
        let scratch = scratch.get_mut(..sealed.len())?;
        scratch.copy_from_slice(sealed);
        self.cipher().open_in_place(nonce, Aad::empty(), scratch).ok().map(|text| &*text)
    }
}

/// Encodes a message into `buffer`, and returns its length. Callers give room for the longest form of their message.
pub fn encode(message: &impl Serialize, buffer: &mut [u8]) -> usize {
    postcard::to_slice(message, buffer).map_or(0, |used| used.len())
}
