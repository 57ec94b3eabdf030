//! Measuring how far what a player is shown is from the truth, and how smoothly it moves.

use std::collections::HashMap;
use std::time::Duration;

use glam::DVec3;
use net64_world::client::Client;
use net64_world::sim::{EntityId, Kind, Mode, STEP};

use crate::world::TestWorld;

/// What one player was shown. Each list has a distance in metres for each entity in each frame, and is sorted.
#[derive(Default)]
pub struct Experience {
    /// How far another flyer is drawn from where it is on its shard at that moment.
    pub flyer_errors: Vec<f64>,
    /// How far another player on foot is drawn from where it is on its shard at that moment.
    pub walker_errors: Vec<f64>,
    /// How far another player is drawn from where its last two frames would have put it.
    pub jumps: Vec<f64>,
    /// How far the player itself is drawn from where it is now predicted to be.
    pub own_errors: Vec<f64>,
    /// How far the player itself is drawn from where its last frame and its velocity would have put it.
    pub own_jumps: Vec<f64>,
    pub corrections: u64,
    pub longest_backlog: Duration,
    pub snapshots_per_second: f64,
    /// What the client sent, with IP and UDP headers.
    pub bytes_up_per_second: f64,
    /// What the client was sent, with IP and UDP headers.
    pub bytes_down_per_second: f64,
}

/// Where another player was drawn in the last two frames.
#[derive(Clone, Copy)]
struct Trail {
    last: DVec3,
    before_last: Option<DVec3>,
}

type Trails = HashMap<EntityId, Trail>;

impl Experience {
    /// Runs the world for so many seconds, and watches the client with this index, which must be one that predicts.
    pub fn of(world: &mut TestWorld, index: usize, seconds: f64) -> Self {
        let corrections_before = world.clients[index].predicting().corrections();
        let snapshots_before = world.clients[index].connection().snapshots;
        let bytes_before = world.clients[index].bytes();

        let mut this = Self::default();
        let mut trails = Trails::new();
        let mut last_drawn = None;
        for _ in 0..(seconds / STEP) as u32 {
            world.tick();
            let client = &world.clients[index];
            trails = this.record_others(world, client.predicting(), &trails);
            last_drawn = Some(this.record_own(client.predicting(), last_drawn));
            this.longest_backlog = this.longest_backlog.max(client.backlog(&world.network));
        }

        let client = &world.clients[index];
        this.corrections = client.predicting().corrections() - corrections_before;
        this.snapshots_per_second = (client.connection().snapshots - snapshots_before) as f64 / seconds;
        this.bytes_up_per_second = (client.bytes().up - bytes_before.up) as f64 / seconds;
        this.bytes_down_per_second = (client.bytes().down - bytes_before.down) as f64 / seconds;
        for distances in [
            &mut this.flyer_errors,
            &mut this.walker_errors,
            &mut this.jumps,
            &mut this.own_errors,
            &mut this.own_jumps,
        ] {
            distances.sort_by(f64::total_cmp);
        }
        this
    }

    /// Records one frame of the other players, and returns their trails for the next.
    fn record_others(&mut self, world: &TestWorld, client: &Client, trails: &Trails) -> Trails {
        let bodies: HashMap<_, _> = world.characters().map(|character| (character.id, character.body)).collect();
        let mut next_trails = Trails::new();
        for (id, pose) in client.others().filter(|(id, _)| id.kind() == Kind::Player) {
            if let Some(body) = bodies.get(&id.number()) {
                let errors = if body.mode() == Mode::Flying { &mut self.flyer_errors } else { &mut self.walker_errors };
                errors.push(pose.position.distance(body.position()));
            }

            let trail = trails.get(&id).copied();
            if let Some(Trail { last, before_last: Some(before_last) }) = trail {
                self.jumps.push(pose.position.distance(last + (last - before_last)));
            }
            next_trails.insert(id, Trail { last: pose.position, before_last: trail.map(|trail| trail.last) });
        }
        next_trails
    }

    /// Records one frame of the player itself, and returns where it was drawn.
    fn record_own(&mut self, client: &Client, last_drawn: Option<DVec3>) -> DVec3 {
        let drawn = client.pose().expect("the client plays").position;
        let body = client.body().expect("the client plays");
        self.own_errors.push(drawn.distance(body.position()));
        // The prediction itself leaps at a correction, so the expected step is taken from its velocity.
        if let Some(last) = last_drawn {
            self.own_jumps.push(drawn.distance(last + body.velocity() * STEP));
        }
        drawn
    }
}

/// Returns the value that `share` of a sorted list is at or below.
///
/// # Panics
///
/// Panics if the list is empty.
pub fn quantile(sorted: &[f64], share: f64) -> f64 {
    sorted[((sorted.len() - 1) as f64 * share) as usize]
}
