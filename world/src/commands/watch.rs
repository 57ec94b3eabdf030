//! `net64-world watch`: a map of the whole world. It is a node too, which gets no players and asks each shard what it
//! has.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use glam::DVec3;
use net64_node::{Event, Node, NodeId, Outbox};
use net64_world::messages::{self, PeerMessage, SHARD_PREFIX, SendQueue, ShardStatus};
use net64_world::sim::{EntityId, Kind, Sample, Shot, Terrain};
use net64_world::space::{Frame, Geodetic, MAX_SHARDS, Owners};
use net64_world::view::{MapContent, Marker};
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::screen::{self, Screen};
use super::ticker::Ticker;

/// The screen is drawn once in this many ticks.
const TICKS_PER_FRAME: u32 = 6;

/// Players fly above the map, so a query reaches this many metres further than its corners.
const QUERY_MARGIN: f64 = 300.0;

#[derive(clap::Args)]
pub struct Args {
    /// Where to look, in degrees north and east. `g` goes to a player
    #[arg(long, value_name = "LAT,LON", default_value = "0,0", allow_hyphen_values = true)]
    at: Geodetic,
    #[command(flatten)]
    screen: screen::Options,
}

/// A shard's answer to the last query.
#[derive(Default)]
struct Report {
    status: ShardStatus,
    entities: Vec<(EntityId, Sample)>,
}

impl Report {
    fn add(&mut self, message: PeerMessage) {
        match message {
            // Each answer begins with a status.
            PeerMessage::Status(status) => *self = Self { status, entities: Vec::new() },
            PeerMessage::Ghost(id, sample) => self.entities.push((id, sample)),
            _ => {}
        }
    }

    fn marker(&self, kind: Kind, sample: &Sample) -> Marker {
        let position = match kind {
            Kind::Shot => Shot::position(sample, self.status.now.since(sample.tick).into()),
            _ => sample.position(),
        };
        screen::marker(kind, sample.mode, self.status.shard, position, sample.velocity().normalize_or_zero())
    }
}

type Reports = BTreeMap<NodeId, Report>;

pub fn run(Args { at, screen }: Args) -> Result<()> {
    let (mut inbox, mut out) = Node::builder().name("world-watch").draining().timeout(Duration::ZERO).attach()?;
    let mut screen = Screen::open(screen, 8.0)?;
    let mut ticker = Ticker::new();
    let mut centre = at.to_ecef();
    let mut reports = Reports::new();
    let mut visits = 0;

    while let Some(keys) = screen.keys() {
        for key in keys {
            let step = screen.inner_radius() / 2.0;
            centre = match key {
                KeyCode::Left | KeyCode::Char('h') => pan(centre, -step, 0.0),
                KeyCode::Right | KeyCode::Char('l') => pan(centre, step, 0.0),
                KeyCode::Up | KeyCode::Char('k') => pan(centre, 0.0, step),
                KeyCode::Down | KeyCode::Char('j') => pan(centre, 0.0, -step),
                KeyCode::Char('g') => {
                    visits += 1;
                    let players = reports.values().filter_map(|report| report.status.player_position);
                    players.cycle().nth(visits).map_or(centre, DVec3::from)
                }
                _ => centre,
            };
        }

        query_shards(centre, screen.outer_radius() + QUERY_MARGIN, &mut out);
        for _ in 0..TICKS_PER_FRAME {
            ticker.wait();
        }
        for event in &inbox.try_recv()? {
            match event {
                Event::Message { from, payload, .. } => {
                    for message in messages::decode(payload) {
                        reports.entry(from).or_default().add(message);
                    }
                }
                Event::NodeLeft { node, .. } => _ = reports.remove(&node),
                _ => {}
            }
        }
        draw(&mut screen, centre, &reports)?;
    }
    Ok(())
}

/// Returns the point that is so many metres east and north of the surface below `centre`.
fn pan(centre: DVec3, east: f64, north: f64) -> DVec3 {
    let frame = Frame::at(Geodetic { height: 0.0, ..Geodetic::of_ecef(centre) });
    frame.to_ecef(DVec3::new(east, north, 0.0))
}

fn query_shards(centre: DVec3, radius: f64, out: &mut Outbox) {
    for shard in out.nodes().into_iter().filter(|node| node.name.starts_with(SHARD_PREFIX)) {
        let mut queue = SendQueue::default();
        queue.push(&PeerMessage::Query { centre: centre.into(), radius });
        queue.send(shard.id, out);
    }
    out.flush();
}

/// Returns a marker for each entity. The items come first, so that everything else is drawn over them.
fn markers(reports: &Reports) -> Vec<Marker> {
    let mut items = Vec::new();
    let mut others = Vec::new();
    for report in reports.values() {
        for (id, sample) in &report.entities {
            let list = if id.kind() == Kind::Item { &mut items } else { &mut others };
            list.push(report.marker(id.kind(), sample));
        }
    }
    items.append(&mut others);
    items
}

fn draw(screen: &mut Screen, centre: DVec3, reports: &Reports) -> Result<()> {
    const KEYS: &str = "arrows pan  g go to a player";
    let mut statuses: Vec<_> = reports.values().map(|report| report.status).collect();
    statuses.sort_by_key(|status| status.shard);
    let Some(&ShardStatus { seed, shards, .. }) = statuses.first() else {
        return screen.draw(None, "waiting for a shard".into(), KEYS);
    };

    let metres_per_pixel = screen.metres_per_pixel();
    let players: u64 = statuses.iter().map(|status| u64::from(status.players)).sum();
    let mut line =
        Line::from(format!("{players} players  {}  {metres_per_pixel:.1} m a pixel ", screen::place(centre)));
    let mut loads = [0; MAX_SHARDS as usize];
    for &ShardStatus { shard, players, load, .. } in &statuses {
        line.push_span(format!(" ■ {shard}: {players} at {load}%").fg(screen.colour_of_shard(shard)));
        loads[usize::from(shard % MAX_SHARDS)] = load;
    }

    let content = MapContent {
        centre,
        metres_per_pixel,
        terrain: Terrain { seed },
        owners: Owners::new(shards),
        loads: &loads,
        markers: &markers(reports),
    };
    screen.draw(Some(&content), line, KEYS)
}
