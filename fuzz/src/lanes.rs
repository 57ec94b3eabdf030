//! The rings and the descriptors. Whatever a node writes where it can, the router sends only from that node's area or its own
//! copies, and to its own client unless it sends first, serves its neighbour, and gets every frame back.
//!
//! An input is a list of steps, each of 16 bytes: what to do, where, and with which value.

use std::cell::RefCell;
use std::sync::atomic::Ordering;
use std::time::Duration;

use net64_abi::command::Command;
use net64_abi::record::SendRecord;
use net64_engine::NodeSlot;
use net64_harness::{Client, Event, Node, Reply, Router};
use shm_ring::Ring;

const STEP_BYTES: usize = 16;
const MAX_STEPS: usize = 64;

/// The slot of a correct node on another port, which stays from one input to the next.
const NEIGHBOUR: NodeSlot = 0;
/// The slot of the node that the input drives.
const FUZZED: NodeSlot = 1;
/// The slot of a correct node on the fuzzed node's port, to which sessions can be handed off.
const SIBLING: NodeSlot = 2;

const NEIGHBOURS_PORT: u16 = 8000;

/// What a step does. An input's byte is an index into [`Action::ALL`], modulo its length.
#[derive(Clone, Copy)]
enum Action {
    PushRecord,
    PushEntry,
    StoreInSegment,
    AddInSegment,
    WriteSendArea,
    ReceivePacket,
    SetReleased,
    Turn,
    PushCommand,
}

impl Action {
    /// Every action, in the order of their declaration.
    const ALL: [Self; 9] = [
        Self::PushRecord,
        Self::PushEntry,
        Self::StoreInSegment,
        Self::AddInSegment,
        Self::WriteSendArea,
        Self::ReceivePacket,
        Self::SetReleased,
        Self::Turn,
        Self::PushCommand,
    ];
}

struct Step {
    action: Action,
    /// An offset, an entry, or a choice among sessions and nodes, as the action needs.
    target: u32,
    value: u64,
}

impl Step {
    fn from_bytes(bytes: [u8; STEP_BYTES]) -> Self {
        let [[action, ..], target, low, high] = bytemuck::cast::<_, [[u8; 4]; 4]>(bytes);
        Self {
            action: Action::ALL[usize::from(action) % Action::ALL.len()],
            target: u32::from_le_bytes(target),
            value: u64::from_le_bytes(bytemuck::cast([low, high])),
        }
    }

    fn to_bytes(&self) -> Vec<u8> {
        [&[self.action as u8, 0, 0, 0][..], &self.target.to_le_bytes(), &self.value.to_le_bytes()].concat()
    }
}

/// What is kept from one input to the next, because making a router is slow.
struct Fixture {
    router: Router,
    neighbour: Node,
    neighbours_session: Event,
}

thread_local! {
    static FIXTURE: RefCell<Fixture> = RefCell::new(Fixture::new());
}

impl Fixture {
    fn new() -> Self {
        let mut router = Router::with(|settings| settings.pool.idle_timeout = None);
        let mut neighbour = router.attach_to(NEIGHBOUR, NEIGHBOURS_PORT);
        let neighbours_session = router.connect_leased(&mut neighbour, client().on_port(NEIGHBOURS_PORT));
        Self { router, neighbour, neighbours_session }
    }

    fn assert_neighbour_is_served(&mut self) {
        let client = client().on_port(NEIGHBOURS_PORT);
        assert_eq!(self.router.open(&mut self.neighbour, client).session, self.neighbours_session.session);

        self.neighbour.send(&self.neighbours_session, b"unharmed");
        let replies = self.router.transmit();
        let payloads: Vec<_> = replies.iter().map(|reply| reply.payload_for(client)).collect();
        assert_eq!(payloads, [b"unharmed"]);
    }
}

/// The client of the fuzzed node's session.
fn client() -> Client {
    Client::v4(0)
}

/// The peer that the fuzzed node's commands name, and so the only one to which it may send first.
fn commands_peer() -> Client {
    Client::v4(1)
}

pub fn examples() -> Vec<Vec<u8>> {
    let step = |action, target, value| Step { action, target, value }.to_bytes();
    let send =
        |payload: u64, len: u64| step(Action::PushRecord, 0, payload | len << 32 | u64::from(SendRecord::SEND) << 48);
    let command = |kind: u16, node: u32, len: u64| step(Action::PushCommand, node << 8 | u32::from(kind) << 16, len);
    let receive = || step(Action::ReceivePacket, 0, 0);
    let turn = || step(Action::Turn, 0, 0);

    let examples = [
        vec![
            command(Command::MESSAGE, 0, 9000),
            command(Command::FENCE, 1, 0),
            turn(),
            receive(),
            command(Command::OFFER, 0, 8),
            turn(),
        ],
        vec![
            command(Command::SEND_FIRST, 0, 30),
            command(Command::CONFIRM, 0, 0),
            command(Command::MESSAGE, 2, 5),
            turn(),
        ],
        vec![send(4096, 64), send(2040, 1400), turn(), receive(), step(Action::SetReleased, 0, 3), turn()],
        vec![
            receive(),
            step(Action::StoreInSegment, 2, 0),
            step(Action::WriteSendArea, 512, 1),
            send(8192, 9000),
            turn(),
        ],
        vec![send(100, 0), step(Action::AddInSegment, 64, 0), step(Action::AddInSegment, 70, 0), turn()],
    ];
    examples.iter().map(|steps| steps.concat()).collect()
}

