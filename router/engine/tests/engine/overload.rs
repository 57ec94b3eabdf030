//! A node that is offered more than it can handle, on a clock that the test turns.

use std::collections::VecDeque;

use net64_engine::Nanos;

use crate::harness::{Client, Event, Router};

const MILLISECOND: Nanos = 1_000_000;
const STALE_AFTER: Nanos = 500 * MILLISECOND;
const SETTLING: Nanos = 3000;
const MEASURED: Nanos = 4000;

/// Runs a node that handles one packet a millisecond, in batches as the SDK does, and pauses for the milliseconds that
/// `is_paused` names. Returns how many packets a second each client got handled, and the longest wait, once settled.
fn run(rates: &[u64], is_paused: fn(Nanos) -> bool) -> (Vec<u64>, Nanos) {
    let mut router = Router::with(|settings| settings.sizes.node_frames = Some(4096));
    let mut node = router.attach(0);
    let sessions: Vec<_> = (0..rates.len() as u32).map(|n| router.connect(&mut node, Client::v4(n)).session).collect();
    let frames: Vec<_> = (0..rates.len() as u32).map(|n| Client::v4(n).frame(b"input")).collect();
    let (mut batch, mut handled, mut longest) = (VecDeque::<Event>::new(), vec![0; rates.len()], 0);
    for time in 0..SETTLING + MEASURED {
        let now = time * MILLISECOND;
        router.loops[0].now = now;
        for (number, (rate, frame)) in (0..).zip(rates.iter().zip(&frames)) {
            let sent_by = |time: Nanos| (time + 37 * number) * rate / 1000;
            (sent_by(time)..sent_by(time + 1)).for_each(|_| _ = router.loops[0].receive_frame(frame));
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
        if let Some(event) = batch.pop_front().filter(|_| time >= SETTLING) {
            handled[sessions.iter().position(|&session| session == event.session).unwrap()] += 1;
            longest = longest.max(now - event.arrived);
        }
    }
    (handled.iter().map(|count| count * 1000 / MEASURED).collect(), longest)
}

#[test]
fn goodput_stays_at_capacity_and_the_backlog_short() {
    for (clients, rate) in [(1, 2000), (20, 100), (20, 500), (400, 5), (400, 25)] {
        let (handled, longest) = run(&vec![rate; clients], |_| false);
        let goodput: u64 = handled.iter().sum();
        // Each client's figure is rounded down.
        assert!(goodput + clients as u64 / 2 >= 950, "{goodput} a second for {clients} clients at {rate}");
        assert!(longest <= STALE_AFTER, "{longest}");
    }
}

#[test]
fn loud_sessions_cannot_starve_quiet_ones() {
    for loud in [&[2000][..], &[10_000], &[2000; 5]] {
        let (handled, longest) = run(&[&[20; 10], loud].concat(), |_| false);
        assert!(handled[..10].iter().all(|&rate| rate >= 19), "{handled:?}");
        assert!(handled.iter().sum::<u64>() >= 950 && longest < STALE_AFTER * 3 / 4, "{handled:?}, {longest}");
    }
}

#[test]
fn a_node_that_had_one_long_pause_is_not_held_to_shares() {
    let (handled, _) = run(&[700, 20, 20], |time| (1000..2000).contains(&time));
    assert!(handled[0] >= 699, "{handled:?}");
}

/// Returns what share of each client's packets a node got in the end, if it reads its whole inbox at these times.
fn run_on_ticks(rates: &[u64], reads: fn(Nanos) -> bool) -> Vec<f64> {
    let mut router = Router::with(|settings| settings.sizes.node_frames = Some(1024));
    let mut node = router.attach(0);
    let sessions: Vec<_> = (0..rates.len() as u32).map(|n| router.connect(&mut node, Client::v4(n)).session).collect();
    let mut handled = vec![0.0; rates.len()];
    for time in 0..10_000 {
        let now = time * MILLISECOND;
        router.loops[0].now = now;
        for (number, rate) in (0..).zip(rates) {
            let sent_by = |time: Nanos| (time + 37 * u64::from(number)) * rate / 1000;
            (sent_by(time)..sent_by(time + 1)).for_each(|_| router.receive(Client::v4(number), b"input"));
        }
        router.turn();
        for event in if reads(time) { node.take() } else { Vec::new() } {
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
    let shares = run_on_ticks(&rates, |time| time % if time < 2800 { 700 } else { 300 } == 0);
    assert!(shares[..20].iter().all(|&share| share > 0.99), "{shares:?}");
}

#[test]
fn a_loud_session_cannot_fill_a_ticking_nodes_inbox_to_the_others_cost() {
    let shares = run_on_ticks(&[&[20; 10][..], &[20_000]].concat(), |time| time % 100 == 0);
    assert!(shares[..10].iter().all(|&share| share > 0.99) && shares[10] > 0.3, "{shares:?}");
}
