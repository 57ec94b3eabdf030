//! Listing and closing sessions for an operator.

use std::net::SocketAddr;
use std::time::Duration;

use net64_abi::address::Address;
use net64_engine::{Nanos, SessionView};
use tracing::info;

use super::Control;
use crate::admin::{Session, SessionPage};
use net64_attach::clock::clock;

const PAGE: usize = 1024;

/// How many sessions one job deals with. Each is a few cache misses, during which the loop's packets wait.
const AT_ONCE: usize = 64;

impl Control<'_> {
    pub(super) fn sessions(&self, from: u32) -> SessionPage {
        let views: Vec<_> = self.resources.engine.sessions_from(from).take(PAGE).collect();
        let next = views.get(PAGE - 1).map(|last| last.address.index() + 1);
        let mut sessions = Vec::new();
        for home in 0..self.resources.engine.layout().loops as usize {
            let own: Vec<_> = views.iter().copied().filter(|view| usize::from(view.home) == home).collect();
            for views in own.chunks(AT_ONCE) {
                let addresses: Vec<_> = views.iter().map(|view| view.address).collect();
                let heard: Vec<_> = self.threads.on_loop(home, move |receive, _| {
                    addresses.into_iter().map(|address| receive.ingress.last_heard(address)).collect()
                });
                sessions.extend(views.iter().zip(heard).filter_map(|(view, heard)| self.describe(view, heard?)));
            }
        }
        sessions.sort_by_key(|session| Address::from_bits(session.id).index());
        SessionPage { sessions, next }
    }

    fn describe(&self, view: &SessionView, last_heard: Nanos) -> Option<Session> {
        let since = |time| Duration::from_nanos(clock().saturating_sub(time)).as_millis() as f64 / 1e3;
        Some(Session {
            session: view.address.to_string(),
            id: view.address.to_bits(),
            peer: SocketAddr::new(view.flow.peer_ip.into(), view.flow.peer_port),
            local: SocketAddr::new(view.flow.local_ip.into(), view.flow.local_port),
            node: self.nodes.get(&view.node)?.address().to_string(),
            accepted: !view.is_pending,
            age_seconds: since(view.opened),
            idle_seconds: since(last_heard),
        })
    }

    /// Returns those that were open.
    pub(super) fn kick(&self, sessions: &[u64]) -> Vec<u64> {
        let mut kicked = Vec::new();
        for home in 0..self.resources.engine.layout().loops as usize {
            for mut some in sessions.chunks(AT_ONCE).map(<[_]>::to_vec) {
                kicked.extend(self.threads.on_loop(home, move |receive, _| {
                    some.retain(|&session| receive.ingress.kick(Address::from_bits(session), clock()));
                    some
                }));
            }
        }
        match kicked[..] {
            [] => {}
            [only] => info!(event = "kicked", sessions = 1, "kicked session {}", Address::from_bits(only)),
            _ => info!(event = "kicked", sessions = kicked.len(), "kicked {} sessions", kicked.len()),
        }
        kicked
    }
}
