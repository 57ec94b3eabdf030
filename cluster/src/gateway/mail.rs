//! Nodes' comings and goings, their messages, and the receipts that let senders go on.

use net64_abi::command::Command;
use net64_abi::gateway::{JOINED, LEFT, RECEIPT};
use net64_abi::packet::MAX_PAYLOAD;
use net64_node::{NodeId, NodeInfo};

use super::desk::{Desk, Sender};
use super::notice::Notice;
use super::{Gateway, Neighbour};
use crate::etcd::{Pools, Wish};
use crate::link::{Link, LinkId, Mail, Relay};

/// So many receipts go at once. Fewer wait for the timer.
const MANY_RECEIPTS: u64 = 64;

fn announce(link: &mut Link, node: &NodeInfo) {
    link.send_mail(&Mail::Joined { node: node.id.to_bits(), port: node.port }, node.name.as_bytes());
}

fn introduce(desk: &mut Desk, link: LinkId, node: NodeId, (port, name): &(u16, Vec<u8>)) {
    let mut notice = Notice::about(JOINED, node, link.number);
    notice.record.peer_port = *port;
    desk.tell(notice, name);
}

impl Gateway<'_> {
    pub(super) fn call_roll(&mut self) {
        let id = self.router.0.id();
        for node in net64_node::gateway::roster(&mut self.router.0) {
            if node.id == id || self.desks.contains_key(&node.id) || self.router.0.watch_node(node.id).is_err() {
                continue;
            }
            let mut desk = Desk::new(node);
            for Neighbour { link, nodes } in self.neighbours.values_mut() {
                nodes.iter().for_each(|(&other, listing)| introduce(&mut desk, link.id, other, listing));
                desk.is_listed().then(|| announce(link, &desk.node));
            }
            self.desks.insert(desk.node.id, desk);
            self.publish_pools();
        }
    }

    fn publish_pools(&self) {
        let mut pools = Pools::new();
        for Desk { node, .. } in self.desks.values().filter(|desk| desk.is_listed()) {
            pools.entry(node.port).or_default().insert(node.id.to_string(), node.name.clone());
        }
        self.etcd.pools.send_if_modified(|known| std::mem::replace(known, pools) != *known);
    }

    pub(super) fn see_off(&mut self, node: NodeId, unread: u64) {
        let Some(mut desk) = self.desks.remove(&node) else { return };
        desk.close(unread);
        self.send_receipts(node, desk.receipts);
        for Neighbour { link, .. } in self.neighbours.values_mut() {
            link.send_mail(&Mail::Left { node: node.to_bits() }, &[]);
            link.send_relay(&Relay::Abandon { node: node.to_bits() }, &[]);
        }
        _ = self.etcd.wishes.send(Wish::Leave(node));
        self.publish_pools();
    }

    pub(super) fn greet(&mut self, mut link: Box<Link>) {
        for desk in self.desks.values_mut() {
            desk.expect_host();
            desk.is_listed().then(|| announce(&mut link, &desk.node));
        }
        self.neighbours.insert(link.id.host, Neighbour { link, nodes: Default::default() });
    }

    /// One that was meant for an earlier link is dropped, and its sender is about to hear that it went unread.
    pub(super) fn send_message(&mut self, from: NodeId, request: &Command, payload: &[u8]) {
        if let Some(link) = self.link(LinkId { host: NodeId::from_bits(request.node).host(), number: request.number }) {
            link.send_mail(&Mail::Message { from: from.to_bits(), to: request.node }, payload);
        }
    }

    pub(super) fn hear_mail(&mut self, link: LinkId, mail: Mail, payload: &[u8]) {
        let (Mail::Joined { node, .. }
        | Mail::Left { node }
        | Mail::Message { from: node, .. }
        | Mail::Read { by: node, .. }) = mail;
        let (node, desks) = (NodeId::from_bits(node), &mut self.desks);
        let is_sound = node.host() == link.host && payload.len() <= MAX_PAYLOAD.into();
        let Some(Neighbour { nodes, .. }) = self.neighbours.get_mut(&link.host).filter(|_| is_sound) else { return };
        match mail {
            Mail::Joined { port, .. } => {
                let listing = nodes.entry(node).or_insert((port, payload.to_vec()));
                desks.values_mut().for_each(|desk| introduce(desk, link, node, listing));
            }
            Mail::Left { .. } => {
                if nodes.remove(&node).is_some() {
                    desks.values_mut().for_each(|desk| desk.tell(Notice::about(LEFT, node, 0), &[]));
                }
            }
            Mail::Message { to, .. } => {
                _ = desks.entry(NodeId::from_bits(to)).and_modify(|desk| desk.tell_message((node, link), payload))
            }
            Mail::Read { from, count, .. } => {
                desks
                    .entry(NodeId::from_bits(from))
                    .and_modify(|desk| desk.tell(Notice::about(RECEIPT, node, count), &[]));
            }
        }
    }

    /// Returns whether any node has read or been sent anything.
    pub(super) fn serve_desks(&mut self, is_due: bool) -> bool {
        let (mut has_progress, mut reports) = (false, Vec::new());
        for (&node, desk) in self.desks.iter_mut().filter(|(_, desk)| desk.awaits_receipts()) {
            has_progress |= desk.serve(&mut self.router);
            if is_due || desk.receipts.values().any(|&count| count >= MANY_RECEIPTS) {
                reports.push((node, std::mem::take(&mut desk.receipts)));
                self.router.ask_for_receipts(node);
            }
        }
        reports.into_iter().for_each(|(node, receipts)| self.send_receipts(node, receipts));
        has_progress
    }

    fn send_receipts(&mut self, by: NodeId, receipts: impl IntoIterator<Item = (Sender, u64)>) {
        for ((from, link), count) in receipts {
            let read = Mail::Read { by: by.to_bits(), from: from.to_bits(), count };
            self.link(link).into_iter().for_each(|link| link.send_mail(&read, &[]));
        }
    }
}
