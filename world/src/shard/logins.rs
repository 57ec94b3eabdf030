//! Letting players in and logging them out. The [store](crate::store) makes sure that no character is live twice.

use foldhash::HashMap;
use net64_node::{Outbox, Session};

use super::persistence::Persistence;
use super::player::{Phase, Player};
use super::view::View;
use super::world::World;
use crate::messages::Profile;
use crate::sim::{EntityId, Tick};
use crate::wire::seal::{self, Key, PacketHeader, kind};
use crate::wire::{DisconnectReason, Handshake, Inventory, SILENCE_TIMEOUT, Secret};

/// A login that the store is dealing with.
struct PendingLogin {
    key: Key,
    /// How many ticks the shard had run when the client last repeated its proof.
    last_heard: u32,
}

pub struct Logins {
    /// The world's secret, which checks tickets. It is `None` until a store has welcomed the shard.
    secret: Option<Secret>,
    /// A secret of this shard's own, from which it derives the salt of each handshake.
    salt_secret: Secret,
    /// Whether there is a store to ask. Without one, handshakes get no answer.
    has_store: bool,
    pending: HashMap<Session, PendingLogin>,
    /// The characters that are being evicted, each with the number of the login that must not be taken from another
    /// shard.
    blocked: HashMap<u32, u32>,
}

impl Logins {
    pub fn new() -> Self {
        Self {
            secret: None,
            salt_secret: Secret::random(),
            has_store: false,
            pending: HashMap::default(),
            blocked: HashMap::default(),
        }
    }

    /// Starts letting players in, now that a store has welcomed the shard. That store will say whom to block.
    pub fn open(&mut self, secret: Secret) {
        self.secret = Some(secret);
        self.has_store = true;
        self.blocked.clear();
    }

    /// Lets the shard run on what its predecessor has told it. Nobody can log in until a store has welcomed it.
    pub fn open_without_store(&mut self, secret: Secret) {
        self.secret = Some(secret);
    }

    pub fn secret(&self) -> Option<&Secret> {
        self.secret.as_ref()
    }

    /// Whether any store has ever welcomed the shard or its predecessor.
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
            player.pending_eviction = None;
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
        if !self.has_store {
            return;
        }
        let Some(secret) = &self.secret else { return };
        let handshake = secret.read_handshake(datagram, &self.salt_secret, session.to_bits());

        if let Some(login) = self.pending.get_mut(&session) {
            if matches!(handshake, Some(Handshake::Proven(_, key)) if key == login.key) {
                login.last_heard = world.clock.ticks_run();
                tell_to_wait(session, &login.key, world, out);
            }
            return;
        }

        match handshake {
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
                self.pending.insert(session, PendingLogin { key, last_heard: world.clock.ticks_run() });
                persistence.request_login(session, token);
            }
        }
    }

    /// Completes a login that the store has granted.
    pub fn admit(
        &mut self,
        session: Session,
        profile: Profile,
        items: Inventory,
        world: &mut World,
        persistence: &mut Persistence,
        out: &mut Outbox,
    ) {
        let Some(PendingLogin { key, .. }) = self.pending.remove(&session) else {
            persistence.give_back(profile);
            return;
        };

        // The earlier login has ended, so the character can be here only from a hand-off whose end is yet to be heard.
        if let Some(seat) = world.players.seat_of_character(profile.character) {
            let stale = persistence.release_player(seat, world);
            out.close(stale.session);
        }
        if world.players.is_full() {
            persistence.give_back(profile);
            disconnect(session, &key, DisconnectReason::Full, world, out);
            return;
        }

        let now = world.clock.now();
        world.add_player(session, Player::new(&profile, key, items, now), View::default(), profile.body, now);
    }

    /// Ends a login that the store has refused.
    pub fn refuse(&mut self, session: Session, reason: DisconnectReason, world: &World, out: &mut Outbox) {
        if let Some(login) = self.pending.remove(&session) {
            disconnect(session, &login.key, reason, world, out);
        }
    }

    /// Calls off the login of a session that has ended, if it had one under way.
    pub fn abandon(&mut self, session: Session, persistence: &mut Persistence) {
        if self.pending.remove(&session).is_some() {
            persistence.cancel_login(session);
        }
    }

    /// Once a second, calls off the logins whose clients have fallen silent, so that the store spends nothing on them.
    pub fn abandon_silent(&mut self, world: &World, persistence: &mut Persistence, out: &mut Outbox) {
        if !world.clock.is_due(Tick::RATE, 0) {
            return;
        }
        let is_silent = |login: &PendingLogin| world.clock.ticks_run().wrapping_sub(login.last_heard) > SILENCE_TIMEOUT;
        for (session, _) in self.pending.extract_if(|_, login| is_silent(login)) {
            persistence.cancel_login(session);
            out.close(session);
        }
    }

    /// Ends the login or the play of a session that the router has closed.
    pub fn handle_closed(
        &mut self,
        session: Session,
        world: &mut World,
        persistence: &mut Persistence,
        out: &mut Outbox,
    ) {
        self.abandon(session, persistence);
        if let Some(seat) = world.players.seat_of(session) {
            self.log_out(seat, world, persistence, out);
        }
    }

    /// Saves a player, takes it out of the world and closes its session.
    pub fn log_out(&mut self, seat: u32, world: &mut World, persistence: &mut Persistence, out: &mut Outbox) {
        // A player who is on offer may be another shard's by now.
        let was_simulated = world.players[seat].is_simulated();
        if was_simulated {
            persistence.save_logout(seat, &mut world.players[seat], world.shard);
        }
        let player = persistence.release_player(seat, world);
        if was_simulated {
            world.scene.despawn(EntityId::player(player.character));
        }
        out.close(player.session);

        if let Some(login) = player.pending_eviction {
            persistence.report_evicted(player.character, login, world);
        }
    }

    /// Refuses hand-offs of a character under its login with this number, until [`unblock`](Self::unblock).
    pub fn block(&mut self, character: u32, login: u32) {
        self.blocked.insert(character, login);
    }

    /// Makes way for a new login of a character: logs it out if it is here under the login with this number, and tells
    /// the store. If the character is in a hand-off, that waits until the hand-off has ended.
    pub fn end_login(
        &mut self,
        character: u32,
        login: u32,
        world: &mut World,
        persistence: &mut Persistence,
        out: &mut Outbox,
    ) {
        // A shard that has stalled can be asked so late that the next login has come to it.
        if let Some(seat) = world.players.seat_of_character(character)
            && world.players[seat].epoch.logins <= login
        {
            if world.players[seat].phase() != Phase::Playing {
                world.players[seat].pending_eviction = Some(login);
                return;
            }
            let player = &world.players[seat];
            disconnect(player.session, player.key(), DisconnectReason::Replaced, world, out);
            self.log_out(seat, world, persistence, out);
        }
        persistence.report_evicted(character, login, world);
    }

    /// Whether this login of a character is being ended, so that a hand-off of it must be refused.
    pub fn is_blocked(&self, character: u32, login: u32) -> bool {
        self.blocked.get(&character).is_some_and(|&blocked| login <= blocked)
    }

    pub fn unblock(&mut self, character: u32) {
        self.blocked.remove(&character);
    }
}

/// Tells a client that its login is under way, so that it does not give up and start again.
fn tell_to_wait(session: Session, key: &Key, world: &World, out: &mut Outbox) {
    let header = PacketHeader { kind: kind::WAIT, shard: world.shard, counter: world.clock.now().0 };
    let mut datagram = [0; seal::OVERHEAD];
    key.seal(header, &mut datagram, |_| 0);
    _ = out.send(session, &datagram);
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
