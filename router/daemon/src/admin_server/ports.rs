//! The part of the status that goes by port.

use std::collections::BTreeMap;

use crate::protocol::status::{Node, NodeState, Port, PortState};
use crate::router::Router;

/// Describes each port that a node has, or has lately given up. `nodes` are the router's, in the order of their slots.
pub(super) fn describe_ports(router: &Router<'_>, nodes: &[Node]) -> Vec<Port> {
    let datapath = router.datapath();
    let mut best = BTreeMap::new();
    for vacancy in datapath.history().vacancies() {
        best.insert(vacancy.port, (PortState::Gone, vacancy.name.as_str()));
    }
    for (node, described) in router.nodes().iter().zip(nodes) {
        for port in node.record().ports() {
            let is_taken = node.record().active_ports().contains(&port)
                && datapath.ports().get(port).is_some_and(|port| port.sockets().next().is_some());
            let state = match described.state {
                NodeState::Serving if is_taken => PortState::Serving,
                NodeState::Serving => PortState::Standby,
                NodeState::Draining => PortState::Draining,
                NodeState::Awaited | NodeState::NotReady | NodeState::Stalled => PortState::Stalled,
            };
            let candidate = (state, described.name.as_str());
            best.entry(port).and_modify(|best| *best = candidate.min(*best)).or_insert(candidate);
        }
    }

    let counts = router.resources().threads.counts_at(best.keys().copied().collect());
    let describe =
        |((port, (state, name)), [received, sent]): ((u16, (PortState, &str)), [net64_engine::PortCount; 2])| Port {
            port,
            state,
            name: name.to_owned(),
            packets_received: received.packets,
            bytes_received: received.bytes,
            packets_sent: sent.packets,
            bytes_sent: sent.bytes,
            packets_dropped: received.dropped + sent.dropped + datapath.dropped_before_loops(port),
        };
    best.into_iter().zip(counts).map(describe).collect()
}
