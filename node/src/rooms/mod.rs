//! Rooms: matches that each live on one node of a pool, and move to another whole.
//!
//! A room's owner holds its key. A move has one point of no return, so that no failure splits a room or runs it twice:
//!
//! ```text
//! giver                                               taker
//!   fences every member, and saves the room
//!   PROPOSE, with the members and the state  ------>  loads the room, and queues for its key
//!                                            <------  ACCEPT or REFUSE
//!   decides: drops the room, and releases the key
//!   offers each member, with FOLLOW  -------------->  runs the room from the first offer on
//! ```
//!
//! Until it decides, the giver calls the move off if any member's hand-off fails. Afterwards it repeats that hand-off.

mod backlogs;
mod notes;
mod owners;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use backlogs::{Backlogs, packets_in};
use notes::{Delivery, Note, Post};
use owners::Owners;

use crate::{CloseReason, Event, NodeId, NodeState, Outbox, PerSession, SendError, Session, StayReason};

/// After each failed move a room waits for twice as many ticks, up to this, because a move holds up its players.
const MAX_PAUSE_TICKS: u64 = 512;

/// Another room begins to move only while fewer hand-offs than this are under way.
const MOVING_SESSIONS: usize = 32;

/// The game's side of one room.
pub trait Room {
    /// A player has come in. `greeting` is what was given to [`Rooms::join`], on whichever node.
    fn enter(&mut self, session: Session, greeting: &[u8]);

    /// A player has sent a packet, which was given to [`Rooms::deliver`] on whichever node.
    fn receive(&mut self, session: Session, payload: &[u8]);

    /// A player has gone. The room is dropped with its last.
    fn leave(&mut self, session: Session);

    /// Returns all that another node, or the next build, needs to go on with the room and its players. A room that
    /// returns over 16 MiB does not move.
    fn save(&self) -> Vec<u8>;

    /// Whether the room may move now. One that never may keeps its node from ending until its players have left.
    fn can_move(&self) -> bool {
        true
    }
}

type Opener<R> = Box<dyn FnMut(&str, Option<&[u8]>) -> Option<R> + Send + Sync>;

/// The rooms of one node. Each room of a pool is on one node at a time, and its players are brought there.
///
/// When the node is drained, its rooms move to its successor, or else to the serving node that has the fewest sessions. No
/// packet is lost, and a room stands still for a few turns of the two nodes' loops. The checkout's `arena` is a whole game.
///
/// Messages and hand-off states that start with the byte 255 and `N64room` belong to the rooms. So put a header of your own
/// before anything of a client's that you pass on.
pub struct Rooms<R> {
    open: Opener<R>,
    rooms: BTreeMap<String, Entry<R>>,
    /// The name of each member's room.
    members: PerSession<String>,
    joiners: BTreeMap<Session, Joiner>,
    /// The members of rooms that have moved, until they have followed, and where to.
    followers: BTreeMap<Session, NodeId>,
    /// The sessions whose hand-offs have been begun here, and have not ended.
    in_hand_off: BTreeSet<Session>,
    backlogs: Backlogs,
    owners: Owners,
    post: Post,
    /// While the node is draining: its successor, if it has one.
    draining: Option<Option<NodeId>>,
    ticks: u64,
    attempts: u64,
}

struct Entry<R> {
    room: R,
    members: Vec<Session>,
    stage: Stage,
    /// The node that the room has come from, while that lives.
    giver: Option<NodeId>,
    /// The members that have come with the room, and whether each one's session has followed.
    has_followed: BTreeMap<Session, bool>,
    /// Where the game wants the room to go.
    wanted_on: Option<NodeId>,
    refused_by: BTreeSet<NodeId>,
    pause: u64,
    next_try: u64,
}

enum Stage {
    Here,
    Fencing {
        to: NodeId,
        unfenced: BTreeSet<Session>,
    },
    Proposed {
        to: NodeId,
        attempt: u64,
    },
    /// The proposal has yet to be accepted, which waits until this node's claim of the key is in the queue.
    Claiming {
        attempt: u64,
    },
    Accepted,
}

