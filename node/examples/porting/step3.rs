//! The server on events. It copies nothing that it receives, and copies each snapshot once.

use net64_node::{Event, Node};

use super::game::{Game, TICK, Verdict};

pub fn serve() -> std::io::Result<()> {
    let (mut inbox, mut out) = Node::builder().port(7777).attach()?;
    let mut game = Game::new();
    loop {
        for event in &inbox.try_recv()? {
            match event {
                Event::Packet { session, peer, payload, .. } => match game.hear(session, peer, payload) {
                    Verdict::Challenge(cookie) => _ = out.send(session, &cookie),
                    Verdict::Joined => _ = out.accept(session),
                    Verdict::Nothing => {}
                },
                Event::Closed { session, .. } => game.leave(session),
                _ => {}
            }
        }
        _ = out.broadcast(&game.players(), &game.snapshot());
        out.flush();
        std::thread::sleep(TICK);
    }
}
