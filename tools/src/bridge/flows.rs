//! The bridge's flows, and which of them makes way when room is short.
//!
//! A *flow* is one client's socket to the server. The server knows the client by that socket's port, so a player who
//! loses the socket is disconnected. A flow therefore outlasts its session for a while, in case the client comes back.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use net64_node::Session;

use super::room::Room;

/// A flow is more than a query once it has lasted this long, or has had this many round trips. A server browser that
/// has to answer a challenge makes one.
const QUERY_TIME: Duration = Duration::from_secs(1);
const QUERY_ROUND_TRIPS: u8 = 2;

/// A flow is established once it has had those round trips, and traffic in both directions for this long.
const ESTABLISHED_TIME: Duration = Duration::from_secs(3);

/// How long a flow is kept after its session has ended. It exceeds any game's own time-out.
const LINGER_TIME: Duration = Duration::from_secs(300);

/// Names a flow. No name is zero, and none is used twice.
pub type FlowId = u64;

/// How far a flow is established.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Query,
    /// Its session has ended.
    Lingering,
    Joining,
    /// It never makes way.
    Established,
}

/// Something that a flow has carried.
#[derive(Clone, Copy)]
pub enum Traffic {
    FromClient,
    FromServer,
    /// The server's word that the client has completed its handshake.
    Acceptance,
}

pub struct Flow<S> {
    pub upstream: S,
    pub session: Option<Session>,
    /// Whether the server has said that the client completed its handshake.
    pub was_accepted: bool,
    pub peer: SocketAddr,
    /// The server's address that the client last wrote to, if that is known.
    pub local_ip: Option<IpAddr>,
    standing: Standing,
    opened: Instant,
    /// When the flow last carried anything, or began to linger.
    last_active: Instant,
    last_from_client: Instant,
    last_from_server: Instant,
    /// How often the client has sent after a reply.
    round_trips: u8,
    is_answered: bool,
}

impl<S> Flow<S> {
    /// Records traffic, and returns the standing that the flow's traffic has now earned.
    fn record(&mut self, traffic: Traffic, now: Instant) -> Standing {
        match traffic {
            Traffic::FromClient => {
                self.last_from_client = now;
                self.round_trips = self.round_trips.saturating_add(std::mem::take(&mut self.is_answered).into());
            }
            Traffic::FromServer => {
                self.last_from_server = now;
                self.is_answered = true;
            }
            Traffic::Acceptance => return Standing::Established,
        }

        let is_conversation = self.round_trips >= QUERY_ROUND_TRIPS;
        if is_conversation && self.last_from_client.min(self.last_from_server) >= self.opened + ESTABLISHED_TIME {
            Standing::Established
        } else if is_conversation || now >= self.opened + QUERY_TIME {
            Standing::Joining
        } else {
            Standing::Query
        }
    }
}

/// The flows, whose sockets are of type `S`.
pub struct Flows<S> {
    room: Room,
    flows: HashMap<FlowId, Flow<S>>,
    by_session: HashMap<Session, FlowId>,
    lingering_by_peer: HashMap<SocketAddr, FlowId>,
    /// For each standing below established, its flows in the order of their last activity.
    queues: [BTreeSet<(Instant, FlowId)>; Standing::Established as usize],
    last_id: FlowId,
}

impl<S> Flows<S> {
    pub fn new(room: Room) -> Self {
        Self {
            room,
            flows: HashMap::new(),
            by_session: HashMap::new(),
            lingering_by_peer: HashMap::new(),
            queues: Default::default(),
            last_id: 0,
        }
    }

    pub fn get(&self, id: FlowId) -> Option<&Flow<S>> {
        self.flows.get(&id)
    }

    pub fn find(&self, session: Session) -> Option<FlowId> {
        self.by_session.get(&session).copied()
    }

    /// Whether a flow must make way before another is added.
    pub fn is_full(&self) -> bool {
        self.flows.len() >= self.room.total || self.unestablished() >= self.room.unestablished
    }

    fn unestablished(&self) -> usize {
        self.queues.iter().map(BTreeSet::len).sum()
    }