/// A session that is on its way to a room.
struct Joiner {
    room: String,
    greeting: Vec<u8>,
}

impl<R> Entry<R> {
    fn new(room: R, members: Vec<Session>, stage: Stage, giver: Option<NodeId>) -> Self {
        let has_followed = members.iter().map(|&session| (session, false)).collect();
        Self {
            room,
            members,
            stage,
            giver,
            has_followed,
            wanted_on: None,
            refused_by: BTreeSet::new(),
            pause: 1,
            next_try: 0,
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Here | Stage::Fencing { .. })
    }

    fn is_arriving(&self) -> bool {
        matches!(self.stage, Stage::Claiming { .. } | Stage::Accepted)
    }

    fn taker(&self) -> Option<NodeId> {
        match self.stage {
            Stage::Fencing { to, .. } | Stage::Proposed { to, .. } => Some(to),
            _ => None,
        }
    }
}

/// The game's calls.
impl<R: Room> Rooms<R> {
    /// Starts with no room. It fails if the node is unlisted.
    ///
    /// `open` is given a room's name and, if the room comes from another node, what [`Room::save`] returned there. It returns
    /// `None` to refuse: a room that is refused stays where it is, and a player who asks for one enters none.
    pub fn new(
        out: &mut Outbox,
        open: impl FnMut(&str, Option<&[u8]>) -> Option<R> + Send + Sync + 'static,
    ) -> Result<Self, SendError> {
        Ok(Self {
            open: Box::new(open),
            rooms: BTreeMap::new(),
            members: PerSession::new(),
            joiners: BTreeMap::new(),
            followers: BTreeMap::new(),
            in_hand_off: BTreeSet::new(),
            backlogs: Backlogs::default(),
            owners: Owners::new(out)?,
            post: Post::default(),
            draining: None,
            ticks: 0,
            attempts: 0,
        })
    }

    /// Accepts a session, and brings it into the room of this name: here if no node has that, and else on the node that has.
    /// For a session that is in a room or on its way to one, this does nothing.
    pub fn join(&mut self, out: &mut Outbox, session: Session, room: &str, greeting: &[u8]) -> Result<(), SendError> {
        self.owners.check_name(room)?;
        SendError::check_length(greeting.len(), out.max_payload() - room.len() - notes::OVERHEAD)?;
        out.accept(session)?;
        if self.members.get(session).is_none() && !self.followers.contains_key(&session) {
            self.joiners
                .entry(session)
                .or_insert_with(|| Joiner { room: room.to_owned(), greeting: greeting.to_vec() });
            self.place(out, session);
        }
        Ok(())
    }

    /// Takes a session out of its room. Call it before you [close](Outbox::close) one, or let it join another.
    pub fn leave(&mut self, out: &mut Outbox, session: Session) {
        self.backlogs.remove(session);
        if let Some(Joiner { room, .. }) = self.joiners.remove(&session) {
            self.release_if_unused(out, &room);
        }
        if let Some(to) = self.followers.remove(&session) {
            self.post.send(out, to, &Note::Gone { session });
        }
        let Some(name) = self.members.remove(session) else { return };
        let Some(entry) = self.rooms.get_mut(&name) else { return };
        entry.room.leave(session);
        entry.members.retain(|&member| member != session);
        entry.has_followed.remove(&session);
        if self.in_hand_off.contains(&session) {
            _ = out.hand_off(session, &Note::Stay.to_state());
        }
        match entry.stage {
            _ if entry.members.is_empty() => self.close(out, &name),
            Stage::Proposed { to, .. } => self.post.send(out, to, &Note::Gone { session }),
            _ => self.note_fenced(out, &name, session),
        }
    }

    /// Gives a packet to its session's room, even if that is moving. It does nothing for a session that is in no room.
    #[inline]
    pub fn deliver(&mut self, out: &Outbox, session: Session, payload: &[u8]) {
        if let Some(room) = self.of(session) {
            room.receive(session, payload);
        } else if self.members.get(session).is_some() || self.followers.contains_key(&session) {
            self.backlogs.keep(session, payload, out.max_payload() - notes::OVERHEAD);
        }
    }

