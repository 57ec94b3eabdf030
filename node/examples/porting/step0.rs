//! The server on a plain socket.

use super::game::{Game, TICK, Verdict};

pub fn serve() -> std::io::Result<()> {
    let socket = std::net::UdpSocket::bind("0.0.0.0:7777")?;
    socket.set_nonblocking(true)?;
    let mut game = Game::new();
    let mut buffer = [0; 1500];
    loop {
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            match game.hear(peer, peer, &buffer[..len]) {
                Verdict::Challenge(cookie) => _ = socket.send_to(&cookie, peer),
                Verdict::Joined | Verdict::Nothing => {}
            }
        }
        let snapshot = game.snapshot();
        for player in game.players() {
            _ = socket.send_to(&snapshot, player);
        }
        std::thread::sleep(TICK);
    }
}
