//! Listing and closing sessions for an operator.

use std::net::SocketAddr;
use std::time::Duration;

use net64_abi::address::Address;
use net64_attach::clock::clock;
use net64_engine::{Nanos, SessionView};
use tracing::info;

use crate::protocol::admin::{Session, SessionPage};
use crate::router::{Resources, Router};

const SESSIONS_PER_PAGE: usize = 1024;

/// Lists a page of the sessions whose index is at least `from`.
pub(super) fn page(router: &Router<'_>, from: u32) -> SessionPage {
    let Resources { engine, threads, .. } = router.resources();
    let views: Vec<_> = engine.sessions_from(from).take(SESSIONS_PER_PAGE).collect();
    let next = views.get(SESSIONS_PER_PAGE - 1).map(|last| last.address.index() + 1);

    // Only a session's own loop knows when it last had a packet.
    let mut sessions = Vec::new();
    for home in 0..threads.loop_count() {
        let at_home: Vec<_> = views.iter().filter(|view| usize::from(view.home) == home).collect();
        let addresses: Vec<_> = at_home.iter().map(|view| view.address).collect();
        for (view, last_heard) in at_home.into_iter().zip(threads.last_heard(home, &addresses)) {
            // A session that has closed meanwhile, or whose node has left, is not listed.
            if let Some(last_heard) = last_heard
                && let Some(node) = router.nodes().get(view.node)
            {
                sessions.push(describe(view, node.address(), last_heard));
            }
        }
    }

    sessions.sort_by_key(|session| Address::from_bits(session.id).index());
    SessionPage { sessions, next }
}

fn describe(view: &SessionView, node: Address, last_heard: Nanos) -> Session {
    Session {
        session: view.address.to_string(),
        id: view.address.to_bits(),
        peer: SocketAddr::new(view.flow.peer_ip.into(), view.flow.peer_port),
        local: SocketAddr::new(view.flow.local_ip.into(), view.flow.local_port),
        node: node.to_string(),
        accepted: !view.is_pending,
        established: view.is_established,
        outbound: view.is_outbound,
        busy: view.is_busy,
        age_seconds: seconds_since(view.opened),
        idle_seconds: seconds_since(last_heard),
    }
}

/// Returns the seconds since a time on the engine's clock, to the millisecond.
fn seconds_since(time: Nanos) -> f64 {
    Duration::from_nanos(clock().saturating_sub(time)).as_millis() as f64 / 1e3
}

/// Closes the sessions with these ids, and returns the ids of those that were open.
pub(super) fn kick(router: &Router<'_>, ids: &[u64]) -> Vec<u64> {
    let sessions: Vec<_> = ids.iter().map(|&id| Address::from_bits(id)).collect();
    let kicked = router.resources().threads.kick(&sessions);
    match kicked[..] {
        [] => {}
        [only] => info!(event = "kicked", sessions = 1, "kicked session {only}"),
        _ => info!(event = "kicked", sessions = kicked.len(), "kicked {} sessions", kicked.len()),
    }
    kicked.into_iter().map(Address::to_bits).collect()
}
