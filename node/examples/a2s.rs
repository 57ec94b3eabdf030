//! Answers a server browser's `A2S_INFO` queries on port 27015, without accepting their sessions.
//!
//! The reply is several times the size of the query, so a forged query could aim it at somebody else. The node first sends
//! a short challenge, and vouches for the reply once that has come back.

use std::hash::{BuildHasher, RandomState};

use net64_node::{Error, Event, Node};

const QUERY: &[u8] = b"\xff\xff\xff\xffTSource Engine Query\0";

fn main() -> Result<(), Error> {
    let (mut inbox, mut out) = Node::builder().port(27015).attach()?;
    let secret = RandomState::new();
    let info = [
        &b"\xff\xff\xff\xffI\x11"[..],
        b"A server behind Net64, with a name as long as those of real servers tend to be\0",
        b"harbour\0example\0Example game\0",
        // App 0, with 3 of 64 players and no bots, dedicated, on Linux, public, and without anti-cheat.
        &[0, 0, 3, 64, 0, b'd', b'l', 0, 0],
        b"1.0.0\0",
    ]
    .concat();
    loop {
        for event in &inbox.recv()? {
            let Event::Packet { session, peer, payload, .. } = event else { continue };
            let challenge = (secret.hash_one(peer) as u32).to_le_bytes();
            _ = match payload.strip_prefix(QUERY) {
                Some(answer) if answer == challenge => out.send_vouched(session, &info),
                Some(_) => out.send(session, &[&b"\xff\xff\xff\xffA"[..], &challenge].concat()),
                None => Ok(()),
            };
        }
        out.flush();
    }
}