/// Has a node take the input's steps. Returns whether the node was still served at the end.
pub fn check(input: &[u8]) -> bool {
    FIXTURE.with_borrow_mut(|fixture| {
        let mut run = Run::new(fixture);
        let (steps, _) = input.as_chunks();
        for &step in steps.iter().take(MAX_STEPS) {
            run.take_step(Step::from_bytes(step));
        }
        run.finish()
    })
}

/// The run of one input.
struct Run<'a> {
    fixture: &'a mut Fixture,
    node: Node,
    session: Event,
    sibling: Node,
}

impl<'a> Run<'a> {
    fn new(fixture: &'a mut Fixture) -> Self {
        let mut node = fixture.router.attach(FUZZED);
        let session = fixture.router.connect_leased(&mut node, client());
        let sibling = fixture.router.attach(SIBLING);
        Self { fixture, node, session, sibling }
    }

    fn take_step(&mut self, Step { action, target, value }: Step) {
        let words = self.node.segment.atomic_u64_slice(0, self.node.segment.len() / 8).unwrap();
        let word = &words[target as usize % words.len()];
        match action {
            Action::PushRecord => {
                let session = self.choose_session(target as usize, value);
                self.node.try_push_record(bytemuck::cast([session, value]));
            }
            Action::PushEntry => self.node.try_push_entry(target),
            Action::StoreInSegment => word.store(value, Ordering::Relaxed),
            Action::AddInSegment => _ = word.fetch_add(value, Ordering::Relaxed),
            Action::WriteSendArea => {
                let last_offset = self.node.send_area.len() - size_of::<u64>() as u32;
                let offset = (target % self.node.send_area.len()).min(last_offset);
                self.node.send_area.write(offset, value).unwrap();
            }
            Action::ReceivePacket => self.fixture.router.receive(client(), b"more"),
            Action::SetReleased => self.node.released(0).store(value % 8, Ordering::Release),
            Action::Turn => self.turn(),
            Action::PushCommand => self.push_command(target, value),
        }
    }

    /// The node's own session, its neighbour's, or any bits at all.
    fn choose_session(&self, choice: usize, any: u64) -> u64 {
        let sessions = [self.session.session.to_bits(), self.fixture.neighbours_session.session.to_bits(), any];
        sessions[choice % sessions.len()]
    }

    fn push_command(&mut self, target: u32, value: u64) {
        let [session, node, kind, _] = target.to_le_bytes();
        let nodes =
            [self.fixture.neighbour.welcome.address, self.sibling.welcome.address, self.node.welcome.address, value];
        let command = Command {
            session: self.choose_session(session.into(), value),
            node: nodes[usize::from(node) % nodes.len()],
            number: value >> 32,
            barriers: value >> 62,
            peer_ip: commands_peer().flow().peer_ip.0,
            peer_port: commands_peer().address.port(),
            len: value as u16,
            kind: kind.into(),
            detail: (value >> 16) as u16,
            options: (value >> 40) as u16,
            local_port: 0,
            scope: 0,
        };
        self.node.try_push_command(0, command);
    }

    /// Lets the router work, and checks where all that it sends comes from and goes to.
    fn turn(&mut self) {
        let router = &mut self.fixture.router;
        router.loops[0].egress.arm_doorbells();
        router.pass(Duration::from_millis(1));

        let layout = *router.engine.layout();
        let area = layout.send_area(FUZZED)..layout.send_area(FUZZED + 1);
        for reply in router.transmit() {
            let span = reply.span();
            let end = span.offset + span.len;
            let is_own = area.start <= span.offset && end <= area.end;
            let is_routers_copy = end <= layout.receive_bytes;
            assert!(is_own || is_routers_copy, "{span:?} was sent");
            if let Reply::Datagram { datagram, .. } = reply {
                assert!([client().flow(), commands_peer().flow()].contains(&datagram.flow));
            }
        }
    }

    /// Removes both of the run's nodes, and checks that no harm is left. Returns false if the node was found corrupt.
    fn finish(self) -> bool {
        let Self { fixture, node, mut sibling, .. } = self;

        // Withdrawing the node runs its last commands, and its messages must be read before its slot is free.
        let receive_loop = &mut fixture.router.loops[0];
        receive_loop.ingress.withdraw(FUZZED, &mut receive_loop.backend, receive_loop.now);
        loop {
            let mut events = 0;
            for reader in [&mut fixture.neighbour, &mut sibling] {
                fixture.router.turn();
                events += reader.take().len();
            }
            if events == 0 {
                break;
            }
        }
        fixture.router.remove(SIBLING);
        fixture.router.transmit();

        open_whatever_is_left(&node);
        fixture.assert_neighbour_is_served();

        let router = &mut fixture.router;
        let mut reports = std::mem::take(&mut router.loops[0].corrupt);
        reports.append(&mut router.loops[0].backend.corrupt);
        assert!(reports.iter().all(|&slot| slot == FUZZED));

        router.remove(FUZZED);
        assert_eq!(router.sessions(), (0, 1));
        router.assert_all_buffers_are_free();
        reports.is_empty()
    }
}

/// Opens and uses the node's inbox ring, whatever has become of it.
///
/// The router never reads a ring's header again. A user of `shm-ring` who opens one does.
fn open_whatever_is_left(node: &Node) {
    let Ok(ring) = Ring::open_in(&node.segment, net64_abi::lane::FIRST_LANE + net64_abi::lane::INBOX) else { return };
    assert!(ring.capacity() * size_of::<u64>() < node.segment.len());
    _ = ring.take_over_consumer().pop_batch(&mut [0; 32]);
    _ = ring.take_over_producer().push_batch_quietly(&[0; 32]);
}
