//! The packet threads, and all that the control thread can ask of them.
//!
//! Each receive loop has a TX worker, which runs on a thread of its own or as a step of the loop. Follow a packet in
//! through [`receive_loop`] and out through [`tx_worker`]; [`worker`] decides when a thread sleeps.
//!
//! # What holds up packets
//!
//! A packet thread never waits for a node or a client. It does own the flow table, the lanes and its ends of the
//! sockets, so some work that is not a packet's falls to it, and packets wait in the kernel meanwhile:
//!
//! | when | the loop | cost grows with |
//! |---|---|---|
//! | A node leaves, or gives a port up | Scans its whole flow table to close the node's sessions or give them to new owners | `--max-sessions` |
//! | The router takes over or recovers | Enters every restored session | the sessions |
//! | There are more sessions than ever before | May take a page fault, in the session table or in its file | nothing |
//! | The host's rules or routes change | Searches the session table for the leases to end, a part in each turn | the sessions |
//! | A node sends first | Asks the kernel for a route, and sends through a socket | the node's commands, a batch in each turn |
//! | A port is added or removed | Makes system calls for each socket. On io_uring it waits for their receives to be cancelled | the addresses |
//! | An operator lists or kicks sessions | Looks them up, [`SESSIONS_PER_JOB`] at a time | nothing |
//! | An operator or a scrape asks for the status | Copies its counters | `--max-nodes` |
//! | Each second, while there are nodes | Copies its counts of drops, and asks each AF_XDP socket for the kernel's | the queues |
//! | The interface is checked | Asks each AF_XDP socket whether its device is still there | the queues |
//! | A capture runs | Filters and copies each packet, as the TX worker does too | the traffic |
//!
//! Whatever is slow to close, unmap or free is passed back to the control thread and dropped there.

mod command_sockets;
mod movable;
mod naps;
mod node_ports;
mod pinning;
mod poller;
mod progress;
mod read_order;
mod receive_loop;
mod remote;
mod rx_queues;
mod rx_sockets;
mod snapshot;
mod source_probe;
mod spawn;
mod taps;
mod tx_queues;
mod tx_worker;
mod wakers;
mod worker;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::Scope;

use anyhow::Result;
use net64_abi::address::Address;
use net64_engine::{
    Affected, Counters, Ethernet, IngressLane, Nanos, NodeSlot, OutboxReader, Policy, PoolPolicy, PortCount, Rules,
    Tenant, UnplacedSession,
};
use net64_userspace::xdp;
pub(crate) use node_ports::Doorbells;
use node_ports::NodePort;
pub(crate) use pinning::Pinning;
use remote::{LoopRemote, TxRemote};
pub(crate) use snapshot::Traffic;
pub(crate) use spawn::ThreadSetup;
pub(crate) use taps::CaptureSink;
use taps::Tap;
pub(crate) use wakers::Bell;
use wakers::Wakers;

use crate::config::QueuePlace;
use crate::port::Port;

/// How many sessions one job deals with. Each is a few cache misses, during which the loop's packets wait.
const SESSIONS_PER_JOB: usize = 64;

/// The control thread's handle on the packet threads. Dropping it ends them.
///
/// Each operation runs as a job on the threads that it concerns, one thread after another and between two turns. It has
/// taken effect on all of them when it returns.
pub(crate) struct Threads {
    loops: Vec<LoopRemote>,
    /// The TX worker of each loop.
    tx_workers: Vec<TxRemote>,
    wakers: Arc<Wakers>,
    wanted_addresses: mpsc::Receiver<SocketAddr>,
    has_tx_threads: bool,
}

/// What the packet threads need to serve a node.
pub(crate) struct NodeLanes {
    /// The router's end of the node's inbox on each loop.
    pub(crate) inboxes: Vec<IngressLane>,
    /// The router's end of the node's outbox on each loop.
    pub(crate) outboxes: Vec<OutboxReader>,
    pub(crate) doorbells: Doorbells,
    pub(crate) ports: Vec<Arc<Port>>,
}

/// The threads themselves.
impl Threads {
    /// Starts every receive loop and TX worker. They have no nodes, ports or queues yet.
    pub(crate) fn start<'scope>(scope: &'scope Scope<'scope, '_>, setup: &ThreadSetup<'scope>) -> Result<Self> {
        let layout = setup.engine.layout();
        let (want_address, wanted_addresses) = mpsc::sync_channel(layout.max_nodes.into());
        let wakers = Arc::new(Wakers::new(layout, want_address)?);

