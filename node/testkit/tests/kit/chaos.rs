//! Nodes hand sessions off, refuse them, close them, write to each other and die, at moments that a seed picks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use net64_node::{Event, Inbox, NodeId, Outbox, SendError, Session};
use net64_testkit::Network;

struct Shard {
    inbox: Inbox,
    out: Outbox,
    /// For each session, the number that its next packet must have.
    players: BTreeMap<Session, u64>,
    /// How many messages this shard has sent to each node, and has had from each.
    sent: BTreeMap<NodeId, u64>,
    heard: BTreeMap<NodeId, u64>,
}

/// What has happened in one run.
#[derive(Default)]
struct History {
    hand_offs: u32,
    stays: u32,
    /// For each node that has died, how many messages it had read from each other node.
    last_heard: BTreeMap<NodeId, BTreeMap<NodeId, u64>>,
    /// Sessions that were closed or whose node died, so that packets may be missing.
    ended: BTreeSet<Session>,
    /// Every session that each client has had.
    sessions: BTreeMap<SocketAddr, BTreeSet<Session>>,
}

/// A payload that starts with `number`. One in 40 needs a large buffer.
fn padded(number: u64, random: &mut Rng) -> Vec<u8> {
    let mut bytes = number.to_le_bytes().to_vec();
    bytes.resize(if random.u8(..40) == 0 { 9000 } else { random.usize(8..100) }, 0);
    bytes
}

fn number_in(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().unwrap())
}

impl Shard {
    fn new(network: &mut Network, random: &mut Rng) -> Self {
        let batch = random.choice([1, 5, usize::MAX]).unwrap();
        let (inbox, out) = network.attach(|node| node.max_batch(batch).attach());
        Self { inbox, out, players: BTreeMap::new(), sent: BTreeMap::new(), heard: BTreeMap::new() }
    }

    /// Handles one batch, and returns whether it had anything in it.
    fn read(&mut self, random: &mut Rng, history: &mut History) -> bool {
        let Self { inbox, out, players, sent, heard } = self;
        let batch = inbox.try_recv().unwrap();
        for event in &batch {
            match event {
                Event::Opened { session, peer, .. } => {
                    out.accept(session).unwrap();
                    history.sessions.entry(peer).or_default().insert(session);
                }
                Event::Packet { session, payload, .. } => {
                    let next = players.entry(session).or_insert(number_in(payload));
                    assert_eq!(number_in(payload), *next);
                    *next += 1;
                    out.send(session, &payload[..8]).unwrap();
                }
                Event::Fenced { session, .. } => out.hand_off(session, &padded(players[&session], random)).unwrap(),
                Event::Offered { session, .. } if random.u8(..4) == 0 && !players.contains_key(&session) => {
                    out.refuse(session)
                }
                Event::Offered { session, state, .. } => {
                    assert_eq!(players.insert(session, number_in(state)), None);
                    out.accept(session).unwrap();
                }
                Event::HandedOff { session, .. } => {
                    history.hand_offs += 1;
                    assert!(players.remove(&session).is_some() || history.ended.contains(&session));
                }
                Event::Stayed { session, .. } => history.stays += u32::from(players.contains_key(&session)),
                Event::Closed { session, .. } => _ = players.remove(&session),
                Event::Message { from, payload, .. } => {
                    let count = heard.entry(from).or_default();
                    assert_eq!(number_in(payload), *count);
                    *count += 1;
                }
                Event::NodeLeft { node, unread, .. } => {
                    let read = history.last_heard[&node].get(&out.id()).unwrap_or(&0);
                    assert_eq!(sent.remove(&node).unwrap_or(0), read + unread);
                }
                other => panic!("{other:?}"),
            }
        }
        !batch.is_empty()
    }

