use net64_node::{Error, Event, Node};

fn main() -> Result<(), Error> {
    let (mut inbox, mut out) = Node::builder().port(7777).attach()?;
    loop {
        for event in &inbox.recv()? {
            match event {
                Event::Opened { session, .. } => out.accept(session)?,
                // When the outbox is full the reply is lost, as it would be on a socket.
                Event::Packet { session, payload, .. } => _ = out.send(session, payload),
                _ => {}
            }
        }
        out.flush();
    }
}