        let mut loops = Vec::new();
        let mut tx_workers = Vec::new();
        for index in 0..layout.loops as usize {
            let (receive_loop, tx_worker) = spawn::start_loop(scope, setup, &wakers, index)?;
            loops.push(receive_loop);
            tx_workers.push(tx_worker);
        }
        Ok(Self { loops, tx_workers, wakers, wanted_addresses, has_tx_threads: setup.tx_threads })
    }

    pub(crate) fn loop_count(&self) -> usize {
        self.loops.len()
    }

    /// Returns whether the TX workers have threads of their own.
    pub(crate) fn has_tx_threads(&self) -> bool {
        self.has_tx_threads
    }

    /// Returns the bell that wakes the control thread. [`take_corrupt_nodes`](Self::take_corrupt_nodes) silences it.
    pub(crate) fn control_bell(&self) -> &Arc<Bell> {
        self.wakers.control_bell()
    }

    /// Returns once every thread has finished a turn, and so never if one is stuck.
    pub(crate) fn ping(&self) {
        for remote in &self.loops {
            remote.run(|_, _| ());
        }
        for remote in &self.tx_workers {
            remote.run(|_, _| ());
        }
    }

    /// Adds up the threads' counters. This costs them less than [`traffic`](Self::traffic), and leaves out the kernel's
    /// drops at UDP sockets.
    pub(crate) fn counters(&self) -> Counters {
        let mut sum = Counters::default();
        for remote in &self.loops {
            sum.add(&remote.run(|receive, _| receive.counters()));
        }
        for remote in &self.tx_workers {
            sum.add(&remote.run(|worker, _| worker.counters()));
        }
        sum
    }

    /// Adds up what the threads have counted, and what the kernel has counted for their sockets.
    pub(crate) fn traffic(&self, max_nodes: u16) -> Traffic {
        let loops = self.loops.iter().map(|remote| remote.run(move |receive, _| receive.snapshot(max_nodes)));
        let tx_workers = self.tx_workers.iter().map(|remote| remote.run(move |worker, _| worker.snapshot(max_nodes)));
        Traffic::sum(loops.collect(), tx_workers.collect(), max_nodes)
    }

    /// Adds up what the threads have received for each of these ports, and what they have sent from it.
    pub(crate) fn counts_at(&self, ports: Arc<[u16]>) -> Vec<[PortCount; 2]> {
        let mut sums = vec![[PortCount::default(); 2]; ports.len()];
        for remote in &self.loops {
            let ports = ports.clone();
            sums = remote.run(move |receive, _| {
                for ([all_received, all_sent], &port) in sums.iter_mut().zip(ports.iter()) {
                    let [received, sent] = receive.counts_at(port);
                    all_received.add(received);
                    all_sent.add(sent);
                }
                sums
            });
        }
        for remote in &self.tx_workers {
            let ports = ports.clone();
            sums = remote.run(move |worker, _| {
                for ([_, all_sent], &port) in sums.iter_mut().zip(ports.iter()) {
                    all_sent.add(worker.count_at(port));
                }
                sums
            });
        }
        sums
    }
}

/// Nodes, in the order of a node's life.
impl Threads {
    /// Starts serving a node: the way out first, and then the way in. The node counts as awaited until
    /// [`note_welcomed`](Self::note_welcomed). Even after an error, the steps of its leaving undo this.
    pub(crate) fn attach_node(&self, node: NodeSlot, lanes: NodeLanes, draining: bool) -> io::Result<()> {
        let NodeLanes { inboxes, outboxes, doorbells, ports } = lanes;
        self.wakers.forget_corrupt(node);

        for (index, outbox) in outboxes.into_iter().enumerate() {
            let port = NodePort { ports: ports.clone(), bell: doorbells.of_outbox(index) };
            self.tx_workers[index].run(move |worker, poller| worker.attach(node, outbox, port, poller))?;
        }
        for (index, inbox) in inboxes.into_iter().enumerate() {
            let port = NodePort { ports: ports.clone(), bell: doorbells.of_commands(index) };
            self.loops[index].run(move |receive, poller| receive.attach(node, inbox, port, draining, poller))?;
        }
        Ok(())
    }

