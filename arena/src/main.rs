//! The arena's server, and a bot to play on it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use net64_arena::client::Bot;
use net64_arena::game::{Request, TICK_RATE, encode};
use net64_arena::server::{Server, Settings};
use net64_node::{Node, Ticks};

#[derive(Parser)]
enum Command {
    /// Run one node
    Serve(Settings),
    /// Play in a room, and print the scores once a second
    Bot {
        room: String,
        name: String,
        #[arg(long, default_value = "127.0.0.1:7777")]
        server: SocketAddr,
        /// How long to play
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Serve(settings) => serve(settings),
        Command::Bot { room, name, server, seconds } => play(Bot::new(&room, &name), server, seconds),
    }
}

fn serve(settings: Settings) -> Result<()> {
    let mut server = Server::attach(Node::builder(), settings)?;
    let mut ticks = Ticks::per_second(TICK_RATE);
    loop {
        server.receive(ticks.due())?;
        if let Some(number) = ticks.take() {
            server.tick(number);
        }
    }
}

fn play(mut bot: Bot, server: SocketAddr, seconds: u32) -> Result<()> {
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    let mut ticks = Ticks::per_second(TICK_RATE);
    let mut buffer = [0; 2048];
    for _ in 0..seconds {
        for _ in 0..TICK_RATE {
            while ticks.take().is_none() {
                std::thread::sleep(ticks.due().saturating_duration_since(Instant::now()));
            }
            while let Ok(len) = socket.recv(&mut buffer) {
                _ = bot.receive(&buffer[..len]).map(|answer| socket.send(&answer));
            }
            _ = socket.send(&bot.tick());
        }
        if let Some(view) = &bot.view {
            println!("tick {}: {:?}", view.tick, Vec::from_iter(view.players.iter().map(|it| (&it.name, it.coins))));
        }
    }
    _ = socket.send(&encode(&Request::Leave));
    bot.view.map(drop).with_context(|| format!("{server} does not answer"))
}