    /// The name that the next flow will get.
    pub fn next_id(&self) -> FlowId {
        self.last_id + 1
    }

    pub fn insert(&mut self, session: Session, peer: SocketAddr, upstream: S, now: Instant) {
        let id = self.next_id();
        let flow = Flow {
            upstream,
            session: Some(session),
            was_accepted: false,
            peer,
            local_ip: None,
            standing: Standing::Query,
            opened: now,
            last_active: now,
            last_from_client: now,
            last_from_server: now,
            round_trips: 0,
            is_answered: false,
        };
        self.last_id = id;
        self.flows.insert(id, flow);
        self.by_session.insert(session, id);
        self.queues[Standing::Query as usize].insert((now, id));
    }

    /// Gives a new session the flow that its client has left behind, if there is one, and returns that flow.
    pub fn resume(&mut self, session: Session, peer: SocketAddr, now: Instant) -> Option<&Flow<S>> {
        let id = self.lingering_by_peer.remove(&peer)?;
        self.flows.get_mut(&id)?.session = Some(session);
        self.by_session.insert(session, id);
        self.set_standing(id, Standing::Joining, now);
        self.get(id)
    }

    pub fn set_local_ip(&mut self, session: Session, ip: IpAddr) {
        if let Some(flow) = self.find(session).and_then(|id| self.flows.get_mut(&id)) {
            flow.local_ip = Some(ip);
        }
    }

    /// Records traffic, and returns the flow if that has just shown it to be more than a query.
    pub fn record(&mut self, id: FlowId, traffic: Traffic, now: Instant) -> Option<&Flow<S>> {
        let may_establish = self.flows.len() - self.unestablished() < self.room.established();
        let flow = self.flows.get_mut(&id)?;
        let was_query = flow.standing == Standing::Query;
        flow.was_accepted |= matches!(traffic, Traffic::Acceptance);
        if matches!(flow.standing, Standing::Query | Standing::Joining) {
            let highest = if may_establish { Standing::Established } else { Standing::Joining };
            let standing = flow.record(traffic, now).clamp(flow.standing, highest);
            self.set_standing(id, standing, now);
        }
        self.get(id).filter(|flow| was_query && flow.standing != Standing::Query)
    }

    /// Records that a session has ended. Its flow lingers, unless it was a mere query.
    pub fn end_session(&mut self, session: Session, peer: SocketAddr, now: Instant) {
        let Some(id) = self.by_session.remove(&session) else { return };
        let Some(flow) = self.flows.get_mut(&id) else { return };
        if flow.standing == Standing::Query {
            self.remove(id);
            return;
        }
        flow.session = None;
        flow.peer = peer;
        if let Some(&earlier) = self.lingering_by_peer.get(&peer) {
            self.remove(earlier);
        }
        self.lingering_by_peer.insert(peer, id);
        self.set_standing(id, Standing::Lingering, now);
    }

    /// Removes a session's flow at once, so that the server takes its client for a new one if that comes back.
    pub fn forget(&mut self, session: Session) {
        if let Some(id) = self.find(session) {
            self.remove(id);
        }
    }

    /// Removes the flows that have lingered for long enough.
    pub fn expire(&mut self, now: Instant) {
        while let Some(&(since, id)) = self.queues[Standing::Lingering as usize].first()
            && now >= since + LINGER_TIME
        {
            self.remove(id);
        }
    }

    /// Removes the longest silent of the least established flows, and returns it.
    ///
    /// Every flow begins as a query. So queries are passed over while they are few, or else a table full of other flows
    /// would have each newcomer push out the one before.
    pub fn evict(&mut self) -> Option<Flow<S>> {
        let [queries, lingering, joining] = &self.queues;
        let are_queries_few = queries.len() < self.unestablished() / 4;
        let order = if are_queries_few { [lingering, joining, queries] } else { [queries, lingering, joining] };
        let &(_, id) = order.into_iter().find_map(BTreeSet::first)?;
        self.remove(id)
    }

