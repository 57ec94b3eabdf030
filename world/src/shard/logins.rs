//! Letting players in and logging them out. The [store](crate::store) makes sure that no character is live twice.

use foldhash::{HashMap, HashSet};
use net64_node::{Outbox, Session};

use super::persistence::Persistence;
use super::player::{Phase, Player};
use super::view::View;
use super::world::{Character, World};
use crate::sim::EntityId;
use crate::wire::seal::{self, Key, PacketHeader, kind};
use crate::wire::{DisconnectReason, Handshake, Secret};

pub struct Logins {
    /// The world's secret, which checks tickets. It is `None` until a store has welcomed the shard.
    secret: Option<Secret>,
    /// A secret of this shard's own, from which it derives the salt of each handshake.
    salt_secret: Secret,
    /// Whether there is a store to ask. Without one, handshakes get no answer.
    has_store: bool,
    /// The sessions whose login the store is dealing with, and their keys.
    pending: HashMap<Session, Key>,
    /// The characters that are logging in somewhere, and so must not be taken from another shard.
    blocked: HashSet<u32>,
}

impl Logins {
    pub fn new() -> Self {
        Self {
            secret: None,
            salt_secret: Secret::random(),
            has_store: false,
            pending: HashMap::default(),
            blocked: HashSet::default(),
        }
    }

    /// Starts letting players in, now that a store has welcomed the shard. That store will say whom to block.
    pub fn open(&mut self, secret: Secret) {
        self.secret = Some(secret);
        self.has_store = true;
        self.blocked.clear();
    }

    /// Whether any store has ever welcomed the shard.
    pub fn is_open(&self) -> bool {
        self.secret.is_some()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Calls off the logins and evictions that the store was dealing with. Characters stay blocked until the next
    /// welcome, because that store may only be out of reach.
    pub fn handle_store_lost(&mut self, world: &mut World, out: &mut Outbox) {
        self.has_store = false;
        for (session, _) in self.pending.drain() {
            out.close(session);
        }
        for player in world.players.all_mut() {
            player.is_eviction_pending = false;
        }
    }

    /// Deals with a packet from a session that has no player. The session is not accepted until it has proven that it
    /// has a ticket, so the router limits how many such sessions there are, and how much they are sent.
    pub fn handle_handshake(
        &mut self,
        session: Session,
        datagram: &[u8],
        world: &World,
        persistence: &mut Persistence,
        out: &mut Outbox,
    ) {
        if !self.has_store || self.pending.contains_key(&session) {
            return;
        }
        let Some(secret) = &self.secret else { return };

        match secret.read_handshake(datagram, &self.salt_secret, session.to_bits()) {
            None => {}
            Some(Handshake::Reply(challenge)) => _ = out.send(session, &challenge),
            Some(Handshake::Proven(token, key)) if token.expires < world.clock.unix_seconds() => {
                disconnect(session, &key, DisconnectReason::Expired, world, out);
            }
            Some(Handshake::Proven(_, key)) if world.players.is_full() => {
                disconnect(session, &key, DisconnectReason::Full, world, out);
            }
            Some(Handshake::Proven(token, key)) => {
                _ = out.accept(session);
                self.pending.insert(session, key);
                persistence.request_login(session, token);
            }
        }
    }

    /// Completes a login that the store has granted.
    pub fn admit(
        &mut self,
        session: Session,
        character: Character<'_>,
        world: &mut World,
        persistence: &mut Persistence,
        out: &mut Outbox,
    ) {
        let Some(key) = self.pending.remove(&session) else { return };

        // Every shard has evicted the character, so it can be here only from an offer that has since been recalled.
        if let Some(seat) = world.players.seat_of_character(character.id) {
            let stale = persistence.release_player(seat, world);
            out.close(stale.session);
        }
        if world.players.is_full() {
            disconnect(session, &key, DisconnectReason::Full, world, out);
            return;
        }

        let now = world.clock.now();
        let player = Player::new(character.id, key, character.items.iter().copied().collect(), now);
        world.add_player(session, player, View::default(), character.body, now);
    }

    /// Ends a login that the store has refused.
    pub fn refuse(&mut self, session: Session, reason: DisconnectReason, world: &World, out: &mut Outbox) {
        if let Some(key) = self.pending.remove(&session) {
            disconnect(session, &key, reason, world, out);
        }
    }

    /// Forgets the login of a session that has ended, if it had one under way.
    pub fn abandon(&mut self, session: Session) {
        self.pending.remove(&session);
    }

    /// Ends the login or the play of a session that the router has closed.
    pub fn handle_closed(
        &mut self,
        session: Session,
        world: &mut World,
        persistence: &mut Persistence,
        out: &mut Outbox,
    ) {
        self.abandon(session);
        if let Some(seat) = world.players.seat_of(session) {
            self.log_out(seat, world, persistence, out);
        }
    }

    /// Saves a player, takes it out of the world and closes its session.
    pub fn log_out(&mut self, seat: u32, world: &mut World, persistence: &mut Persistence, out: &mut Outbox) {
        persistence.save_profile(seat, world);
        let was_simulated = world.players[seat].is_simulated();
        let player = persistence.release_player(seat, world);
        if was_simulated {
            world.scene.despawn(EntityId::player(player.character));
        }
        out.close(player.session);

        if player.is_eviction_pending {
            self.evict(player.character, world, persistence, out);
        }
    }

    /// Makes way for a new login of a character: blocks it, logs it out if it is here, and tells the store. If the
    /// character is in a hand-off, the last two steps wait until that has ended.
    pub fn evict(&mut self, character: u32, world: &mut World, persistence: &mut Persistence, out: &mut Outbox) {
        self.blocked.insert(character);

        if let Some(seat) = world.players.seat_of_character(character) {
            if world.players[seat].phase() != Phase::Playing {
                world.players[seat].is_eviction_pending = true;
                return;
            }
            let player = &world.players[seat];
            disconnect(player.session, player.key(), DisconnectReason::Replaced, world, out);
            self.log_out(seat, world, persistence, out);
        }
        persistence.report_evicted(character);
    }

    /// Whether a character is logging in somewhere, so that a hand-off of it must be refused.
    pub fn is_blocked(&self, character: u32) -> bool {
        self.blocked.contains(&character)
    }

    pub fn unblock(&mut self, character: u32) {
        self.blocked.remove(&character);
    }
}

/// Tells a client why it is turned away, and closes its session.
fn disconnect(session: Session, key: &Key, reason: DisconnectReason, world: &World, out: &mut Outbox) {
    let header = PacketHeader { kind: kind::DISCONNECT, shard: world.shard, counter: world.clock.now().0 };
    let mut datagram = [0; 32];
    let len = key.seal(header, &mut datagram, |text| seal::encode(&reason, text));

    // The very same datagram goes twice, because nothing will be left to repeat it if it is lost.
    for _ in 0..2 {
        _ = out.send(session, &datagram[..len]);
    }
    out.close(session);
}
