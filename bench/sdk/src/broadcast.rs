//! The time that a node spends in its outbox to send one payload to 200 sessions, flush included.
//!
//! The router spins on the other core, so neither way pays for waking it, and it has read the last tick's frames before the next.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use net64_node::{Event, Node, Outbox, Session};
use net64_testbed::wait_until;

use crate::deployment::{Deployment, PORT, RECEIVE_TIMEOUT};

const SESSIONS: usize = 200;

/// The time from one tick's start to the next: long enough for the router to have sent all of a tick's packets.
const TICK: Duration = Duration::from_millis(2);

/// A way to send one payload to several sessions.
type SendToAll = fn(&mut Outbox, &[Session], &[u8]) -> Result<()>;

fn send_in_a_loop(out: &mut Outbox, sessions: &[Session], payload: &[u8]) -> Result<()> {
    for &session in sessions {
        out.send(session, payload)?;
    }
    Ok(())
}

fn broadcast(out: &mut Outbox, sessions: &[Session], payload: &[u8]) -> Result<()> {
    ensure!(out.broadcast(sessions, payload)? == sessions.len(), "the outbox was full");
    Ok(())
}

/// Calls `tick` once in every [`TICK`] for one turn, and returns the median nanoseconds of a call. Fails unless the
/// router sends a packet to every session for each call.
fn time_ticks(run: &Run, deployment: &Deployment, mut tick: impl FnMut() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    let sent_before = deployment.packets_sent_by_xdp()?;
    let mut times = Vec::new();
    while times.is_empty() || start.elapsed() < run.round_time {
        let tick_start = Instant::now();
        tick()?;
        times.push(tick_start.elapsed().as_nanos() as f64);
        while tick_start.elapsed() < TICK {}
    }

    let expected = sent_before + (times.len() * SESSIONS) as u64;
    wait_until("every packet to be sent", || match deployment.packets_sent_by_xdp() {
        Ok(sent) if sent != expected => None,
        outcome => Some(outcome),
    })??;
    Ok(Summary::of(times).median)
}

pub fn measure(run: &Run, targets: &mut Targets) -> Result<()> {
    let mut deployment = Deployment::new(run)?;
    deployment.start_router("spin")?;
    let (mut inbox, mut out) = Node::builder().control(deployment.control()).port(PORT).attach()?;

    // The clients' sockets stay open, so that their host has somewhere to deliver the packets.
    let mut clients = Vec::new();
    let mut sessions = Vec::new();
    for _ in 0..SESSIONS {
        let client = deployment.client()?;
        client.send(b"join")?;
        clients.push(client);

        let batch = inbox.recv_until(Instant::now() + RECEIVE_TIMEOUT)?;
        let [Event::Opened { session, .. }, ..] = Vec::from_iter(&batch)[..] else { bail!("a client could not join") };
        out.accept(session)?;
        sessions.push(session);
    }

    let mut rows = Vec::new();
    for len in [64, 256, 1200] {
        let payload = vec![7; len];
        let times = run.interleave(&mut [broadcast as SendToAll, send_in_a_loop], |send_to_all| {
            time_ticks(run, &deployment, || {
                send_to_all(&mut out, &sessions, black_box(&payload))?;
                out.flush();
                Ok(())
            })
        })?;

        let broadcast_time = Summary::by(&times[0], |&time| time);
        let loop_time = Summary::by(&times[1], |&time| time);
        let ratio = Summary::ratio(&times[0], &times[1], |&time| time);
        targets.judge(&format!("broadcast / loop of sends, {len} bytes"), &ratio, Bound::AtMost(0.333));
        rows.push(vec![len.to_string(), broadcast_time.to_string(), loop_time.to_string(), ratio.to_string()]);
    }

    print!("\nNanoseconds of the node's time to send one payload to {SESSIONS} sessions\n");
    print_table(&["bytes", "broadcast", "loop of sends", "ratio"], &rows);
    Ok(())
}
