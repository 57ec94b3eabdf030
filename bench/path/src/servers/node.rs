//! The game on Net64, through the public SDK with its defaults.

use anyhow::Result;
use net64_node::{Event, Inbox, Node, Outbox, Session};

use super::{SNAPSHOT_BYTES, Transport};

pub struct Server {
    inbox: Inbox,
    out: Outbox,
}

impl Server {
    pub fn attach(port: u16) -> Result<Self> {
        let (inbox, out) = Node::builder().port(port).attach()?;
        Ok(Self { inbox, out })
    }
}

impl Transport for Server {
    type Peer = Session;

    fn drain(&mut self, mut each: impl FnMut(Session, &[u8])) -> Result<()> {
        for event in &self.inbox.try_recv()? {
            match event {
                Event::Opened { session, .. } => self.out.accept(session)?,
                Event::Packet { session, payload, .. } => each(session, payload),
                _ => {}
            }
        }
        Ok(())
    }

    fn send(&mut self, session: Session, write: impl FnOnce(&mut [u8])) -> Result<()> {
        // A snapshot that is refused shows as loss.
        _ = self.out.send_with(session, SNAPSHOT_BYTES, |snapshot| {
            write(snapshot);
            SNAPSHOT_BYTES
        });
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.out.flush();
        Ok(())
    }
}
