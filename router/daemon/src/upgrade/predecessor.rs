//! The new router's side of a takeover.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use net64_abi::address::Address;
use net64_attach::own_memory::OwnMemory;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::de::DeserializeOwned;
use tracing::warn;

use super::messages::{GivenMemory, Handover, ListFileOffer, Offer, ServedPort, Step, network_namespace};
use super::restore::{OnLoss, restore};
use crate::config::Lists;
use crate::datapath::SharedLink;
use crate::listeners::{Listeners, SharedListeners};
use crate::lists::{self, Adoption};
use crate::nodes::Leftover;
use crate::port::Port;
use crate::protocol::admin::Request;
use crate::protocol::channel::Channel;
use crate::protocol::connect::{ANSWER_TIMEOUT, connect};
use crate::protocol::lists::Change;
use crate::router::Router;
use crate::state::{self, PreviousState};
use crate::sys::Caller;

/// The running router that this one is to replace.
pub(crate) struct Predecessor {
    channel: Channel,
    hash_key: [u64; 7],
    links: Vec<SharedLink>,
    /// What operators had listed, as the changes of a list file.
    list_changes: Vec<Change>,
    adoption: Adoption,
    /// The [`Offer::lists`].
    offered_lists: Lists,
}

/// A [`Handover`], joined with its descriptors.
struct ReceivedHandover {
    previous: PreviousState,
    connections: Vec<NodeConnection>,
    ports: Vec<Port>,
    leftovers: Vec<Leftover>,
}

struct NodeConnection {
    node: Address,
    caller: Caller,
}

impl Predecessor {
    /// Asks the router at `control` for its offer. `user` is the one that this router will run as.
    pub(crate) fn connect(control: &Path, user: u32) -> Result<(Self, SharedListeners)> {
        let (_, mut channel) = connect(Some(control))?;
        let starter = getsockopt(&channel.as_fd(), PeerCredentials)?.uid();
        // If it has hung up, its answer says why.
        _ = channel.send(&Request::Takeover, &[], ANSWER_TIMEOUT);
        let offer: Offer = channel.receive(ANSWER_TIMEOUT)?;

        // Only a router that root started can have become another user.
        let its_user = if starter == 0 { offer.user } else { starter };
        ensure!(its_user == user, "it runs as user {its_user}, and so must this one: see --user");
        ensure!(offer.network_namespace == network_namespace()?, "it is in another network namespace");

        let lock = channel.descriptor()?.into();
        let mut links = Vec::new();
        for offer in offer.link.into_iter().chain(offer.more_links) {
            links.push(SharedLink { offer, descriptor: channel.descriptor()? });
        }
        let metrics = if offer.has_metrics { Some(TcpListener::from(channel.descriptor()?)) } else { None };

        let mut predecessor = Self {
            channel,
            hash_key: offer.hash_key,
            links,
            list_changes: lists::changes_between(&Lists::new(), &offer.lists).into(),
            adoption: Adoption::OnTop,
            offered_lists: offer.lists,
        };
        if offer.has_list_file {
            predecessor.fetch_list_file()?;
        }
        Ok((predecessor, SharedListeners { lock, metrics }))
    }

    fn fetch_list_file(&mut self) -> Result<()> {
        let ListFileOffer { is_complete } = self.ask(Step::Lists)?;
        self.list_changes = lists::import(&self.channel.descriptor()?.into())?;
        self.adoption = if is_complete { Adoption::Instead } else { Adoption::OnTop };
        Ok(())
    }

    pub(crate) fn hash_key(&self) -> [u64; 7] {
        self.hash_key
    }

    /// Returns the old router's XDP links.
    pub(crate) fn links(&self) -> &[SharedLink] {
        &self.links
    }

    /// Loads the old router's lists while it still serves at full speed. It then has it free its queues, so that this
    /// router can bind them.
    pub(crate) fn prepare(&mut self, router: &mut Router<'_>) -> Result<()> {
        router.adopt_lists(&self.list_changes, self.adoption)?;
        self.ask(Step::Release)
    }

    /// Takes the old router's place. After an error, that one goes on.
    pub(crate) fn take_over(mut self, router: &mut Router<'_>, listeners: &mut Listeners) -> Result<()> {
        let ReceivedHandover { previous, connections, ports, leftovers } = self.pause()?;
        router.adopt_lists(&lists::changes_between(&self.offered_lists, &previous.saved.lists), Adoption::OnTop)?;
        let ports = restore(router, previous, ports, OnLoss::Fail)?;
        self.ask::<()>(Step::Commit)?;

        router.restore_leftovers(&leftovers);
        drop(leftovers);
        router.datapath_mut().ports_mut().expect_predecessor();
        router.go_live(ports);
        for NodeConnection { node, caller } in connections {
            // If this fails the node has been refused, or has gone and its presence will say so.
            _ = router.reconnect(node, &caller);
        }
        router.datapath_mut().replace_program();
        if let Err(error) = listeners.publish() {
            warn!("{error:#}");
        }

        // The old router leaves after a while even if this does not reach it.
        _ = self.channel.send(&Step::Live, &[], Duration::ZERO);
        router.save_adopted_lists();
        Ok(())
    }

    /// Asks the old router for a step, and waits until it has taken it.
    fn ask<T: DeserializeOwned>(&mut self, step: Step) -> Result<T> {
        // If it has hung up, its answer says why.
        _ = self.channel.send(&step, &[], ANSWER_TIMEOUT);
        self.channel.receive(ANSWER_TIMEOUT).context("cannot take over from the running router")
    }

    fn pause(&mut self) -> Result<ReceivedHandover> {
        let mut handover: Handover = self.ask(Step::Pause)?;
        handover.state.check_version()?;
        let session_file = state::read_all(&self.channel.descriptor()?.into())?;

        let mut connections = Vec::new();
        for node in handover.connected {
            let caller = Caller::new(self.channel.descriptor()?)?;
            if let Some(record) = handover.state.nodes.iter_mut().find(|record| record.address == node) {
                record.user = Some(caller.user);
            }
            connections.push(NodeConnection { node: Address::from_bits(node), caller });
        }

        let mut ports = Vec::new();
        for ServedPort { number, socket_count } in handover.ports {
            let descriptors = (0..socket_count).map(|_| self.channel.descriptor()).collect::<Result<_, _>>()?;
            ports.push(Port::adopt(number, descriptors)?);
        }

        let mut leftovers = Vec::new();
        for GivenMemory { user, has_files } in handover.memories {
            leftovers.push(Leftover { user, files: has_files.then(|| self.receive_memory()).transpose()? });
        }
        let previous = PreviousState { saved: handover.state, session_file };
        Ok(ReceivedHandover { previous, connections, ports, leftovers })
    }

    fn receive_memory(&mut self) -> Result<Arc<OwnMemory>> {
        Ok(Arc::new(OwnMemory {
            receive_area: self.channel.descriptor()?,
            send_area: self.channel.descriptor()?,
            lanes: self.channel.descriptor()?,
        }))
    }
}