    /// Returns the room that a session is in, unless that is moving.
    #[inline]
    pub fn of(&mut self, session: Session) -> Option<&mut R> {
        let entry = self.rooms.get_mut(self.members.get(session)?)?;
        entry.is_running().then_some(&mut entry.room)
    }

    /// Has a room of this node's move to another node of the pool, as soon as it can. If that node refuses it or has left,
    /// the room stays.
    pub fn hand_off(&mut self, room: &str, to: NodeId) {
        if let Some(entry) = self.rooms.get_mut(room) {
            entry.wanted_on = Some(to);
        }
    }

    /// Lists every room of the pool by name, with the node that has it.
    pub fn directory(&self) -> impl Iterator<Item = (&str, NodeId)> {
        self.owners.rooms()
    }

    /// Whether no room is here, and no player is on the way in or out. A draining node may then end.
    pub fn is_empty(&self) -> bool {
        self.rooms.is_empty() && self.joiners.is_empty() && self.followers.is_empty()
    }

    /// Iterates over the rooms that run here, each with its members.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&mut R, &[Session])> {
        self.rooms.values_mut().filter(|entry| entry.is_running()).map(|entry| (&mut entry.room, &entry.members[..]))
    }

    /// Goes on with the moves and the joins that have had to wait. Call it on every tick.
    pub fn tick(&mut self, out: &mut Outbox) {
        self.ticks += 1;
        self.post.send_unsent(out);
        self.place_all(out, |_| true);
        self.followers.retain(|&session, &mut to| match out.begin_hand_off(session, to) {
            Ok(()) => {
                self.in_hand_off.insert(session);
                true
            }
            Err(error) => !matches!(error, SendError::NoSuchNode | SendError::Closed),
        });
        self.begin_moves(out);
    }

    /// Takes in an event. Give it every one. Returns true if the event was only the rooms' own business.
    #[inline]
    pub fn handle(&mut self, out: &mut Outbox, event: &Event<'_>) -> bool {
        !matches!(event, Event::Packet { .. }) && self.handle_other(out, event)
    }

    fn handle_other(&mut self, out: &mut Outbox, event: &Event<'_>) -> bool {
        match *event {
            Event::Message { from, payload } => match self.post.receive(from, payload) {
                Delivery::Foreign => return false,
                Delivery::Part => {}
                Delivery::Whole(body) => Note::from_body(&body).map_or((), |note| self.take_note(out, from, note)),
            },
            Event::Offered { session, state, .. } => match Note::from_state(state) {
                Some(note) => self.take_offer(out, session, note),
                None => return false,
            },
            Event::Fenced { session, .. } if self.in_hand_off.contains(&session) => self.give_state(out, session),
            Event::Stayed { session, reason } if self.in_hand_off.remove(&session) => {
                if reason == StayReason::Refused {
                    self.followers.remove(&session);
                }
                if let Some(name) = self.members.get(session).cloned() {
                    self.call_off(out, &name);
                }
            }
            Event::Owner { key, owner, .. } => match self.owners.update(key, owner) {
                Some(name) => self.take_owner(out, name, owner),
                None => return false,
            },
            _ => {
                self.observe(out, event);
                return false;
            }
        }
        true
    }

    /// Takes in an event that is the game's business too.
    fn observe(&mut self, out: &mut Outbox, event: &Event<'_>) {
        match *event {
            Event::Closed { session, reason: CloseReason::Recalled, .. } if self.await_again(session) => {}
            Event::Closed { session, .. } | Event::HandedOff { session, .. } => {
                if self.in_hand_off.remove(&session) && matches!(event, Event::HandedOff { .. }) {
                    self.followers.remove(&session);
                }
                self.leave(out, session);
            }
            Event::NodeLeft { node, .. } => self.forget_node(out, node),
            Event::Draining { successor } => self.draining = Some(successor),
            Event::Serving {} => self.draining = None,
            _ => {}
        }
    }
}