    fn set_standing(&mut self, id: FlowId, standing: Standing, now: Instant) {
        let Some(flow) = self.flows.get_mut(&id) else { return };
        if let Some(queue) = self.queues.get_mut(flow.standing as usize) {
            queue.remove(&(flow.last_active, id));
        }
        flow.standing = standing;
        flow.last_active = now;
        if let Some(queue) = self.queues.get_mut(standing as usize) {
            queue.insert((now, id));
        }
    }

    fn remove(&mut self, id: FlowId) -> Option<Flow<S>> {
        let flow = self.flows.remove(&id)?;
        if let Some(queue) = self.queues.get_mut(flow.standing as usize) {
            queue.remove(&(flow.last_active, id));
        }
        match flow.session {
            Some(session) => self.by_session.remove(&session),
            None => self.lingering_by_peer.remove(&flow.peer),
        };
        Some(flow)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOM: Room = Room { total: 64, unestablished: 48 };

    /// A table of flows, and a clock that moves by a millisecond with each exchange.
    struct Table {
        flows: Flows<()>,
        now: Instant,
    }

    fn peer_of(session: Session) -> SocketAddr {
        ([192, 0, 2, 1], session.to_bits() as u16).into()
    }

    impl Table {
        fn new() -> Self {
            Self { flows: Flows::new(ROOM), now: Instant::now() }
        }

        /// Opens a flow as the bridge does, and has it carry this many requests with their replies.
        fn open(&mut self, exchanges: u32) -> Session {
            while self.flows.is_full() {
                self.flows.evict().unwrap();
            }
            let session = Session::from_bits(self.flows.next_id());
            self.flows.insert(session, peer_of(session), (), self.now);
            for _ in 0..exchanges {
                self.exchange(session);
            }
            session
        }

        fn exchange(&mut self, session: Session) {
            self.now += Duration::from_millis(1);
            let id = self.flows.find(session).expect("the flow has been evicted");
            self.flows.record(id, Traffic::FromClient, self.now);
            self.flows.record(id, Traffic::FromServer, self.now);
        }

        fn open_established(&mut self) -> Session {
            let session = self.open(3);
            self.now += ESTABLISHED_TIME;
            self.exchange(session);
            session
        }
    }

    #[test]
    fn queries_make_way_for_each_other_and_not_for_a_silent_player_or_a_spectator() {
        let mut table = Table::new();
        let loading = table.open(3);
        let spectator = table.open(1);
        table.now += QUERY_TIME;
        table.flows.record(table.flows.find(spectator).unwrap(), Traffic::FromServer, table.now);

        for number in 0..10_000 {
            table.open(1 + number % 2);
        }
        assert_eq!(table.flows.flows.len(), ROOM.unestablished);
        assert!(table.flows.find(loading).is_some() && table.flows.find(spectator).is_some());
    }

    #[test]
    fn flows_that_look_like_players_neither_evict_an_established_one_nor_keep_a_newcomer_out() {
        let mut table = Table::new();
        let player = table.open_established();
        for _ in 0..1000 {
            table.open(3);
        }
        let newcomer = table.open(1);
        for _ in 0..5 {
            table.open(3);
        }
        table.exchange(newcomer);

        for _ in 0..1000 {
            table.open_established();
        }
        table.exchange(player);
        assert_eq!(table.flows.flows.len(), ROOM.total);
    }

    #[test]
    fn a_player_who_comes_back_in_time_has_the_same_flow() {
        let mut table = Table::new();
        let sessions = [table.open(1), table.open_established(), table.open_established()];
        let [query, prompt, late] = sessions;
        let flow = table.flows.find(prompt);
        for session in sessions {
            table.flows.end_session(session, peer_of(session), table.now);
        }

        let next = Session::from_bits(100);
        assert!(table.flows.resume(next, peer_of(query), table.now).is_none());
        assert!(table.flows.resume(next, peer_of(prompt), table.now).is_some());
        table.flows.expire(table.now + LINGER_TIME);
        assert_eq!(table.flows.find(next), flow);
        assert!(table.flows.resume(Session::from_bits(101), peer_of(late), table.now).is_none());
        assert_eq!(table.flows.flows.len(), 1);
    }
}
