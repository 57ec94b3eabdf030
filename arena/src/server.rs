//! One node of the arena. It has no code for a deploy: when the node is drained, [`Rooms`] moves its matches to another.

use std::net::SocketAddr;
use std::time::Instant;

use net64_node::{Builder, Error, Event, Inbox, Outbox, Rooms};

use crate::game::{Match, Request, TICK_RATE, encode};

const TICKS_PER_HEARTBEAT: u64 = 5 * TICK_RATE as u64;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Settings {
    /// The port for players
    #[arg(long, default_value_t = 7777)]
    pub port: u16,
    /// The port that lists the rooms, for server browsers
    #[arg(long, default_value_t = 7778)]
    pub query_port: u16,
    /// The master server, which gets a heartbeat from the query port every five seconds
    #[arg(long)]
    pub master: Option<SocketAddr>,
}

pub struct Server {
    settings: Settings,
    inbox: Inbox,
    out: Outbox,
    rooms: Rooms<Match>,
}

impl Server {
    pub fn attach(node: Builder, settings: Settings) -> Result<Self, Error> {
        // With cookies, the router lets no player in who has not shown that its address is its own.
        let (inbox, mut out) = node.pool(settings.port).pool(settings.query_port).cookies().attach()?;
        let rooms = Rooms::new(&mut out, |_name, saved| Match::open(saved))?;
        Ok(Self { settings, inbox, out, rooms })
    }

    /// Waits for one batch of events, or until `deadline`.
    pub fn receive(&mut self, deadline: Instant) -> Result<(), Error> {
        let Self { settings, inbox, out, rooms } = self;
        for event in &inbox.recv_until(deadline)? {
            rooms.handle(out, &event);
            let Event::Packet { session, payload, info, .. } = event else { continue };

            if info.local_addr().port() == settings.query_port {
                // A query's sender may be forged, so its session stays pending. The answer is then limited to three times
                // the query's size, and a browser pads that.
                let names = Vec::from_iter(rooms.directory().map(|(name, _)| name)).join("\n");
                _ = out.send(session, &names.as_bytes()[..names.len().min(3 * payload.len()).min(1200)]);
                continue;
            }
            match postcard::from_bytes(payload) {
                // This fails only for a name that is too long. The session then expires.
                Ok(Request::Join { room, name }) => _ = rooms.join(out, session, room, name.as_bytes()),
                Ok(Request::Leave) => {
                    rooms.leave(out, session);
                    out.close(session);
                }
                _ => rooms.deliver(out, session, payload),
            }
        }
        out.flush();
        Ok(())
    }

    /// A send fails while the router restarts. The next view or heartbeat makes up for that.
    pub fn tick(&mut self, number: u64) {
        let Self { settings, out, rooms, .. } = self;
        for (game, members) in rooms.iter_mut() {
            _ = out.broadcast(members, &encode(&game.tick()));
        }
        if let Some(master) = settings.master.filter(|_| number.is_multiple_of(TICKS_PER_HEARTBEAT)) {
            _ = out.send_first_from_port(settings.query_port, master, b"heartbeat");
        }
        rooms.tick(out);
        out.flush();
    }
}
