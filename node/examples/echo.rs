use net64_node::{Error, Event, Node};

fn main() -> Result<(), Error> {
    // With cookies a session opens only for a client that is really at its address, so all can be accepted.
    let (mut inbox, mut out) = Node::builder().port(7777).cookies().attach()?;
    loop {
        for event in &inbox.recv()? {
            match event {
                Event::Opened { session, .. } => out.accept(session)?,
                // A send fails if the router is stuck or gone. The reply is then lost.
                Event::Packet { session, payload, .. } => _ = out.send(session, payload),
                _ => {}
            }
        }
        out.flush();
    }
}
