//! The servers that are part of this program: each rival, and Net64's game node. The harness starts copies of itself.

mod game;
mod io_uring;
mod libxdp;
mod node;
mod recvfrom;
mod recvmmsg;
pub mod select;
pub mod slow;
mod socket;
mod tokio;
mod xsk;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

pub use self::game::{GameRules, SNAPSHOT_BYTES};

/// What a server prints once it serves.
pub const READY: &str = "serving";

/// What a server on libxdp prints if its socket is in zero-copy mode.
pub const ZERO_COPY: &str = "in zero-copy mode";

/// The size of a buffer that holds any datagram within the MTU. It is not a power of two, which would crowd the payloads
/// into few cache sets.
const DATAGRAM_BYTES: usize = 1472;

/// The servers that a copy of this program can be.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Program {
    Recvfrom,
    Select,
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
pub struct ServerSpec {
    pub program: Program,
    pub iface: String,
    pub address: SocketAddr,
    /// The game that the server plays. Without one, it echoes.
    pub game: Option<GameRules>,
    /// How far into each period the server's tick falls.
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

    /// Waits for the tick. Returns true if it has ended early, because there is input that it wants read now.
    fn wait_for_input(&mut self, tick: Instant) -> Result<bool> {
        std::thread::sleep(tick.saturating_duration_since(Instant::now()));
        Ok(false)
    }
}

/// A rival on a kernel socket.
trait SocketServer: Transport {
    /// Returns each packet to its sender, as soon as it can.
    fn echo(self) -> Result<Infallible>;
}

/// Runs the server that `spec` describes, until it fails.
pub fn serve(spec: &ServerSpec) -> Result<Infallible> {
    let socket = || socket::bind(spec.address);
    match (spec.program, spec.game) {
        (Program::Recvfrom, _) => run(spec, recvfrom::Server::new(socket()?)?),
        (Program::Select, Some(rules)) => {
            game::play(rules, spec.phase, select::Server::new(recvfrom::Server::new(socket()?)?))
        }
        (Program::Select, None) => bail!("the server in `select` only plays games"),
        (Program::Recvmmsg, _) => run(spec, recvmmsg::Server::new(socket()?)),
        (Program::IoUring, _) => run(spec, io_uring::Server::new(socket()?, spec.game)?),
        (Program::Tokio, _) => run(spec, tokio::Server::new(socket()?)?),
        (Program::Libxdp, None) => libxdp::echo(&spec.iface),
        (Program::Libxdp, Some(rules)) => game::play(rules, spec.phase, libxdp::Server::new(&spec.iface)?),
        (Program::Node, Some(rules)) => game::play(rules, spec.phase, node::Server::attach(spec.address.port())?),
        (Program::SlowNode, _) => slow::on_net64(),
        (Program::SlowSocket, _) => slow::on_socket(&socket()?),
        (Program::Node, None) => bail!("`net64 echo` is the node that echoes"),
    }
}

fn run(spec: &ServerSpec, server: impl SocketServer) -> Result<Infallible> {
    match spec.game {
        Some(rules) => game::play(rules, spec.phase, server),
        None => {
            println!("{READY}");
            server.echo()
        }
    }
}