    /// Notes that a node is being given its lanes, so that it can be told of the sessions that it inherits.
    pub(crate) fn note_welcomed(&self, node: NodeSlot) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.note_welcomed(node));
        }
    }

    /// Changes a preloaded node's ports. Its sessions on any other are closed.
    pub(crate) fn set_ports(&self, node: NodeSlot, ports: &[Arc<Port>]) {
        for remote in &self.tx_workers {
            let ports = ports.to_vec();
            drop(remote.run(move |worker, _| worker.set_ports(node, ports)));
        }
        for remote in &self.loops {
            let numbers = ports.iter().map(|port| port.number()).collect();
            let ports = ports.to_vec();
            drop(remote.run(move |receive, _| receive.set_ports(node, numbers, ports)));
        }
    }

    /// Stops or resumes giving a node new sessions.
    pub(crate) fn set_draining(&self, node: NodeSlot, draining: bool) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.set_draining(node, draining));
        }
    }

    /// Changes whose a node is.
    pub(crate) fn set_tenant(&self, node: NodeSlot, tenant: Tenant) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.set_tenant(node, tenant));
        }
    }

    /// Changes a node's limits.
    pub(crate) fn set_pool(&self, node: NodeSlot, pool: PoolPolicy) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.set_pool(node, pool));
        }
        for remote in &self.tx_workers {
            remote.run(move |worker, _| worker.set_vouch_budget(node, pool.vouch_budget));
        }
    }

    /// Returns the nodes whose rings have been found to make no sense since the last call.
    pub(crate) fn take_corrupt_nodes(&self) -> Vec<NodeSlot> {
        self.wakers.take_corrupt()
    }

    /// Runs these nodes' commands, up to the first of each that has to wait.
    pub(crate) fn run_commands(&self, nodes: &[NodeSlot]) {
        for remote in &self.loops {
            for &node in nodes {
                remote.run(move |receive, _| receive.run_commands_of(node));
            }
        }
    }

    /// Gives a node nothing more. Its sessions stay, so that its last replies can go.
    pub(crate) fn stop_delivering(&self, node: NodeSlot) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.stop_delivering(node));
        }
    }

    /// Returns whether all that a node has flushed has gone to the kernel, or never will.
    pub(crate) fn is_drained(&self, node: NodeSlot) -> bool {
        self.tx_workers.iter().all(|remote| remote.run(move |worker, _| worker.is_drained(node)))
    }

    /// Drops what a node has not yet sent, and lets go of its port and its doorbells.
    pub(crate) fn stop_sending(&self, node: NodeSlot) {
        for remote in &self.tx_workers {
            remote.run(move |worker, poller| worker.stop_sending(node, poller));
        }
        for remote in &self.loops {
            remote.run(move |receive, poller| receive.stop_sending(node, poller));
        }
    }

    /// Closes a node's sessions, or gives them to new owners if its pool inherits.
    pub(crate) fn end_sessions(&self, node: NodeSlot) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.end_sessions(node));
        }
    }

    /// Returns whether messages or hand-offs of a node that has left are still on their way. Those that wait for a
    /// stalled node are dropped.
    pub(crate) fn has_in_transit(&self, node: NodeSlot) -> bool {
        // Every loop is asked, whatever the others say, because each does its own dropping.
        let mut any = false;
        for remote in &self.loops {
            any |= remote.run(move |receive, _| receive.has_in_transit(node));
        }
        any
    }

    /// Returns whether the NIC may still read from a node's send area.
    pub(crate) fn has_in_flight(&self, node: NodeSlot) -> bool {
        self.tx_workers.iter().any(|remote| remote.run(move |worker, _| worker.has_in_flight(node)))
    }

    /// Takes back the frames of a node that can no longer reach them, and empties its slot.
    pub(crate) fn detach_node(&self, node: NodeSlot) {
        for remote in &self.tx_workers {
            drop(remote.run(move |worker, _| worker.detach(node)));
        }
        for remote in &self.loops {
            drop(remote.run(move |receive, _| receive.detach(node)));
        }
    }
}

/// Kernel sockets.
impl Threads {
    /// Starts reading a port's sockets, in place of any that were being read for that port number. Even after an error,
    /// [`stop_reading_port`](Self::stop_reading_port) undoes it.
    pub(crate) fn read_port(&self, port: &Port) -> io::Result<()> {
        let number = port.number();
        for (index, remote) in self.loops.iter().enumerate() {
            let sockets = port.sockets_read_by(index, self.loops.len());
            remote.run(move |receive, poller| receive.read_port(number, sockets, poller))?;
        }
        Ok(())
    }

    pub(crate) fn stop_reading_port(&self, number: u16) {
        for remote in &self.loops {
            drop(remote.run(move |receive, poller| receive.stop_reading_port(number, poller)));
        }
    }

