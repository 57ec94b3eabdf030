//! The server with the game's own handshake deciding who is accepted, and one flush a tick.

use super::game::{Game, TICK, Verdict};

pub fn serve() -> std::io::Result<()> {
    let socket = net64_node::Socket::bind(7777)?;
    socket.set_nonblocking(true)?;
    socket.set_manual_accept(true);
    socket.set_buffered(true);
    let mut game = Game::new();
    let mut buffer = [0; 1500];
    loop {
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            match game.hear(peer, peer, &buffer[..len]) {
                Verdict::Challenge(cookie) => _ = socket.send_to(&cookie, peer),
                Verdict::Joined => _ = socket.accept(peer),
                Verdict::Nothing => {}
            }
        }
        let snapshot = game.snapshot();
        for player in game.players() {
            _ = socket.send_to(&snapshot, player);
        }
        socket.flush();
        std::thread::sleep(TICK);
    }
}
