//! The servers that are part of this program: each rival, and Net64's game node. The harness starts copies of itself.

mod game;
mod io_uring;
mod libxdp;
mod node;
mod recvfrom;
mod recvmmsg;
pub mod slow;
mod socket;
mod tokio;
mod xsk;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
pub use game::{Rules, SNAPSHOT_BYTES};
use serde::{Deserialize, Serialize};

/// What a server prints once it serves.
pub const READY: &str = "serving";

/// Holds any datagram within the MTU. Not a power of two, which would crowd the payloads into few cache sets.
const DATAGRAM_BYTES: usize = 1472;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Program {
    Recvfrom,
    Recvmmsg,
    IoUring,
    Tokio,
    Libxdp,
    Node,
    SlowNode,
    SlowSocket,
}

/// What one server process is to be.
#[derive(Serialize, Deserialize)]
pub struct Role {
    pub program: Program,
    pub iface: String,
    pub address: SocketAddr,
    /// Without one, it echoes.
    pub game: Option<Rules>,
    /// How far into each period its tick falls.
    pub phase: Duration,
}

/// How a game gets its packets in and out.
trait Transport {
    type Peer: Copy;

    /// Hands over every packet that is waiting.
    fn drain(&mut self, each: impl FnMut(Self::Peer, &[u8])) -> Result<()>;

    /// Sends, or queues, a snapshot that `write` fills in.
    fn send(&mut self, peer: Self::Peer, write: impl FnOnce(&mut [u8])) -> Result<()>;

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn sleep_until(&mut self, tick: Instant) {
        std::thread::sleep(tick.saturating_duration_since(Instant::now()));
    }
}

/// A rival on a kernel socket.
trait SocketServer: Transport {
    /// Returns each packet to its sender, as soon as it can.
    fn echo(self) -> Result<Infallible>;
}

pub fn serve(role: &Role) -> Result<Infallible> {
    let socket = || socket::bind(role.address);
    match (role.program, role.game) {
        (Program::Recvfrom, _) => run(role, recvfrom::Server::new(socket()?)),
        (Program::Recvmmsg, _) => run(role, recvmmsg::Server::new(socket()?)),
        (Program::IoUring, _) => run(role, io_uring::Server::new(socket()?, role.game)?),
        (Program::Tokio, _) => run(role, tokio::Server::new(socket()?)?),
        (Program::Libxdp, None) => libxdp::echo(&role.iface),
        (Program::Libxdp, Some(rules)) => game::play(rules, role.phase, libxdp::Server::new(&role.iface)?),
        (Program::Node, Some(rules)) => game::play(rules, role.phase, node::Server::attach(role.address.port())?),
        (Program::SlowNode, _) => slow::on_net64(),
        (Program::SlowSocket, _) => slow::on_socket(&socket()?),
        (Program::Node, None) => bail!("`net64 echo` is the node that echoes"),
    }
}

fn run(role: &Role, server: impl SocketServer) -> Result<Infallible> {
    match role.game {
        Some(rules) => game::play(rules, role.phase, server),
        None => {
            println!("{READY}");
            server.echo()
        }
    }
}
