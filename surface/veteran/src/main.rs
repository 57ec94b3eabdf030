//! The node that each release leaves behind, so that later routers can be tested with it.
//!
//! | command | the node |
//! |---|---|
//! | `net64-veteran NAME` | joins the default pool, [obeys](Veteran::obey) its clients, and prints what happens to it |
//! | `net64-veteran NAME PORT` | owns that port, and echoes through a `Socket` in a `poll` loop |
//!
//! `e2e/tests/sdk/released.rs` builds this program from each released commit, and gives every build the same orders. So add orders
//! and printed lines freely, but change none.

use std::collections::BTreeSet;
use std::{env, str};

use net64_node::{Event, Node, Outbox, Session, Socket};
use rustix::event::{PollFd, PollFlags, poll};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let name = env::args().nth(1).ok_or("give a name")?;
    let builder = Node::builder().name(&name);
    if let Some(port) = env::args().nth(2) {
        return echo(&builder.port(port.parse()?).socket()?);
    }

    let (mut inbox, out) = builder.attach()?;
    println!("attached");
    let mut node = Veteran { name, out, sessions: BTreeSet::new() };
    loop {
        for event in &inbox.recv()? {
            node.handle(event)?;
        }
        node.out.flush();
    }
}

fn echo(socket: &Socket) -> Result<()> {
    let readable = socket.descriptor()?;
    let mut buffer = vec![0; 1 << 16];
    println!("attached");
    loop {
        while let Ok((len, peer)) = socket.try_recv_from(&mut buffer) {
            socket.send_to(&buffer[..len], peer)?;
        }
        poll(&mut [PollFd::new(&readable, PollFlags::IN)], None)?;
    }
}

/// The node of a pool. With the name `closed`, it refuses every hand-off.
struct Veteran {
    name: String,
    out: Outbox,
    /// The accepted sessions.
    sessions: BTreeSet<Session>,
}

impl Veteran {
    fn handle(&mut self, event: Event<'_>) -> Result<()> {
        match event {
            Event::Packet { session, payload: b"?", .. } => self.out.send_vouched(session, &[b'!'; 100])?,
            Event::Packet { session, payload, .. } => {
                if self.sessions.insert(session) {
                    self.out.accept(session)?;
                }
                self.obey(session, payload)?;
            }
            Event::NewAddress { session, peer, .. } => {
                self.out.confirm_address(session, peer)?;
                self.out.challenge_address(session, peer, b"moved")?;
            }
            Event::Fenced { session, .. } => self.out.hand_off(session, self.name.as_bytes())?,
            Event::Offered { session, .. } if self.name == "closed" => self.out.refuse(session),
            Event::Offered { session, state, .. } => {
                self.out.accept(session)?;
                self.sessions.insert(session);
                println!("taken from {}", str::from_utf8(state)?);
            }
            Event::HandedOff { session, .. } => {
                self.sessions.remove(&session);
            }
            Event::Stayed { reason, .. } => println!("stayed: {reason:?}"),
            Event::Inherited { session, .. } => {
                self.sessions.insert(session);
                println!("inherited");
            }
            Event::Connected { session, .. } => {
                self.sessions.insert(session);
                println!("connected");
            }
            Event::Closed { session, reason, .. } => {
                self.sessions.remove(&session);
                println!("closed: {reason:?}");
            }
            Event::Owner { key, owner, fence, .. } => println!("{key} is owned by {owner:?} under {fence}"),
            Event::Message { payload, .. } => println!("told {}", str::from_utf8(payload)?),
            Event::NodeLeft { unread, .. } => println!("left with {unread} unread"),
            _ => {}
        }
        Ok(())
    }

    /// Does what a client's packet orders. A packet that is no order is echoed.
    fn obey(&mut self, session: Session, payload: &[u8]) -> Result<()> {
        let words: Vec<&str> = str::from_utf8(payload).unwrap_or_default().split(' ').collect();
        match words[..] {
            ["who"] => self.out.send(session, self.name.as_bytes())?,
            ["close"] => self.out.close(session),
            ["claim", key] => self.out.claim_key(key)?,
            ["release", key] => self.out.release_key(key),
            ["watch", prefix] => self.out.watch_keys(prefix)?,
            ["shout", text] => {
                let everybody: Vec<Session> = self.sessions.iter().copied().collect();
                self.out.broadcast(&everybody, text.as_bytes())?;
            }
            ["tell", node, text] => {
                self.out.send_message_to(node, text.as_bytes())?;
            }
            ["call", address] => self.out.send_first(address.parse()?, self.name.as_bytes())?,
            ["move", node] => {
                let node = self.out.find(node).ok_or("no node has that name")?;
                self.out.begin_hand_off(session, node)?;
            }
            _ => self.out.send(session, payload)?,
        }
        Ok(())
    }
}