/// Joining, and the rooms' keys.
impl<R: Room> Rooms<R> {
    fn place_all(&mut self, out: &mut Outbox, wants: impl Fn(&str) -> bool) {
        let waiting = self.joiners.iter().filter(|(_, joiner)| wants(&joiner.room)).map(|(&session, _)| session);
        for session in Vec::from_iter(waiting) {
            self.place(out, session);
        }
    }

    /// Takes a joiner as far towards its room as it can go now.
    fn place(&mut self, out: &mut Outbox, session: Session) {
        let Some(joiner) = self.joiners.get(&session).filter(|_| !self.in_hand_off.contains(&session)) else { return };
        let name = &joiner.room;
        if !self.rooms.contains_key(name) && self.owners.is_ours(out, name) {
            let Some(room) = (self.open)(name, None) else { return self.leave(out, session) };
            self.rooms.insert(name.clone(), Entry::new(room, Vec::new(), Stage::Here, None));
        }

        match (self.rooms.get_mut(name), self.owners.of(name)) {
            (Some(entry @ Entry { stage: Stage::Here, .. }), _) => {
                entry.members.push(session);
                entry.room.enter(session, &joiner.greeting);
                self.members.insert(session, name.clone());
                self.joiners.remove(&session);
            }
            (Some(_), _) => {}
            // Only a key that seems free is claimed, so that this node does not get ahead of a room's taker.
            (None, None) => _ = self.owners.claim(out, name),
            (None, Some(owner)) => match out.begin_hand_off(session, owner) {
                Ok(()) => _ = self.in_hand_off.insert(session),
                Err(SendError::Closed) => self.leave(out, session),
                Err(_) => {}
            },
        }
    }

    fn take_owner(&mut self, out: &mut Outbox, name: &str, owner: Option<NodeId>) {
        let other = owner.filter(|&owner| owner != out.id());
        match (self.rooms.get_mut(name), other) {
            (Some(entry), Some(other)) if entry.giver == Some(other) => {
                if let Stage::Claiming { attempt } = entry.stage {
                    entry.stage = Stage::Accepted;
                    self.post.send(out, other, &Note::Accept { room: name, attempt });
                }
            }
            // The key is lost, as with a cluster's lease. The members are then in no room, and can join again.
            (Some(entry), Some(_)) if !matches!(entry.stage, Stage::Claiming { .. }) => self.close(out, name),
            (Some(_), _) => {}
            (None, Some(_)) => self.owners.release(out, name),
            (None, None) => self.release_if_unused(out, name),
        }
        self.place_all(out, |wanted| wanted == name);
    }

    fn release_if_unused(&mut self, out: &mut Outbox, name: &str) {
        if !self.rooms.contains_key(name) && self.joiners.values().all(|joiner| joiner.room != name) {
            self.owners.release(out, name);
        }
    }

    /// Ends a room here, and any move of it.
    fn close(&mut self, out: &mut Outbox, name: &str) {
        self.call_off(out, name);
        self.remove(out, name);
    }

    /// Drops a room, releases its key, and returns its members.
    fn remove(&mut self, out: &mut Outbox, name: &str) -> Vec<Session> {
        self.owners.release(out, name);
        let members = self.rooms.remove(name).map(|entry| entry.members).unwrap_or_default();
        for &session in &members {
            self.members.remove(session);
        }
        members
    }

    fn forget_node(&mut self, out: &mut Outbox, node: NodeId) {
        self.post.forget(node);
        for name in Vec::from_iter(self.rooms.keys().cloned()) {
            let Some(entry) = self.rooms.get_mut(&name) else { continue };
            entry.refused_by.remove(&node);
            if entry.taker() == Some(node) {
                self.call_off(out, &name);
            } else if entry.giver.take_if(|giver| *giver == node).is_some() {
                let lost = entry.has_followed.iter().filter(|(_, has_followed)| !**has_followed);
                for session in Vec::from_iter(lost.map(|(&session, _)| session)) {
                    self.leave(out, session);
                }
            }
        }
    }
}

