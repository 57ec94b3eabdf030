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

    pub fn accept(&mut self) -> Result<()> {
        for event in &self.inbox.try_recv()? {
            if let Event::Opened { session, .. } = event {
                self.out.accept(session)?;
            }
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
