//! Echoes of 64 bytes that cross from one host to the other. Each host has a core, and the client is on the first's.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use net64_bench_kit::{Run, Summary, cores, print_table, sys};
use net64_cluster_rig::{Host, Lan};
use net64_node::{Event, Inbox, NodeId, Outbox};
use net64_testbed::wait_until;

use crate::node::{self, AttachedNode};

const PAYLOAD: [u8; 64] = [0; 64];

/// A session that sends this payload is handed to the far host.
const MOVE: &[u8] = b"move";

/// How many echoes are under way when the rate is measured.
const WINDOW: usize = 64;

/// An echo that takes longer than this is lost. The servers also check this often whether they should stop.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(1);

/// The indices of the two contenders on plain UDP, with which the others are compared.
const PLAIN_BETWEEN_HOSTS: usize = 0;
const PLAIN_FROM_CLIENT: usize = 2;

/// One way for an echo to travel.
struct Contender {
    name: &'static str,
    caller: Caller,
    /// The index of the contender that does the same on plain UDP.
    compared_with: usize,
}

/// What sends the echoes and waits for them.
enum Caller {
    Socket(UdpSocket),
    Node { node: Box<AttachedNode>, far: NodeId },
}

impl Caller {
    /// Sends `count` echoes, and waits for all of them.
    fn exchange(&mut self, count: usize) -> Result<()> {
        match self {
            Self::Socket(socket) => exchange_datagrams(socket, count),
            Self::Node { node, far } => exchange_messages(&mut node.inbox, &mut node.out, *far, count),
        }
    }
}

fn exchange_datagrams(socket: &UdpSocket, count: usize) -> Result<()> {
    for _ in 0..count {
        socket.send(&PAYLOAD)?;
    }
    for _ in 0..count {
        socket.recv(&mut [0; 128]).context("an echo was lost")?;
    }
    Ok(())
}

fn exchange_messages(inbox: &mut Inbox, out: &mut Outbox, far: NodeId, count: usize) -> Result<()> {
    let deadline = Instant::now() + RECEIVE_TIMEOUT;
    for _ in 0..count {
        out.send_message(far, &PAYLOAD)?;
    }
    out.flush();

    let mut received = 0;
    while received < count {
        ensure!(Instant::now() < deadline, "a message was lost");
        let batch = inbox.recv_until(deadline)?;
        received += batch.iter().filter(|event| matches!(event, Event::Message { .. })).count();
    }
    Ok(())
}

/// The figures of one turn.
struct Sample {
    /// The median round trip of a lone echo, in microseconds.
    p50: f64,
    p99: f64,
    /// Echoes a second, a [`WINDOW`] at a time.
    rate: f64,
    /// The microseconds of CPU time that both gateways used for each of those echoes.
    gateway_cpu: f64,
}