    /// Returns the addresses from which nodes wait to send first, and to which their ports are not yet bound.
    pub(crate) fn take_wanted_addresses(&self) -> Vec<SocketAddr> {
        self.wanted_addresses.try_iter().collect()
    }

    /// Returns whether a datagram has had to wait for room in a socket since the last call.
    pub(crate) fn take_full_socket(&self) -> bool {
        self.wakers.take_full_socket()
    }

    /// Has the nodes of a port whose addresses have changed send through its new sockets.
    pub(crate) fn replace_sending_port(&self, port: &Arc<Port>) {
        for remote in &self.tx_workers {
            let port = port.clone();
            remote.run(move |worker, _| worker.replace_port(&port));
        }
        for remote in &self.loops {
            let port = port.clone();
            remote.run(move |receive, _| receive.replace_sending_port(&port));
        }
    }

    /// Stops sessions from changing, once no port is being read. What has been read reaches its node.
    pub(crate) fn pause(&self) {
        // The second round is for what crossed between loops in the first.
        for _ in 0..2 {
            for remote in &self.loops {
                remote.run(|receive, _| receive.pause());
            }
        }
    }

    pub(crate) fn resume(&self) {
        for remote in &self.loops {
            remote.run(|receive, _| receive.resume());
        }
    }
}

/// AF_XDP queues.
impl Threads {
    /// Divides each loop's queue frames among so many banks, while no queue is open.
    pub(crate) fn divide_queue_frames(&self, banks: u32) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.divide_queue_frames(banks));
        }
    }

    /// Gives a socket, which is not bound yet, frames of its bank.
    pub(crate) fn fill_queue(&self, place: QueuePlace, mut socket: xdp::Socket) -> xdp::Socket {
        self.loops[usize::from(place.loop_index)].run(move |receive, _| {
            receive.fill(place, &mut socket.receiver);
            socket
        })
    }

    /// Starts reading a queue. Even after an error, [`close_wire`](Self::close_wire) takes its frames back.
    pub(crate) fn read_queue(&self, place: QueuePlace, receiver: xdp::Receiver) -> io::Result<()> {
        self.loops[usize::from(place.loop_index)]
            .run(move |receive, poller| receive.read_queue(place, receiver, poller))
    }

    /// Gives a loop's TX worker the queue on which it sends for one wire.
    pub(crate) fn send_on_queue(&self, place: QueuePlace, transmitter: xdp::Transmitter) {
        let remote = &self.tx_workers[usize::from(place.loop_index)];
        remote.run(move |worker, _| worker.add_transmitter(place.wire, transmitter));
    }

    /// Describes the interface. Without that no session gets a lease. A TX worker uses its queues from the next such call on.
    pub(crate) fn set_ethernet(&self, ethernet: Option<Ethernet>) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.set_ethernet(ethernet));
        }
        for remote in &self.tx_workers {
            remote.run(move |worker, _| worker.set_ethernet(ethernet));
        }
    }

    /// Takes in all that the queues hold.
    pub(crate) fn empty_queues(&self) {
        for remote in &self.loops {
            remote.run(|receive, _| receive.catch_up());
        }
    }

    /// Returns whether a wire's device has been removed, or moved to another namespace.
    pub(crate) fn has_lost_device(&self, wire: u8) -> bool {
        self.loops[0].run(move |receive, _| receive.has_lost_device(wire))
    }

    /// Returns whether the kernel has yet to finish with any frame that was sent on a wire.
    pub(crate) fn has_frames_on(&self, wire: u8) -> bool {
        self.tx_workers.iter().any(|remote| remote.run(move |worker, _| worker.has_frames_on(wire)))
    }

    /// Closes the AF_XDP sockets of a wire that the interface's description leaves out. The frames that the kernel held for
    /// receiving stay out of use until [`end_quarantine`](Self::end_quarantine).
    pub(crate) fn close_wire(&self, wire: u8, ifindex: u32) {
        for remote in &self.tx_workers {
            drop(remote.run(move |worker, _| worker.remove_transmitter(wire)));
        }
        let remove = |remote: &LoopRemote| remote.run(move |receive, poller| receive.remove_queues(wire, poller));
        let receivers = self.loops.iter().map(remove).collect();
        for (remote, frames) in self.loops.iter().zip(rx_queues::close_together(receivers)) {
            remote.run(move |receive, _| receive.quarantine(ifindex, frames));
        }
    }

    /// Uses the frames of closed sockets again, now that the NIC has let go of them.
    pub(crate) fn end_quarantine(&self, ifindex: u32) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.end_quarantine(ifindex));
        }
    }

    /// Returns how many steered packets have gone missing since the last call, which should be about a second ago.
    pub(crate) fn audit_receiving(&self) -> u64 {
        self.loops.iter().map(|remote| remote.run(|receive, _| receive.audit_queues())).sum()
    }

    /// Returns whether any queue has had frames to send since the last call, and the kernel has taken none.
    pub(crate) fn audit_sending(&self) -> bool {
        // Every worker is asked, whatever the others say, because each notes how far its queues are.
        self.tx_workers.iter().filter(|remote| remote.run(|worker, _| worker.is_stuck())).count() > 0
    }
}