/// The giver's side of a move.
impl<R: Room> Rooms<R> {
    fn begin_moves(&mut self, out: &mut Outbox) {
        let refuge = self.draining.and_then(|successor| successor.or_else(|| least_loaded(out)));
        let mut moves = Vec::new();
        for (name, entry) in &mut self.rooms {
            entry.wanted_on.take_if(|to| entry.refused_by.contains(to));
            if let Some(to) = entry.wanted_on.or(refuge).filter(|to| !entry.refused_by.contains(to))
                && matches!(entry.stage, Stage::Here)
                && self.ticks >= entry.next_try
                && entry.has_followed.values().all(|&has_followed| has_followed)
                && entry.members.iter().all(|session| !self.in_hand_off.contains(session))
                && self.owners.is_ours(out, name)
                && entry.room.can_move()
            {
                moves.push((name.clone(), to));
            }
        }
        for (name, to) in moves {
            if self.in_hand_off.len() < MOVING_SESSIONS {
                self.begin_move(out, &name, to);
            }
        }
    }

    fn begin_move(&mut self, out: &mut Outbox, name: &str, to: NodeId) {
        let Some(entry) = self.rooms.get_mut(name) else { return };
        let is_alone = self.in_hand_off.is_empty();
        let mut unfenced = BTreeSet::new();
        let outcome = entry
            .members
            .iter()
            .try_for_each(|&session| out.begin_hand_off(session, to).map(|()| _ = unfenced.insert(session)));
        self.in_hand_off.extend(&unfenced);
        // A room that has more members than can be fenced at once moves all the same. The rest follow as soon as they can.
        let is_begun = outcome.is_ok() || (outcome == Err(SendError::Full) && is_alone && !unfenced.is_empty());
        entry.stage = Stage::Fencing { to, unfenced };
        if outcome == Err(SendError::NoSuchNode) {
            entry.wanted_on = None;
        }
        if !is_begun {
            self.call_off(out, name);
        }
    }

    fn give_state(&mut self, out: &mut Outbox, session: Session) {
        let moving_room =
            self.members.get(session).filter(|name| self.rooms.get(*name).and_then(Entry::taker).is_some());
        let note = match (moving_room, self.joiners.get(&session)) {
            (Some(name), _) => return self.note_fenced(out, &name.clone(), session),
            (_, Some(Joiner { room, greeting })) => Note::Join { room, greeting },
            _ if self.followers.contains_key(&session) => Note::Follow { backlog: self.backlogs.of(session) },
            _ => Note::Stay,
        };
        _ = out.hand_off(session, &note.to_state());
    }

    /// Notes that no more packets of a member will come, and proposes its room once that is so for all.
    fn note_fenced(&mut self, out: &mut Outbox, name: &str, session: Session) {
        if let Some(entry) = self.rooms.get_mut(name)
            && let Stage::Fencing { to, ref mut unfenced } = entry.stage
            && unfenced.remove(&session)
            && unfenced.is_empty()
        {
            self.attempts += 1;
            let attempt = self.attempts;
            entry.stage = Stage::Proposed { to, attempt };
            let (sessions, state) = (entry.members.clone(), entry.room.save());
            if state.len() > notes::MAX_STATE_BYTES {
                return self.take_answer(out, to, name, attempt, false);
            }
            self.post.send(out, to, &Note::Propose { room: name, attempt, sessions, state: &state });
        }
    }

    /// Has a room that was leaving go on here.
    fn call_off(&mut self, out: &mut Outbox, name: &str) {
        let Some(entry) = self.rooms.get_mut(name).filter(|entry| entry.taker().is_some()) else { return };
        if let Stage::Proposed { to, .. } = std::mem::replace(&mut entry.stage, Stage::Here) {
            self.post.send(out, to, &Note::Recall { room: name });
        }
        entry.pause = MAX_PAUSE_TICKS.min(2 * entry.pause);
        entry.next_try = self.ticks + entry.pause;
        for &session in &entry.members {
            packets_in(&self.backlogs.remove(session)).for_each(|packet| entry.room.receive(session, packet));
        }
        // For a member that is not fenced yet this fails, and is done when it is.
        for &session in entry.members.iter().filter(|session| self.in_hand_off.contains(session)) {
            _ = out.hand_off(session, &Note::Stay.to_state());
        }
    }