    /// Closes a session, begins a hand-off, or sends some messages.
    fn act(&mut self, random: &mut Rng, history: &mut History) {
        let other = random.choice(self.out.nodes()).unwrap().id;
        match (random.u8(..100), random.choice(self.players.keys().copied())) {
            (0, Some(session)) => {
                self.out.close(session);
                self.players.remove(&session);
                history.ended.insert(session);
            }
            (1..60, Some(session)) => {
                let begun = self.out.begin_hand_off(session, other);
                assert!(
                    matches!(begun, Ok(()) | Err(SendError::InHandOff | SendError::NoSuchNode | SendError::Full)),
                    "{begun:?}"
                );
            }
            _ => {
                for _ in 0..random.usize(..12) {
                    let count = self.sent.entry(other).or_default();
                    *count += u64::from(self.out.send_message(other, &padded(*count, random)).is_ok());
                }
            }
        }
    }
}

fn run(seed: u64) -> History {
    let mut network = Network::new(seed);
    let mut random = Rng::with_seed(seed);
    let mut history = History::default();
    let mut shards: Vec<_> = (0..3).map(|_| Shard::new(&mut network, &mut random)).collect();
    // How many packets each client has sent.
    let mut clients: BTreeMap<_, u64> = (0..12).map(|_| (network.client(), 0)).collect();

    for _ in 0..4000 {
        let which = random.usize(..shards.len());
        match random.u16(..1000) {
            0 => {
                let dead = shards.remove(which);
                history.ended.extend(dead.players.keys());
                history.last_heard.insert(dead.out.id(), dead.heard.clone());
                drop(dead);
                shards.push(Shard::new(&mut network, &mut random));
            }
            1..130 => {
                let (&client, next) = random.choice(&mut clients).unwrap();
                network.send(client, 7777, &next.to_le_bytes());
                *next += 1;
            }
            130..230 => shards[which].act(&mut random, &mut history),
            230..600 => _ = shards[which].read(&mut random, &mut history),
            600..800 => shards[which].out.flush(),
            _ => network.advance(Duration::from_micros(500)),
        }
    }
    run_until_quiet(&mut network, &mut shards, &mut random, &mut history);

    let owned = check_each_session_has_one_node(&network, &shards);
    check_every_message_arrived(&shards);
    for (client, sent) in clients {
        let replies = Vec::from_iter(std::iter::from_fn(|| network.recv(client)).map(|reply| number_in(&reply)));
        let sessions = &history.sessions[&client];
        if sessions.len() == 1 && sessions.is_disjoint(&history.ended) && sessions.is_subset(&owned) {
            // The client's very first packet may have gone to a node that died before reading it.
            assert!(replies.iter().copied().eq(replies[0]..sent), "{replies:?} of {sent}");
        }
    }
    history
}

fn run_until_quiet(network: &mut Network, shards: &mut [Shard], random: &mut Rng, history: &mut History) {
    let mut had_events = true;
    while had_events {
        for shard in shards.iter_mut() {
            shard.out.flush();
        }
        network.advance(Duration::ZERO);
        had_events = false;
        for shard in shards.iter_mut() {
            had_events |= shard.read(random, history);
        }
    }
}

/// Returns the sessions that the shards have.
fn check_each_session_has_one_node(network: &Network, shards: &[Shard]) -> BTreeSet<Session> {
    let mut owned = BTreeSet::new();
    for &session in shards.iter().flat_map(|shard| shard.players.keys()) {
        assert!(owned.insert(session), "two nodes have {session}");
    }
    assert_eq!(network.accepted_sessions() as usize, owned.len());
    owned
}

fn check_every_message_arrived(shards: &[Shard]) {
    for sender in shards {
        let from = sender.out.id();
        for (to, sent) in &sender.sent {
            let recipient = shards.iter().find(|shard| shard.out.id() == *to);
            let heard = recipient.and_then(|recipient| recipient.heard.get(&from)).unwrap_or(&0);
            assert_eq!(heard, sent, "from {from} to {to}");
        }
    }
}

#[test]
fn every_session_has_one_node_and_nothing_is_lost_unannounced() {
    let mut hand_offs = 0;
    let mut stays = 0;
    let mut deaths = 0;
    for seed in 0..std::env::var("NET64_SEEDS").map_or(30, |seeds| seeds.parse().unwrap()) {
        println!("seed {seed}");
        let history = run(seed);
        hand_offs += history.hand_offs;
        stays += history.stays;
        deaths += history.last_heard.len();
    }
    assert!(hand_offs > 1000 && stays > 300 && deaths > 30, "{hand_offs}, {stays}, {deaths}");
}
