//! A player in a test: the real client, behind a link of its own.

use std::net::SocketAddr;
use std::time::Duration;

use net64_testkit::Network;
use net64_world::client::{Client, Connection, Habits, Pilot};
use net64_world::sim::{Body, Input};
use net64_world::wire::{TICKS_PER_PACKET, Ticket};

use crate::link::{LinkProfile, Pipe};

/// The port on which the shards are served.
pub const PORT: u16 = 7777;

/// How much of the client runs.
enum ClientKind {
    /// Only the connection, as in a bot.
    Bare(Box<Connection>),
    /// The whole client, with prediction and dead reckoning.
    Predicting(Box<Client>),
}

impl ClientKind {
    fn new(ticket: Ticket, predicts: bool) -> Self {
        if predicts { Self::Predicting(Client::new(ticket).into()) } else { Self::Bare(Connection::new(ticket).into()) }
    }
}

/// Byte counts of a client's link, with IP and UDP headers.
#[derive(Clone, Copy)]
pub struct LinkBytes {
    pub up: u64,
    pub down: u64,
}

pub struct TestClient {
    pub name: String,
    pub address: SocketAddr,
    /// The bot that sets `input`, if there is one.
    pub pilot: Option<Pilot>,
    pub input: Input,
    pub link: LinkProfile,
    /// While this is `Some`, every datagram that the client sends is added to it.
    pub sent: Option<Vec<Vec<u8>>>,
    /// While this is `Some`, every datagram that a shard sends to the client is added to it.
    pub received: Option<Vec<Vec<u8>>>,
    /// While this is set, the client neither sends nor reconnects.
    pub is_away: bool,
    kind: ClientKind,
    up: Pipe,
    down: Pipe,
    ticks: u32,
    random: fastrand::Rng,
}

impl TestClient {
    pub(crate) fn new(
        ticket: Ticket,
        address: SocketAddr,
        habits: Option<Habits>,
        predicts: bool,
        link: LinkProfile,
        seed: u64,
    ) -> Self {
        Self {
            name: ticket.token.name.to_string(),
            address,
            pilot: habits.map(|habits| Pilot::new(habits, seed)),
            input: Input::default(),
            link,
            sent: None,
            received: None,
            is_away: false,
            kind: ClientKind::new(ticket, predicts),
            up: Pipe::default(),
            down: Pipe::default(),
            ticks: 0,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn connection(&self) -> &Connection {
        match &self.kind {
            ClientKind::Bare(connection) => connection,
            ClientKind::Predicting(client) => &client.connection,
        }
    }

    pub fn connection_mut(&mut self) -> &mut Connection {
        match &mut self.kind {
            ClientKind::Bare(connection) => connection,
            ClientKind::Predicting(client) => &mut client.connection,
        }
    }

    /// Returns the whole client.
    ///
    /// # Panics
    ///
    /// Panics unless the client was made to predict.
    pub fn predicting(&self) -> &Client {
        let ClientKind::Predicting(client) = &self.kind else { panic!("{} does not predict", self.name) };
        client
    }

    /// Returns the client's character, once it is in.
    pub fn character(&self) -> Option<u32> {
        self.connection().welcome.map(|welcome| welcome.character)
    }

    /// Returns the player's body as the client believes it to be.
    pub fn body(&self) -> Body {
        let predicted = if let ClientKind::Predicting(client) = &self.kind { client.body() } else { None };
        predicted.unwrap_or(self.connection().body)
    }

    /// Takes the player's hands off the controls.
    pub fn stand_still(&mut self) {
        self.pilot = None;
        self.input = Input::default();
    }

    /// Starts to keep the client's datagrams in `sent` and `received`.
    pub fn capture(&mut self) {
        self.sent = Some(Vec::new());
        self.received = Some(Vec::new());
    }

    /// How long a datagram for the client would have to wait for its link.
    pub fn backlog(&self, network: &Network) -> Duration {
        self.down.backlog(network.elapsed())
    }

    /// How many bytes have gone over the client's link.
    pub fn bytes(&self) -> LinkBytes {
        LinkBytes { up: self.up.bytes(), down: self.down.bytes() }
    }

    pub(crate) fn should_reconnect(&self) -> bool {
        self.connection().has_timed_out() && self.connection().disconnect_reason.is_none() && !self.is_away
    }

    pub(crate) fn reconnect(&mut self, ticket: Ticket, address: SocketAddr) {
        self.kind = ClientKind::new(ticket, matches!(self.kind, ClientKind::Predicting(_)));
        self.address = address;
        self.up = Pipe::default();
        self.down = Pipe::default();
    }

    pub(crate) fn tick(&mut self, network: &mut Network) {
        self.receive(network);

        if self.ticks.is_multiple_of(TICKS_PER_PACKET as u32)
            && let Some(mut pilot) = self.pilot.take()
        {
            self.input = pilot.steer(&self.body(), self.connection_mut(), TICKS_PER_PACKET as u32);
            self.pilot = Some(pilot);
        }
        self.ticks += 1;

        self.send(network);
    }

    fn receive(&mut self, network: &mut Network) {
        let now = network.elapsed();
        while let Some(datagram) = network.recv(self.address) {
            if let Some(received) = &mut self.received {
                received.push(datagram.clone());
            }
            self.down.push(datagram, &self.link, now, &mut self.random);
        }

        while let Some(datagram) = self.down.pop(now) {
            match &mut self.kind {
                ClientKind::Bare(connection) => _ = connection.receive(&datagram),
                ClientKind::Predicting(client) => client.receive(&datagram),
            }
        }
    }

    fn send(&mut self, network: &mut Network) {
        let now = network.elapsed();
        let datagram = match &mut self.kind {
            ClientKind::Bare(connection) => connection.tick(self.input),
            ClientKind::Predicting(client) => client.tick(self.input),
        };
        if let Some(datagram) = datagram
            && !self.is_away
        {
            if let Some(sent) = &mut self.sent {
                sent.push(datagram.to_vec());
            }
            self.up.push(datagram.to_vec(), &self.link, now, &mut self.random);
        }

        while let Some(datagram) = self.up.pop(now) {
            network.send(self.address, PORT, &datagram);
        }
    }
}