/// The rules by which packets are admitted.
impl Threads {
    /// Has the kernel judge every flow again within two seconds.
    pub(crate) fn hurry_leases(&self) {
        for remote in &self.loops {
            remote.run(|receive, _| receive.hurry_leases());
        }
    }

    /// Has the kernel judge some flows again as soon as can be.
    pub(crate) fn end_leases_of(&self, affected: Affected) {
        let affected = Arc::new(affected);
        for remote in &self.loops {
            let affected = affected.clone();
            remote.run(move |receive, _| receive.end_leases_of(&affected));
        }
    }

    /// Replaces the deny and allow lists.
    pub(crate) fn set_rules(&self, rules: Rules) {
        let rules = Arc::new(rules);
        for remote in &self.loops {
            let rules = rules.clone();
            drop(remote.run(|receive, _| receive.set_rules(rules)));
        }
    }

    /// Gives a port's sessions a rate of their own, or else the one that all ports have.
    pub(crate) fn set_port_rate(&self, port: u16, packets_per_second: Option<u32>) {
        for remote in &self.loops {
            remote.run(move |receive, _| receive.set_port_rate(port, packets_per_second));
        }
    }

    /// Changes the rate of sessions, the lengths and the rule for checksums.
    pub(crate) fn set_limits(&self, policy: &Policy) {
        for remote in &self.loops {
            let policy = policy.clone();
            remote.run(move |receive, _| receive.set_limits(&policy));
        }
    }
}

/// Sessions.
impl Threads {
    /// Gives each loop its restored sessions, once their nodes are attached.
    pub(crate) fn adopt_sessions(&self, by_loop: Vec<Vec<UnplacedSession>>) {
        for (remote, sessions) in self.loops.iter().zip(by_loop) {
            remote.run(move |receive, _| receive.adopt(&sessions));
        }
    }

    /// Returns when each of these sessions of loop `home` last had a packet, or `None` for one that has closed.
    pub(crate) fn last_heard(&self, home: usize, sessions: &[Address]) -> Vec<Option<Nanos>> {
        let mut times = Vec::new();
        for chunk in sessions.chunks(SESSIONS_PER_JOB) {
            let chunk = chunk.to_vec();
            times.extend(self.loops[home].run(move |receive, _| receive.last_heard(&chunk)));
        }
        times
    }

    /// Closes sessions, and returns those that were open.
    pub(crate) fn kick(&self, sessions: &[Address]) -> Vec<Address> {
        let mut kicked = Vec::new();
        for remote in &self.loops {
            for chunk in sessions.chunks(SESSIONS_PER_JOB) {
                let chunk = chunk.to_vec();
                kicked.extend(remote.run(|receive, _| receive.kick(chunk)));
            }
        }
        kicked
    }
}

/// Captures.
impl Threads {
    /// Has every thread copy its packets to `sink`.
    pub(crate) fn start_capture(&self, sink: &Arc<CaptureSink>) {
        for remote in &self.loops {
            let inbound = Tap::new(sink.clone());
            let outbound = Tap::new(sink.clone());
            remote.run(|receive, _| receive.add_taps(inbound, outbound));
        }
        for remote in &self.tx_workers {
            let tap = Tap::new(sink.clone());
            remote.run(|worker, _| worker.add_tap(tap));
        }
    }

    pub(crate) fn stop_capture(&self, sink: &Arc<CaptureSink>) {
        for remote in &self.loops {
            let sink = sink.clone();
            drop(remote.run(move |receive, _| receive.remove_taps(&sink)));
        }
        for remote in &self.tx_workers {
            let sink = sink.clone();
            drop(remote.run(move |worker, _| worker.remove_tap(&sink)));
        }
    }
}