fn sample(run: &Run, caller: &mut Caller, hosts: &[Host<'_>; 2]) -> Result<Sample> {
    let start = Instant::now();
    let mut times = Vec::new();
    while start.elapsed() < run.round_time {
        let sent = Instant::now();
        caller.exchange(1)?;
        times.push(1e6 * sent.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);

    let start = Instant::now();
    let cpu_before = gateway_cpu_time(hosts)?;
    let mut echoes = 0.0;
    while start.elapsed() < run.round_time {
        caller.exchange(WINDOW)?;
        echoes += WINDOW as f64;
    }
    Ok(Sample {
        p50: times[times.len() / 2],
        p99: times[times.len() * 99 / 100],
        rate: echoes / start.elapsed().as_secs_f64(),
        gateway_cpu: 1e6 * (gateway_cpu_time(hosts)? - cpu_before).as_secs_f64() / echoes,
    })
}

fn gateway_cpu_time(hosts: &[Host<'_>; 2]) -> io::Result<Duration> {
    hosts.iter().map(|host| sys::cpu_time(host.gateway().pid())).sum()
}

/// Echoes packets and messages until `stop` is set, and hands to `far` each session that asks for it.
fn echo_on_node(AttachedNode { mut inbox, mut out }: AttachedNode, far: NodeId, stop: &AtomicBool) -> Result<()> {
    while !stop.load(Relaxed) {
        for event in &inbox.recv_until(Instant::now() + RECEIVE_TIMEOUT)? {
            match event {
                Event::Opened { session, .. } | Event::Offered { session, .. } => out.accept(session)?,
                Event::Packet { session, payload: MOVE, .. } => out.begin_hand_off(session, far)?,
                Event::Packet { session, payload, .. } => out.send(session, payload)?,
                Event::Fenced { session, .. } => out.hand_off(session, &[])?,
                Event::Message { from, payload, .. } => out.send_message(from, payload)?,
                _ => {}
            }
        }
        out.flush();
    }
    Ok(())
}

/// Echoes datagrams until `stop` is set.
fn echo_on_socket(socket: &UdpSocket, stop: &AtomicBool) -> Result<()> {
    let mut buffer = [0; 128];
    while !stop.load(Relaxed) {
        let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
        socket.send_to(&buffer[..len], from)?;
    }
    Ok(())
}

/// Forwards datagrams between one client and `server`, until `stop` is set.
fn forward(socket: &UdpSocket, server: SocketAddr, stop: &AtomicBool) -> Result<()> {
    let mut buffer = [0; 128];
    let mut client = None;
    while !stop.load(Relaxed) {
        let Ok((len, from)) = socket.recv_from(&mut buffer) else { continue };
        let to = if from == server {
            client.context("an echo came unasked")?
        } else {
            client = Some(from);
            server
        };
        socket.send_to(&buffer[..len], to)?;
    }
    Ok(())
}

fn with_timeout(socket: UdpSocket) -> io::Result<UdpSocket> {
    socket.set_read_timeout(Some(RECEIVE_TIMEOUT))?;
    Ok(socket)
}

fn bind_on(host: &Host<'_>) -> io::Result<UdpSocket> {
    with_timeout(host.namespace.run(|| UdpSocket::bind((host.ip(), 0)))?)
}

/// Waits until `node` has heard of the node `far` on another host.
fn wait_for_node(node: &mut AttachedNode, far: NodeId) -> Result<()> {
    wait_until("the far node", || {
        drop(node.inbox.try_recv().ok()?);
        node.out.watch_node(far).ok()
    })?;
    Ok(())
}

pub fn measure(run: &Run, lan: &Lan, hosts: &[Host<'_>; 2]) -> Result<()> {
    let [near, far] = hosts;

    // Plain UDP: an echo server on the far host, and a forwarder to it on the near one.
    let echo_socket = bind_on(far)?;
    let echo_address = echo_socket.local_addr()?;
    let forwarder = bind_on(near)?;
    let plain = bind_on(near)?;
    plain.connect(echo_address)?;
    let forwarded = with_timeout(lan.client(near))?;
    forwarded.connect(forwarder.local_addr()?)?;

    // Net64: an echo node on each host, and a node on the near host that takes no sessions and sends messages.
    let far_node = AttachedNode::attach(node::builder(far))?;
    let far_id = far_node.out.id();
    let mut near_node = AttachedNode::attach(node::builder(near))?;
    let mut calling_node = AttachedNode::attach(node::builder(near).draining())?;
    wait_for_node(&mut near_node, far_id)?;
    wait_for_node(&mut calling_node, far_id)?;
    let local = with_timeout(lan.client(near))?;
    let relayed = with_timeout(lan.client(near))?;
    relayed.send(MOVE)?;

    let between_hosts = |name, caller| Contender { name, caller, compared_with: PLAIN_BETWEEN_HOSTS };
    let from_client =
        |name, socket| Contender { name, caller: Caller::Socket(socket), compared_with: PLAIN_FROM_CLIENT };
    let mut contenders = [
        between_hosts("Host to host, plain UDP", Caller::Socket(plain)),
        between_hosts("Host to host, node messages", Caller::Node { node: Box::new(calling_node), far: far_id }),
        from_client("Client to far host, plain UDP and a forwarder", forwarded),
        from_client("Client to far host, a relayed session", relayed),
        from_client("Client to its own host's node", local),
    ];

    let stop = &AtomicBool::new(false);
    let results = thread::scope(|scope| -> Result<_> {
        let servers = [
            scope.spawn(move || {
                cores::pin(None, run.cores.server)?;
                echo_on_node(far_node, far_id, stop)
            }),
            scope.spawn(move || {
                cores::pin(None, run.cores.server)?;
                echo_on_socket(&echo_socket, stop)
            }),
            scope.spawn(move || echo_on_node(near_node, far_id, stop)),
            scope.spawn(move || forward(&forwarder, echo_address, stop)),
        ];
        let results = run.interleave(&mut contenders, |contender| sample(run, &mut contender.caller, hosts));
        let was_relayed = near.status("").contains("relaying  1 ");

        // A server's failure comes first, since it is the cause of any lost echo.
        stop.store(true, Relaxed);
        for server in servers {
            server.join().expect("no server panics")?;
        }
        let results = results?;
        ensure!(was_relayed, "the session was not relayed");
        Ok(results)
    })?;

    report(&contenders, &results);
    Ok(())
}

fn report(contenders: &[Contender], results: &[Vec<Sample>]) {
    let mut rows = Vec::new();
    for (contender, samples) in contenders.iter().zip(results) {
        let plain = &results[contender.compared_with];
        let median = |figure: fn(&Sample) -> f64| Summary::by(samples, figure).median;
        rows.push(vec![
            contender.name.to_owned(),
            format!("{:.0}, {:.0}", median(|sample| sample.p50), median(|sample| sample.p99)),
            Summary::ratio(samples, plain, |sample| sample.p50).to_string(),
            format!("{:.0}", median(|sample| sample.rate)),
            Summary::ratio(samples, plain, |sample| sample.rate).to_string(),
            format!("{:.2}", median(|sample| sample.gateway_cpu)),
        ]);
    }
    let header =
        ["way", "p50, p99 in us", "over plain UDP", "echoes a second", "over plain UDP", "gateways' us for each"];
    print_table(&header, &rows);
}
