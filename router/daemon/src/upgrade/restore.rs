//! Going on with an earlier router's nodes, sessions and lists.
//!
//! Every node gets its lanes before it comes back, so its packets wait for it and never go to another.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use net64_attach::clock::clock;
use net64_engine::{NodeSlot, Restored};
use tracing::{info, warn};

use crate::config::Lists;
use crate::lists::{Adoption, changes_between};
use crate::port::Port;
use crate::router::Router;
use crate::state::{NodeRecord, PreviousState};

/// What to do about something that the earlier router had and this one cannot keep.
#[derive(Clone, Copy)]
pub(super) enum OnLoss {
    /// Give up, because the earlier router is still there and can go on.
    Fail,
    /// Log it and keep the rest, because the earlier router is gone.
    Warn,
}

impl OnLoss {
    fn report(self, loss: anyhow::Error) -> Result<()> {
        match self {
            Self::Fail => Err(loss),
            Self::Warn => {
                warn!("{loss:#}");
                Ok(())
            }
        }
    }
}

/// The nodes that this router has room for, and their ports.
#[derive(Default)]
struct KeptNodes {
    records: BTreeMap<NodeSlot, NodeRecord>,
    ports: BTreeMap<u16, Arc<Port>>,
}

/// Starts serving with whatever can be had of what a crashed router left, if it left anything.
pub(crate) fn recover(router: &mut Router<'_>, previous: Option<PreviousState>) -> Result<()> {
    let Some(mut previous) = previous else {
        router.go_live(Vec::new());
        return Ok(());
    };

    if let Err(error) = router.adopt_lists(&changes_between(&Lists::new(), &previous.saved.lists), Adoption::OnTop) {
        warn!("cannot keep the last router's lists: {error:#}");
    }
    // This comes before the state is saved again, which is then without them.
    router.save_adopted_lists();

    // A node that has died stays for a moment if the others are to have its sessions.
    let presence = router.resources().files.presence();
    let config = router.config();
    previous.saved.nodes.retain(|node| presence.is_present(node.address()) || config.pool_on(node.port).inherit);

    // A preloaded node has gone on with its own sockets, and attaches afresh.
    previous.saved.nodes.retain(|node| !node.is_preloaded());

    let ports = restore(router, previous, Vec::new(), OnLoss::Warn)?;
    router.go_live(ports);
    Ok(())
}

/// Puts an earlier router's state into this one, and returns the ports to serve. `handed_over` are the ports whose sockets
/// that router has passed on.
pub(super) fn restore(
    router: &mut Router<'_>,
    previous: PreviousState,
    handed_over: Vec<Port>,
    on_loss: OnLoss,
) -> Result<Vec<Arc<Port>>> {
    let PreviousState { saved, session_file } = previous;
    router.restore_generations(&saved.generations);

    router.datapath_mut().ports_mut().restore_outbound(saved.outbound);
    let kept = choose_nodes(router, saved.nodes, &handed_over, on_loss)?;
    let Restored { by_loop, mut by_node, .. } = read_sessions(router, &session_file, &kept, on_loss)?;
    let nodes = kept.records.len();
    let sessions: usize = by_loop.iter().map(Vec::len).sum();

    for (slot, record) in kept.records {
        let ports = record.active_ports().iter().map(|number| kept.ports[number].clone()).collect();
        router.prepare_node(record, ports, by_node.remove(&slot).unwrap_or_default())?;
    }
    router.resources().threads.adopt_sessions(by_loop);
    router.restore_keys(&saved.keys);

    info!(event = "restored", nodes, sessions, "kept {nodes} nodes and {sessions} sessions of the last router");
    Ok(kept.ports.into_values().collect())
}

/// Finds the nodes that fit this router's settings, and binds their ports.
fn choose_nodes(
    router: &Router<'_>,
    records: Vec<NodeRecord>,
    handed_over: &[Port],
    on_loss: OnLoss,
) -> Result<KeptNodes> {
    let mut kept = KeptNodes::default();
    for record in records {
        let port = |number| Ok((number, port_for(router, &record, number, &kept, handed_over)?));
        match check_fits(router, &record).and_then(|()| record.active_ports().into_iter().map(port).collect()) {
            Ok(mut ports) => {
                kept.ports.append(&mut ports);
                kept.records.insert(record.slot(), record);
            }
            Err(error) => on_loss.report(error.context(format!("cannot keep node {}", record.address())))?,
        }
    }
    Ok(kept)
}

fn check_fits(router: &Router<'_>, record: &NodeRecord) -> Result<()> {
    let config = router.config().initial();
    let index = record.address().index();
    ensure!(index < config.max_nodes.into(), "it needs a --max-nodes of at least {}", index + 1);

    let host = record.address().host();
    ensure!(host == config.policy.host, "it needs --host-number {host}");
    record.ports().into_iter().try_for_each(|port| router.config().check_allowed(port))
}

fn port_for(
    router: &Router<'_>,
    record: &NodeRecord,
    number: u16,
    kept: &KeptNodes,
    handed_over: &[Port],
) -> Result<Arc<Port>> {
    if let Some(port) = kept.ports.get(&number) {
        return Ok(port.clone());
    }
    let table = router.datapath().ports();
    match handed_over.iter().find(|old| old.number() == number) {
        Some(old) => table.bind_handed_over(old, record.bindings.active_ips(number)),
        None => table.get_or_bind(number),
    }
}

/// Puts the sessions and tokens of the kept nodes in the engine's tables.
fn read_sessions(router: &Router<'_>, session_file: &[u8], kept: &KeptNodes, on_loss: OnLoss) -> Result<Restored> {
    let ports: BTreeMap<_, _> = kept.records.iter().map(|(&slot, record)| (slot, record.active_ports())).collect();
    let has_port = |slot, port| ports.get(&slot).is_some_and(|ports| ports.contains(&port));
    let Some(restored) = router.resources().engine.restore(session_file, has_port, clock()) else {
        on_loss.report(anyhow!("cannot read the last router's sessions; is it a newer version?"))?;
        return Ok(Restored::default());
    };

    if restored.lost > 0 {
        on_loss.report(anyhow!("cannot keep {} sessions: raise --max-sessions", restored.lost))?;
    }
    if restored.lost_tokens > 0 && router.config().initial().routes_by_token() {
        on_loss.report(anyhow!("cannot keep {} tokens: raise --max-sessions", restored.lost_tokens))?;
    }

    let is_served = |ip| kept.ports.values().any(|port| port.serves(ip));
    if let Some(ip) = restored.addresses.iter().find(|&&ip| !is_served(ip)) {
        on_loss.report(anyhow!("sessions use {ip}, which this router does not serve: give it --iface or --listen"))?;
    }
    Ok(restored)
}
