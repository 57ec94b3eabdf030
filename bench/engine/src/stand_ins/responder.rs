//! A node on the harness's own thread.

use std::time::Instant;

use anyhow::Result;
use net64_node::{Event, Inbox, Outbox};

/// A node that answers each packet.
pub struct Responder {
    inbox: Inbox,
    out: Outbox,
    /// What the node answers with, or `None` if it echoes.
    pub reply: Option<Vec<u8>>,
    /// A deadline that spares a reading of the clock.
    past: Instant,
}

impl Responder {
    pub(super) fn new(inbox: Inbox, out: Outbox) -> Self {
        Self { inbox, out, reply: None, past: Instant::now() }
    }

    /// Answers each first packet, and accepts a session at its second. That establishes it. Otherwise the engine would send
    /// some later replies through the kernel, to see whether they still flow.
    pub fn accept(&mut self) -> Result<()> {
        let mut is_first = false;
        for event in &self.inbox.try_recv()? {
            match event {
                Event::Packet { session, .. } if is_first => self.out.send(session, b"?")?,
                Event::Packet { session, .. } => self.out.accept(session)?,
                _ => {}
            }
            is_first = matches!(event, Event::Opened { .. });
        }
        self.out.flush();
        Ok(())
    }

    #[inline(never)]
    pub fn answer(&mut self) -> Result<()> {
        for event in &self.inbox.recv_until(self.past)? {
            if let Event::Packet { session, payload, .. } = event {
                self.out.send(session, self.reply.as_deref().unwrap_or(payload))?;
            }
        }
        self.out.flush();
        Ok(())
    }
}
