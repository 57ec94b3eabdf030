//! Echo servers that work on each packet for so long that the clients can offer many times their capacity.

use std::convert::Infallible;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::Result;
use net64_node::{Event, Node};

use super::{DATAGRAM_BYTES, READY};

/// The packets a second that a slow server could handle if it did nothing else.
pub const CAPACITY: u32 = 4000;

fn work() {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(1) / CAPACITY {}
}

pub fn on_net64() -> Result<Infallible> {
    let (mut inbox, mut out) = Node::builder().attach()?;
    println!("{READY}");
    loop {
        for event in &inbox.recv()? {
            match event {
                Event::Opened { session, .. } => out.accept(session)?,
                Event::Packet { session, payload, .. } => {
                    work();
                    _ = out.send(session, payload);
                }
                _ => {}
            }
            out.flush();
        }
    }
}

pub fn on_socket(socket: &UdpSocket) -> Result<Infallible> {
    println!("{READY}");
    let mut buffer = [0; DATAGRAM_BYTES];
    loop {
        let (len, peer) = socket.recv_from(&mut buffer)?;
        work();
        socket.send_to(&buffer[..len], peer)?;
    }
}