    fn take_answer(&mut self, out: &mut Outbox, from: NodeId, name: &str, answered: u64, is_accepted: bool) {
        let Some(entry) = self.rooms.get_mut(name) else { return };
        if !matches!(entry.stage, Stage::Proposed { to, attempt } if (to, attempt) == (from, answered)) {
            return;
        }
        if !is_accepted {
            entry.refused_by.insert(from);
            return self.call_off(out, name);
        }
        for session in self.remove(out, name) {
            self.followers.insert(session, from);
            _ = out.hand_off(session, &Note::Follow { backlog: self.backlogs.of(session) }.to_state());
        }
    }
}

/// The taker's side of a move.
impl<R: Room> Rooms<R> {
    fn take_note(&mut self, out: &mut Outbox, from: NodeId, note: Note<'_>) {
        let is_from_giver = |entry: &Entry<R>| entry.giver == Some(from);
        match note {
            Note::Propose { room: name, attempt, sessions, state } => {
                let is_new = !self.rooms.contains_key(name) && !sessions.is_empty();
                let room = is_new.then(|| (self.open)(name, Some(state))).flatten();
                let Some(room) = room.filter(|_| self.owners.claim(out, name)) else {
                    return self.post.send(out, from, &Note::Refuse { room: name, attempt });
                };
                for &session in &sessions {
                    self.members.insert(session, name.to_owned());
                }
                self.rooms.insert(name.to_owned(), Entry::new(room, sessions, Stage::Claiming { attempt }, Some(from)));
            }
            Note::Accept { room, attempt } => self.take_answer(out, from, room, attempt, true),
            Note::Refuse { room, attempt } => self.take_answer(out, from, room, attempt, false),
            Note::Recall { room }
                if self.rooms.get(room).is_some_and(|entry| is_from_giver(entry) && entry.is_arriving()) =>
            {
                self.remove(out, room);
            }
            Note::Gone { session } if self.entry_of(session).is_some_and(|entry| is_from_giver(entry)) => {
                self.leave(out, session);
            }
            _ => {}
        }
    }

    fn take_offer(&mut self, out: &mut Outbox, session: Session, note: Note<'_>) {
        match note {
            Note::Follow { backlog }
                if let Some(entry) = self.members.get(session).and_then(|name| self.rooms.get_mut(name)) =>
            {
                _ = out.accept(session);
                entry.has_followed.insert(session, true);
                if entry.is_arriving() {
                    entry.stage = Stage::Here;
                }
                packets_in(self.backlogs.new_part(session, backlog))
                    .for_each(|packet| entry.room.receive(session, packet));
            }
            Note::Join { room, greeting } if self.join(out, session, room, greeting).is_ok() => {}
            _ => out.refuse(session),
        }
    }

    /// Goes back to waiting for a member whose offer has been recalled, and returns whether its giver will offer it again.
    fn await_again(&mut self, session: Session) -> bool {
        let entry = self.entry_of(session).filter(|entry| entry.giver.is_some());
        entry.and_then(|entry| entry.has_followed.get_mut(&session)).map(|has_followed| *has_followed = false).is_some()
    }

    fn entry_of(&mut self, session: Session) -> Option<&mut Entry<R>> {
        self.rooms.get_mut(self.members.get(session)?)
    }
}

/// The node of this pool that is best placed to take more. One on another host is the last resort.
fn least_loaded(out: &mut Outbox) -> Option<NodeId> {
    let (own, port) = (out.id(), out.attachment().welcome().port);
    let mut nodes = out.nodes();
    nodes.retain(|node| {
        node.id != own && node.port == port && matches!(node.state, NodeState::Serving | NodeState::Unknown)
    });
    nodes.into_iter().min_by_key(|node| node.sessions.unwrap_or(u32::MAX)).map(|node| node.id)
}

impl<R> fmt::Debug for Rooms<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rooms").field("rooms", &self.rooms.keys()).finish_non_exhaustive()
    }
}
