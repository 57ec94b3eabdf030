//! A scripted player of Teeworlds 0.7. It joins, and then runs about and shoots.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use libtw2_net::Timestamp;
use libtw2_net::connection7::{Callback, Connection, ReceiveChunk};
use libtw2_packer::{Unpacker, with_packer};
use libtw2_warn::Ignore;

const VERSION: &str = "0.7 802f1be60a05665f";
const CLIENT_VERSION: i32 = 0x0705;
const PACKET_BYTES: usize = 1400;

/// A message's first number: its id, and a bit that tells the engine's messages from the game's.
const fn engine(id: i32) -> i32 {
    id << 1 | 1
}
const fn game(id: i32) -> i32 {
    id << 1
}
const INFO: i32 = engine(1);
const MAP_CHANGE: i32 = engine(2);
const CONNECTION_READY: i32 = engine(5);
const SNAPSHOT_PART: i32 = engine(6);
const EMPTY_SNAPSHOT: i32 = engine(7);
const SNAPSHOT: i32 = engine(8);
const READY: i32 = engine(18);
const ENTER_GAME: i32 = engine(19);
const INPUT: i32 = engine(20);
const READY_TO_ENTER: i32 = game(8);
const START_INFO: i32 = game(27);

pub struct Tee {
    connection: Connection,
    wire: Wire,
    random: fastrand::Rng,
    /// The server's tick in the last snapshot.
    tick: Option<i32>,
    direction: i32,
    /// The presses and releases of the trigger so far.
    fire: i32,
    pub snapshots: u64,
}

/// The socket and the clock of a [`Connection`].
struct Wire {
    socket: UdpSocket,
    start: Instant,
}

impl Callback for Wire {
    type Error = io::Error;

    fn secure_random(&mut self, buffer: &mut [u8]) {
        fastrand::fill(buffer);
    }

    fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        self.socket.send(packet).map(drop)
    }

    fn time(&mut self) -> Timestamp {
        Timestamp::from_usecs_since_epoch(self.start.elapsed().as_micros() as u64)
    }
}

impl Tee {
    /// Starts to join. Call it in the clients' namespace.
    pub fn new(server: SocketAddr, seed: u64) -> Result<Self> {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        socket.connect(server)?;
        socket.set_nonblocking(true)?;
        let mut wire = Wire { socket, start: Instant::now() };
        let mut connection = Connection::new();
        connection.connect(&mut wire)?;
        let random = fastrand::Rng::with_seed(seed);
        Ok(Self { connection, wire, random, tick: None, direction: 0, fire: 0, snapshots: 0 })
    }

    /// Reads what the server has sent, and answers it. Once in the game, it also sends an input.
    pub fn step(&mut self) -> Result<()> {
        let mut packet = [0; PACKET_BYTES];
        let mut unpacked = [0; PACKET_BYTES];
        while let Ok(len) = self.wire.socket.recv(&mut packet) {
            let (chunks, outcome) =
                self.connection.feed(&mut self.wire, &mut Ignore, &packet[..len], &mut unpacked[..]);
            outcome?;
            for chunk in chunks {
                match chunk {
                    ReceiveChunk::Ready => self.send(INFO, &[VERSION, ""], &[CLIENT_VERSION])?,
                    ReceiveChunk::Connected(message, _) => self.answer(message)?,
                    ReceiveChunk::Disconnect(reason) => bail!("a player was put out: {}", reason.escape_ascii()),
                    ReceiveChunk::Connless(_) => {}
                }
            }
        }
        if let Some(tick) = self.tick {
            self.send_input(tick)?;
        }
        Ok(self.connection.tick(&mut self.wire)?)
    }

    fn answer(&mut self, message: &[u8]) -> Result<()> {
        let mut numbers = Unpacker::new(message);
        match numbers.read_int(&mut Ignore) {
            Ok(MAP_CHANGE) => self.send(READY, &[], &[]),
            // The name and the clan. Then zeros serve for the country, the skin's six parts, and their colours.
            Ok(CONNECTION_READY) => self.send(START_INFO, &["tee", ""], &[0; 19]),
            Ok(READY_TO_ENTER) => self.send(ENTER_GAME, &[], &[]),
            Ok(SNAPSHOT_PART | EMPTY_SNAPSHOT | SNAPSHOT) => {
                let tick = numbers.read_int(&mut Ignore).ok();
                self.snapshots += u64::from(std::mem::replace(&mut self.tick, tick) != tick);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn send_input(&mut self, tick: i32) -> Result<()> {
        if self.random.u8(..25) == 0 {
            self.direction = self.random.i32(-1..=1);
            self.fire = (self.fire + 1) % 64;
        }
        let jump = (self.random.u8(..25) == 0).into();
        let input =
            [self.direction, self.random.i32(-99..=99), self.random.i32(-99..=99), jump, self.fire, 0, 0, 0, 0, 0];
        let header = [tick, tick + 3, size_of_val(&input) as i32];
        self.send(INPUT, &[], &[&header[..], &input, &[0]].concat())
    }

    /// Sends a message that has these strings, and then these numbers. Any but an input is sent reliably.
    fn send(&mut self, id: i32, strings: &[&str], numbers: &[i32]) -> Result<()> {
        let mut buffer = [0; PACKET_BYTES];
        let message = with_packer(&mut buffer[..], |mut packer| {
            packer.write_int(id).ok()?;
            strings.iter().try_for_each(|string| packer.write_string(string.as_bytes())).ok()?;
            numbers.iter().try_for_each(|&number| packer.write_int(number)).ok()?;
            Some(packer.written())
        });
        let message = message.ok_or_else(|| anyhow!("a message is too long"))?;
        self.connection.send(&mut self.wire, message, id != INPUT).map_err(|error| anyhow!("{error:?}"))?;
        Ok(self.connection.flush(&mut self.wire)?)
    }
}
