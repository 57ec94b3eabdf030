//! Tickets, and the handshake in which a client proves that it has one.
//!
//! Whoever has the world's [`Secret`], such as a studio's account service, gives a player a [`Ticket`] over a channel
//! of its own. The ticket's token goes on the wire, and its key never does. A shard works the key out from the token.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use super::seal::{Key, kind};

const TOKEN_BYTES: usize = 16 + 8 + Name::MAX_BYTES;

/// A character's name: letters, digits, `-` and `_`, padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Name([u8; Name::MAX_BYTES]);

impl Name {
    const MAX_BYTES: usize = 24;
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=Self::MAX_BYTES).contains(&text.len()) {
            return Err(format!("a name has 1 to {} letters, digits, - or _", Self::MAX_BYTES));
        }
        let mut name = [0; Self::MAX_BYTES];
        name[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self(name))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii().fmt(f)
    }
}

/// The public part of a ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    /// A random number. The store remembers it once it is spent, until the token has expired.
    pub id: [u8; 16],
    /// When the token expires, in seconds since 1970.
    pub expires: u64,
    pub name: Name,
}

impl Token {
    fn to_bytes(self) -> [u8; TOKEN_BYTES] {
        concat(&[&self.id, &self.expires.to_le_bytes(), &self.name.0])
    }

    fn split_off(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&id, rest) = bytes.split_first_chunk()?;
        let (&expires, rest) = rest.split_first_chunk()?;
        let (&name, rest) = rest.split_first_chunk()?;
        Some((Self { id, expires: u64::from_le_bytes(expires), name: Name(name) }, rest))
    }
}

/// The key from which the keys of a world's tickets are derived.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(Key);

impl Secret {
    pub fn random() -> Self {
        Self(Key(random()))
    }

    pub fn to_hex(&self) -> String {
        hex::encode(self.0.0)
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text.trim()).ok().map(|bytes| Self(Key(bytes)))
    }

    pub fn issue(&self, name: Name, expires: SystemTime) -> Ticket {
        let expires = expires.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO).as_secs();
        self.ticket_of(Token { id: random(), expires, name })
    }

    fn ticket_of(&self, token: Token) -> Ticket {
        Ticket { token, key: self.0.derive("ticket", &token.to_bytes()) }
    }

    /// Reads a datagram from a session that has yet to log in. Returns `None` unless it is a step of a handshake with a
    /// ticket of this world. `salt_secret` is the shard's own, and makes a salt that fits only this session.
    pub fn read_handshake(&self, datagram: &[u8], salt_secret: &Self, session: u64) -> Option<Handshake> {
        if datagram.len() != Handshake::REQUEST_BYTES {
            return None;
        }
        let (&kind, rest) = datagram.split_first()?;
        let (token, _) = Token::split_off(rest)?;
        let ticket = self.ticket_of(token);
        let salt = *salt_secret.0.derive("salt", &session.to_le_bytes()).0.first_chunk()?;

        match kind {
            kind::HELLO if same(datagram, &ticket.hello()) => Some(Handshake::Reply(ticket.challenge(salt))),
            kind::PROOF if same(datagram, &ticket.request(kind::PROOF, salt)) => {
                Some(Handshake::Proven(ticket.token, ticket.key.derive("session", &salt)))
            }
            _ => None,
        }
    }
}

/// What a shard makes of a client's step in the handshake.
pub enum Handshake {
    /// The client has said hello, and this is the challenge to send it.
    Reply([u8; Handshake::REPLY_BYTES]),
    /// The client has the ticket, and receives what is sent to its address. The key is the session's.
    Proven(Token, Key),
}

impl Handshake {
    /// The length of a hello or a proof: a kind, the token, the salt and a tag.
    const REQUEST_BYTES: usize = 1 + TOKEN_BYTES + 16 + 16;
    /// The length of a challenge: a kind, the salt and a tag. It is shorter than a hello, so it amplifies nothing.
    const REPLY_BYTES: usize = 1 + 16 + 16;
}

/// What lets a client log in once.
#[derive(Clone)]
pub struct Ticket {
    pub token: Token,
    key: Key,
}

impl Ticket {
    pub fn hello(&self) -> [u8; Handshake::REQUEST_BYTES] {
        self.request(kind::HELLO, [0; 16])
    }

    /// If a datagram is the challenge for this ticket, returns the proof to send and the session's key.
    pub fn answer(&self, datagram: &[u8]) -> Option<([u8; Handshake::REQUEST_BYTES], Key)> {
        let salt = *datagram.get(1..)?.first_chunk()?;
        if !same(datagram, &self.challenge(salt)) {
            return None;
        }
        Some((self.request(kind::PROOF, salt), self.key.derive("session", &salt)))
    }

    fn request(&self, kind: u8, salt: [u8; 16]) -> [u8; Handshake::REQUEST_BYTES] {
        concat(&[&[kind], &self.token.to_bytes(), &salt, &self.tag(kind, salt)])
    }

    fn challenge(&self, salt: [u8; 16]) -> [u8; Handshake::REPLY_BYTES] {
        concat(&[&[kind::CHALLENGE], &salt, &self.tag(kind::CHALLENGE, salt)])
    }

    fn tag(&self, kind: u8, salt: [u8; 16]) -> [u8; 16] {
        concat(&[&self.key.derive("tag", &concat::<17>(&[&[kind], &salt])).0])
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", hex::encode(self.token.to_bytes()), hex::encode(self.key.0))
    }
}

impl FromStr for Ticket {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = hex::decode(text.trim()).unwrap_or_default();
        let ticket =
            Token::split_off(&bytes).and_then(|(token, key)| Some(Self { token, key: Key(key.try_into().ok()?) }));
        ticket.ok_or("give all that `net64-world ticket` printed")
    }
}

/// Joins `parts` into an array, which is cut off or padded with zeros to fit.
fn concat<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

/// Compares two slices, in a time that does not reveal where they differ.
fn same(a: &[u8], b: &[u8]) -> bool {
    subtle::ConstantTimeEq::ct_eq(a, b).into()
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel has random bytes");
    bytes
}
