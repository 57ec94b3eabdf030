//! A node that is offered more than it can handle, on a clock that the test advances.

use std::collections::VecDeque;

use net64_abi::address::Address;
use net64_engine::Nanos;

use crate::harness::{Client, Event, Node, Router};

const MILLISECOND: Nanos = 1_000_000;
const STALE_AFTER: Nanos = 500 * MILLISECOND;
const SETTLING_MS: u64 = 3000;
const MEASURED_MS: u64 = 4000;

/// What a node got done once it had settled.
struct Outcome {
    /// By client: how many of its packets were handled in a second.
    handled: Vec<u64>,
    /// The longest time that a handled packet had waited.
    longest_wait: Nanos,
}

/// Connects this many clients, and returns their sessions.
fn connect_all(router: &mut Router, node: &mut Node, clients: usize) -> Vec<Address> {
    (0..clients as u32).map(|number| router.connect(node, Client::v4(number)).session).collect()
}

/// How many packets a client that sends `rate` a second sends in this millisecond. The clients are out of step.
fn packets_in(millisecond: u64, client: u32, rate: u64) -> u64 {
    let sent_by = |millisecond: u64| (millisecond + 37 * u64::from(client)) * rate / 1000;
    sent_by(millisecond + 1) - sent_by(millisecond)
}

/// Runs a node that handles one packet a millisecond, in batches as the SDK does, and pauses for the milliseconds that
/// `is_paused` names. Each client sends at its rate a second.
fn run(rates: &[u64], is_paused: fn(u64) -> bool) -> Outcome {
    run_answering(rates, is_paused, |_| false)
}

/// Does what [`run`] does. Once settled, the node answers the clients with these numbers, which establishes them.
fn run_answering(rates: &[u64], is_paused: fn(u64) -> bool, is_answered: fn(usize) -> bool) -> Outcome {
    let mut router = Router::with(|settings| settings.sizes.node_frames = Some(4096));
    let mut node = router.attach(0);
    let sessions = connect_all(&mut router, &mut node, rates.len());
    let mut batch = VecDeque::<Event>::new();
    let mut handled = vec![0; rates.len()];
    let mut longest_wait = 0;
    for time in 0..SETTLING_MS + MEASURED_MS {
        let now = time * MILLISECOND;
        router.loops[0].now = now;
        for (number, rate) in (0..).zip(rates) {
            for _ in 0..packets_in(time, number, *rate) {
                router.loops[0].receive(Client::v4(number), b"input");
            }
        }
        router.turn();
        if is_paused(time) {
            continue;
        }

        while batch.pop_front_if(|event| now - event.arrived > STALE_AFTER).is_some() {
            node.count_stale(0, 1);
        }
        if batch.is_empty() {
            node.release();
            batch.extend(node.read());
        }
        let Some(event) = batch.pop_front() else { continue };
        let number = sessions.iter().position(|&session| session == event.session).unwrap();
        if time >= SETTLING_MS {
            if is_answered(number) {
                node.send(&event, b"snapshot");
                router.transmit();
            }
            handled[number] += 1;
            longest_wait = longest_wait.max(now - event.arrived);
        }
    }
    Outcome { handled: handled.iter().map(|count| count * 1000 / MEASURED_MS).collect(), longest_wait }
}

#[test]
fn goodput_stays_at_capacity_and_the_backlog_short() {
    for (clients, rate) in [(1, 2000), (20, 100), (20, 500), (400, 5), (400, 25)] {
        let Outcome { handled, longest_wait } = run(&vec![rate; clients], |_| false);
        let goodput: u64 = handled.iter().sum();
        // Each client's figure is rounded down.
        assert!(goodput + clients as u64 / 2 >= 950, "{goodput} a second for {clients} clients at {rate}");
        assert!(longest_wait <= STALE_AFTER, "{longest_wait}");
    }
}

#[test]
fn loud_sessions_cannot_starve_quiet_ones() {
    for loud in [&[2000][..], &[10_000], &[2000; 5]] {
        let Outcome { handled, longest_wait } = run(&[&[20; 10], loud].concat(), |_| false);
        assert!(handled[..10].iter().all(|&rate| rate >= 19), "{handled:?}");
        assert!(handled.iter().sum::<u64>() >= 950, "{handled:?}");
        assert!(longest_wait < STALE_AFTER * 3 / 4, "{longest_wait}");
    }
}

#[test]
fn loud_sessions_take_no_more_at_the_moment_when_they_become_established() {
    let rates = [[10; 20], [500; 20]].concat();
    let Outcome { handled, longest_wait } = run_answering(&rates, |_| false, |number| number >= 20);
    assert!(handled[..20].iter().all(|&rate| rate >= 9), "{handled:?}");
    assert!(longest_wait < STALE_AFTER * 3 / 4, "{longest_wait}");
}

#[test]
fn a_node_that_had_one_long_pause_is_not_held_to_shares() {
    let Outcome { handled, .. } = run(&[700, 20, 20], |time| (1000..2000).contains(&time));
    assert!(handled[0] >= 699, "{handled:?}");
}

/// Returns what share of each client's packets a node got in the end, if it reads its whole inbox at these times.
fn run_on_ticks(rates: &[u64], reads: fn(u64) -> bool) -> Vec<f64> {
    let mut router = Router::with(|settings| settings.sizes.node_frames = Some(1024));
    let mut node = router.attach(0);
    let sessions = connect_all(&mut router, &mut node, rates.len());
    let mut handled = vec![0.0; rates.len()];
    for time in 0..10_000 {
        let now = time * MILLISECOND;
        router.loops[0].now = now;
        for (number, rate) in (0..).zip(rates) {
            for _ in 0..packets_in(time, number, *rate) {
                router.receive(Client::v4(number), b"input");
            }
        }
        router.turn();
        if !reads(time) {
            continue;
        }

        for event in node.take() {
            node.count_stale(0, (now - event.arrived > STALE_AFTER).into());
            let number = sessions.iter().position(|&session| session == event.session).unwrap();
            if (7000..9000).contains(&(event.arrived / MILLISECOND)) {
                handled[number] += 0.5 / rates[number] as f64;
            }
        }
    }
    handled
}

#[test]
fn an_overload_ends_for_a_node_with_a_long_tick() {
    let rates = [&[50; 20][..], &[0; 100]].concat();
    let shares = run_on_ticks(&rates, |time| {
        let tick = if time < 2800 { 700 } else { 300 };
        time % tick == 0
    });
    assert!(shares[..20].iter().all(|&share| share > 0.99), "{shares:?}");
}

#[test]
fn a_loud_session_cannot_fill_a_ticking_nodes_inbox_to_the_others_cost() {
    let shares = run_on_ticks(&[&[20; 10][..], &[20_000]].concat(), |time| time % 100 == 0);
    assert!(shares[..10].iter().all(|&share| share > 0.99) && shares[10] > 0.3, "{shares:?}");
}
