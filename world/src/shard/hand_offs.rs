//! Passing a player to the shard whose region it has entered.
//!
//! | step | on the old shard | on the new shard |
//! |---|---|---|
//! | The player is well past a border | [`begin_due`] | |
//! | The router has fenced the session, so no more of its packets come | [`offer`] | |
//! | The player's state arrives | | [`HandOffs::answer_offer`] |
//! | The answer arrives | [`complete`] or [`cancel`] | |
//!
//! Everything that the client could notice travels with the player: its key, its queued inputs, its reliable channel,
//! its send rate and its baselines.

use glam::DVec3;
use net64_node::{NodeId, Outbox, Session};
use serde::{Deserialize, Serialize};

use super::changes::{Holder, Tracked};
use super::logins::Logins;
use super::neighbours::{BORDER_MARGIN, Neighbours};
use super::persistence::Persistence;
use super::player::{Phase, Player};
use super::view::View;
use super::world::World;
use crate::bit_set;
use crate::sim::Body;
use crate::space::{MAX_SHARDS, Owners};
use crate::wire::seal;

/// The ticks between two tries to hand a player off.
const RETRY_TICKS: u8 = 10;

/// The room for an encoded [`Offer`], which is more than the largest needs.
const MAX_OFFER_BYTES: usize = 8 << 10;

/// The state that travels with a session. It borrows the player and its view for sending, and owns them on arrival.
#[derive(Serialize, Deserialize)]
struct Offer<P, V> {
    /// The shard that makes the offer.
    shard: u8,
    /// The fence under which the sender runs that shard.
    fence: u64,
    player: P,
    view: V,
    body: Body,
}

/// The receiving side of hand-offs. The sending side needs no state beyond each player's [`Phase`].
pub struct HandOffs {
    /// The highest fence of each shard. An offer under a lower one comes from a node that has been replaced.
    fences: [u64; MAX_SHARDS as usize],
}

impl HandOffs {
    pub fn new() -> Self {
        Self { fences: [0; _] }
    }

    pub fn set_fence(&mut self, shard: u8, fence: u64) {
        if let Some(highest) = self.fences.get_mut(usize::from(shard)) {
            *highest = fence;
        }
    }

    /// Accepts or refuses a player that another shard offers. Returns whether the player is now this shard's.
    pub fn answer_offer(
        &self,
        session: Session,
        state: &[u8],
        world: &mut World,
        persistence: &mut Persistence,
        logins: &Logins,
        out: &mut Outbox,
    ) -> bool {
        let mut offer = match postcard::from_bytes(state) {
            Ok(offer) if !persistence.is_paused() && self.is_acceptable(&offer, session, world, logins) => offer,
            _ => {
                out.refuse(session);
                return false;
            }
        };

        if let Some(seat) = world.players.seat_of_character(offer.player.character) {
            persistence.release_player(seat, world);
        }
        if out.accept(session).is_err() {
            return false;
        }
        offer.player.epoch = offer.player.epoch.when_taken();
        offer.player.shards = Tracked::saved(1 << offer.shard | 1 << world.shard);
        // The other shard may die before the store has its last profile.
        offer.player.has_moved = true;

        let tick = offer.player.inputs.last_tick();
        world.add_player(session, offer.player, offer.view, offer.body, tick);
        true
    }

    fn is_acceptable(&self, offer: &Offer<Player, View>, session: Session, world: &World, logins: &Logins) -> bool {
        let character = offer.player.character;
        let is_current = self.fences.get(usize::from(offer.shard)).is_some_and(|&highest| offer.fence >= highest);

        // A player can be back before this shard has heard that it left. It must then be in the same session.
        let has_conflict = world.players.seat_of_character(character).is_some_and(|seat| {
            let here = &world.players[seat];
            here.session != session || here.pending_eviction.is_some()
        });

        let is_blocked = logins.is_blocked(character, offer.player.epoch.logins);
        is_current && !has_conflict && logins.is_open() && !is_blocked && !world.players.is_full()
    }
}

/// Begins to hand off each player who has left this shard's regions, or who wants to use an item in another's.
pub fn begin_due(world: &mut World, neighbours: &Neighbours, persistence: &mut Persistence, out: &mut Outbox) {
    if !persistence.can_keep_changes() {
        return;
    }
    for seat in world.players.seats() {
        let Some(player) = world.players.get_mut(seat) else { continue };
        if player.phase() != Phase::Playing {
            continue;
        }
        let is_due = player.is_hand_off_due();

        let position = world.scene[player.entity].latest.position();
        let target = player.requested_shard.take().or_else(|| new_owner(position, world.owners, world.shard));
        let Some(taker) = target else { continue };
        let Some(node) = neighbours.node(taker) else { continue };

        if is_due && persistence.prepare_hand_off(seat, player, taker) {
            begin(seat, node, world, out);
        }
    }
}

/// Asks the router to fence a player who is to go to `node`, and returns whether it will.
pub fn begin(seat: u32, node: NodeId, world: &mut World, out: &mut Outbox) -> bool {
    let player = &mut world.players[seat];
    player.hand_off_delay = RETRY_TICKS;
    let is_begun = out.begin_hand_off(player.session, node).is_ok();
    if is_begun {
        world.set_phase(seat, Phase::Leaving);
    }
    is_begun
}

/// Returns the shard that owns a position, if that is beyond the margin around the regions of shard `here`.
#[inline]
fn new_owner(position: DVec3, owners: Owners, here: u8) -> Option<u8> {
    let owner = owners.at(position);
    let has_left = owner != here && !bit_set::contains(owners.near(position, BORDER_MARGIN), here.into());
    has_left.then_some(owner)
}

/// Sends a player's state to the other shard, now that the router has fenced its session.
pub fn offer(session: Session, world: &mut World, persistence: &mut Persistence, out: &mut Outbox) {
    let Some(seat) = world.players.seat_of(session) else { return };
    // The other shard will save the player in its own time, but that may never come if the player keeps moving on.
    persistence.save_profile(seat, world);

    let Some((player, view)) = world.players.with_view(seat) else { return };
    let body = world.simulation.body(seat);
    let offer = Offer { shard: world.shard, fence: persistence.fence(), player, view, body };
    let mut state = [0; MAX_OFFER_BYTES];
    let len = seal::encode(&offer, &mut state);

    if out.hand_off(session, &state[..len]).is_ok() {
        world.set_phase(seat, Phase::Offered);
    }
}

/// Lets go of a player who now belongs to another shard.
pub fn complete(
    session: Session,
    world: &mut World,
    persistence: &mut Persistence,
    logins: &mut Logins,
    out: &mut Outbox,
) {
    let Some(seat) = world.players.seat_of(session) else { return };
    let player = persistence.release_player(seat, world);

    if let Some(login) = player.pending_eviction {
        logins.end_login(player.character, login, world, persistence, out);
    }
}

/// Resumes simulating a player whose hand-off was refused or has timed out.
pub fn cancel(
    session: Session,
    world: &mut World,
    persistence: &mut Persistence,
    logins: &mut Logins,
    out: &mut Outbox,
) {
    let Some(seat) = world.players.seat_of(session) else { return };
    world.set_phase(seat, Phase::Playing);

    let player = &mut world.players[seat];
    player.epoch = player.epoch.when_stayed();
    player.skips_tick = true;
    // The other shard may have saved the player after accepting too late, so the next hand-off waits for this save.
    persistence.edit(Holder::Profile(seat), &mut player.shards);

    if let Some(login) = player.pending_eviction.take() {
        logins.end_login(player.character, login, world, persistence, out);
    }
}
