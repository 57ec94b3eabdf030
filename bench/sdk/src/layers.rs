//! One echo server at each depth of porting: on a plain socket, behind the bridge, on the socket layer, and on events.

use std::convert::Infallible;
use std::io;
use std::net::UdpSocket;
use std::time::Instant;

use anyhow::Result;
use net64_bench_kit::{Run, Summary, print_table};
use net64_node::{Node, WaitStrategy};

use crate::deployment::{Deployment, PORT};

/// How many clients send at once when the server is busy.
const CLIENTS: usize = 64;
/// Where the server listens when the bridge is in front of it.
const BEHIND_BRIDGE: &str = "127.0.0.1:7778";

/// The echo servers that a copy of this program can be.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Server {
    /// A `UdpSocket` on the public port
    Plain,
    /// A `UdpSocket` on loopback, for the bridge
    BehindBridge,
    /// The SDK's `Socket`
    Socket,
    /// The SDK's `Socket`, with its sends buffered
    Buffered,
}

/// Echoes for ever. This is a macro because the two kinds of socket have the same methods, but share no trait.
macro_rules! echo {
    ($socket:expr) => {{
        let socket = $socket;
        let mut buffer = [0; 1500];
        println!("echoing");
        loop {
            let (len, peer) = socket.recv_from(&mut buffer)?;
            socket.send_to(&buffer[..len], peer)?;
        }
    }};
}

impl Server {
    pub fn serve(self) -> io::Result<Infallible> {
        match self {
            Self::Plain => echo!(UdpSocket::bind(("0.0.0.0", PORT))?),
            Self::BehindBridge => echo!(UdpSocket::bind(BEHIND_BRIDGE)?),
            Self::Socket | Self::Buffered => {
                let socket = Node::builder().wait(WaitStrategy::Sleep).socket()?;
                socket.set_buffered(matches!(self, Self::Buffered));
                echo!(socket)
            }
        }
    }
}

/// How far a server has been ported to Net64.
#[derive(Clone, Copy, PartialEq)]
enum Layer {
    UdpSocket,
    Bridge,
    Socket,
    BufferedSocket,
    Events,
}

impl Layer {
    /// Every layer. The first is the one with which the others are compared.
    const ALL: [Self; 5] = [Self::UdpSocket, Self::Bridge, Self::Socket, Self::BufferedSocket, Self::Events];

    fn name(self) -> &'static str {
        match self {
            Self::UdpSocket => "UdpSocket",
            Self::Bridge => "UdpSocket behind the bridge",
            Self::Socket => "Socket",
            Self::BufferedSocket => "Socket, buffered",
            Self::Events => "Inbox and Outbox",
        }
    }

    fn uses_router(self) -> bool {
        self != Self::UdpSocket
    }

    /// Starts the processes that echo at this layer.
    fn deploy(self, run: &Run) -> Result<Deployment> {
        let mut deployment = Deployment::new(run)?;
        if self.uses_router() {
            deployment.start_router("sleep")?;
        }

        let this_program = std::env::current_exe()?;
        match self {
            Self::UdpSocket => deployment.start(this_program, "--serve plain", "echoing")?,
            Self::Bridge => {
                deployment.start(this_program, "--serve behind-bridge", "echoing")?;
                deployment.start_net64(&format!("bridge --to {BEHIND_BRIDGE}"), "bridging")?;
            }
            Self::Socket => deployment.start(this_program, "--serve socket", "echoing")?,
            Self::BufferedSocket => deployment.start(this_program, "--serve buffered", "echoing")?,
            Self::Events => deployment.start_net64("echo --wait sleep", "echoing")?,
        }
        Ok(deployment)
    }
}

/// A running server and its clients.
struct Contender {
    layer: Layer,
    deployment: Deployment,
    clients: Vec<UdpSocket>,
}

/// What a series of exchanges cost, in microseconds.
struct Cost {
    /// The median time of an exchange.
    exchange: f64,
    /// The CPU time of the server's processes for each echo.
    cpu_per_echo: f64,
}

/// The figures of one turn.
struct Sample {
    one_client: Cost,
    all_clients: Cost,
}

impl Contender {
    fn start(run: &Run, layer: Layer) -> Result<Self> {
        let deployment = layer.deploy(run)?;
        let clients = (0..CLIENTS).map(|_| deployment.client()).collect::<Result<_>>()?;
        let contender = Self { layer, deployment, clients };
        // Every layer has accepted a client after its second exchange.
        for _ in 0..3 {
            contender.exchange(CLIENTS)?;
        }
        Ok(contender)
    }

    /// Sends one packet from each of so many clients, and waits for all the echoes.
    fn exchange(&self, clients: usize) -> io::Result<()> {
        for client in &self.clients[..clients] {
            client.send(&[7; 64])?;
        }
        for client in &self.clients[..clients] {
            client.recv(&mut [0; 64])?;
        }
        Ok(())
    }

    /// Repeats the exchange with so many clients for the length of a round.
    fn measure(&self, run: &Run, clients: usize) -> Result<Cost> {
        let start = Instant::now();
        let cpu_before = self.deployment.cpu_time()?;
        let mut times = Vec::new();
        while times.is_empty() || start.elapsed() < run.round_time {
            let sent = Instant::now();
            self.exchange(clients)?;
            times.push(sent.elapsed().as_secs_f64() * 1e6);
        }

        let cpu = self.deployment.cpu_time()? - cpu_before;
        let cpu_per_echo = cpu.as_secs_f64() * 1e6 / (times.len() * clients) as f64;
        Ok(Cost { exchange: Summary::of(times).median, cpu_per_echo })
    }
}

pub fn measure(run: &Run) -> Result<()> {
    let mut contenders = Vec::new();
    for layer in Layer::ALL {
        contenders.push(Contender::start(run, layer)?);
    }
    let results = run.interleave(&mut contenders, |contender| {
        Ok(Sample { one_client: contender.measure(run, 1)?, all_clients: contender.measure(run, CLIENTS)? })
    })?;

    let round_trip = |sample: &Sample| sample.one_client.exchange;
    let cpu = |sample: &Sample| sample.all_clients.cpu_per_echo;
    let plain = &results[0];
    let mut rows = Vec::new();
    for (contender, samples) in contenders.iter().zip(&results) {
        if contender.layer.uses_router() {
            // This fails if the packets took another path than the one to be measured.
            contender.deployment.packets_sent_by_xdp()?;
        }
        rows.push(vec![
            contender.layer.name().to_owned(),
            Summary::by(samples, round_trip).to_string(),
            Summary::ratio(samples, plain, round_trip).to_string(),
            Summary::by(samples, cpu).to_string(),
            Summary::ratio(samples, plain, cpu).to_string(),
        ]);
    }

    print!("\nMicroseconds for an echo of 64 bytes, with every process of the server's on one core\n");
    print_table(&["server", "round trip, one client", "ratio", &format!("CPU, {CLIENTS} clients"), "ratio"], &rows);
    Ok(())
}
