//! `net64-world play`: a game client in a terminal.

use anyhow::{Result, anyhow, bail};
use glam::DVec3;
use net64_world::client::Client;
use net64_world::sim::{Mode, Tick};
use net64_world::space::Owners;
use net64_world::view::{MapContent, Marker};
use net64_world::wire::{INVENTORY_SIZE, Name, Ticket};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::folder::Folder;
use super::keyboard::{KEYS_IN_FLIGHT, KEYS_ON_FOOT, Keyboard};
use super::screen::{self, Screen};
use super::socket::{ClientSocket, Server};
use super::ticker::Ticker;
use super::ticket::fresh_ticket;

/// The screen is drawn once in this many ticks.
const TICKS_PER_FRAME: u32 = 2;

#[derive(clap::Args)]
pub struct Args {
    /// The character, which is made at its first login [default: your user name]
    name: Option<Name>,
    /// Log in with this, from `net64-world ticket`, and not with the secret in the world's folder. It cannot reconnect
    #[arg(long, env = "NET64_WORLD_TICKET", hide_env_values = true, conflicts_with = "name")]
    ticket: Option<Ticket>,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    screen: screen::Options,
}

pub fn run(Args { name, mut ticket, server, folder, screen }: Args) -> Result<()> {
    let secret = if ticket.is_some() { None } else { Some(folder.secret()?) };
    let name = match (name, &ticket) {
        (Some(name), _) => name,
        (None, Some(ticket)) => ticket.token.name,
        (None, None) => default_name()?,
    };
    // A ticket works once, so only a player who has the secret can connect a second time.
    let mut connect = |attempt: usize| {
        let ticket = match (ticket.take(), &secret) {
            (Some(ticket), _) => ticket,
            (None, Some(secret)) => fresh_ticket(secret, name),
            (None, None) => bail!("{} does not answer; try again with a new ticket", server.for_attempt(0)),
        };
        Ok((ClientSocket::open(server.for_attempt(attempt))?, Client::new(ticket)))
    };

    let mut attempt = 0;
    let (mut socket, mut client) = connect(attempt)?;
    let mut screen = Screen::open(screen, 1.5)?;
    let mut ticker = Ticker::new();
    let mut keyboard = Keyboard::default();
    let mut centre = DVec3::ZERO;
    while let Some(keys) = screen.keys() {
        let wake = ticker.wait();
        let was_playing = client.body().is_some();
        socket.drain(|datagram| client.receive(datagram));

        if let Some(reason) = client.connection.disconnect_reason {
            bail!("{reason}");
        } else if client.connection.has_timed_out() {
            attempt += 1;
            (socket, client) = connect(attempt)?;
        } else if !was_playing {
            keyboard = Keyboard::new(client.body().is_some_and(|body| body.mode() == Mode::Flying));
        }

        for key in keys {
            keyboard.press(key, &mut client);
        }
        // Missed ticks are made up for, so a terminal that was slow to take the last frame costs no input.
        for _ in 0..wake.elapsed.min(Tick::RATE / 2) {
            if let Some(datagram) = client.tick(keyboard.tick()) {
                socket.send(datagram);
            }
        }
        if wake.now.0 % TICKS_PER_FRAME < wake.elapsed {
            draw(&mut screen, &client, &mut centre, &format!("{name} at {}", server.for_attempt(attempt)))?;
        }
    }

    if let Some(datagram) = client.connection.leave() {
        socket.send(datagram);
    }
    Ok(())
}

/// Returns the user's name if a character can have it, or else "player".
fn default_name() -> Result<Name> {
    let user = std::env::var("USER").unwrap_or_default();
    user.parse().or_else(|_| "player".parse()).map_err(|reason: String| anyhow!(reason))
}

fn draw(screen: &mut Screen, client: &Client, centre: &mut DVec3, title: &str) -> Result<()> {
    let connection = &client.connection;
    let (Some(pose), Some(body), Some(terrain), Some(welcome)) =
        (client.pose(), client.body(), client.terrain(), connection.welcome)
    else {
        return screen.draw(None, format!("logging in as {title}").into(), "");
    };

    // The map keeps still until the player nears its edge, so that a frame is a few cells and not a whole screen.
    if terrain.ground(pose.position).distance(*centre) > 0.55 * screen.inner_radius() {
        *centre = terrain.ground(pose.position);
    }

    let owners = Owners::new(welcome.shards);
    let mut markers = Vec::new();
    for (id, other) in client.others() {
        let mode = connection.entities().find(|&(known, _)| known == id).map_or(Mode::Idle, |(_, sample)| sample.mode);
        let heading = other.orientation * DVec3::X;
        markers.push(screen::marker(id.kind(), mode, owners.at(other.position), other.position, heading));
    }
    let heading = pose.orientation * DVec3::X;
    markers.push(Marker { position: pose.position, colour: [1.0; 3], heading, tail_pixels: 4 });

    let facts = format!(
        "  {}  {:?} {:.0} m/s, {:.0} m up  items {}/{INVENTORY_SIZE}  {:.0} ms  ",
        screen::place(pose.position),
        body.mode(),
        body.velocity().length(),
        terrain.footing(body.position()).clearance.abs(),
        connection.inventory.len(),
        1e3 * connection.round_trip / f64::from(Tick::RATE),
    );
    let warning = match connection.refusal {
        _ if connection.is_paused => "paused until the world can be saved".to_owned(),
        Some(refusal) => refusal.to_string(),
        None => String::new(),
    };
    let shard = format!("shard {}", connection.shard).fg(screen.colour_of_shard(connection.shard));
    let content = MapContent {
        centre: *centre,
        metres_per_pixel: screen.metres_per_pixel(),
        terrain,
        owners,
        loads: &connection.loads,
        markers: &markers,
    };
    let keys = if body.mode() == Mode::Flying { KEYS_IN_FLIGHT } else { KEYS_ON_FOOT };
    screen.draw(Some(&content), Line::from_iter([shard, facts.into(), warning.yellow()]), keys)
}
