//! Changes of nftables, which include those made by iptables-nft.
//!
//! A change may concern any flow. But tools such as fail2ban make one every second, so the two kinds that they make are
//! traced to their addresses: a rule that starts by matching an address, and the elements of a set of addresses. A rule
//! for TCP concerns nobody.
//!
//! A set's rules are read after its elements have changed, and may have changed again by then. That is sound, because
//! the later change of a rule concerns every flow for which the rule could have looked up the set.

mod rules;
mod sets;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::netlink::NETFILTER;

use super::ranges::AddressRange;
use super::{Changes, Source};
use crate::netlink::subscription::Subscription;
use crate::nftables::{Element, Notification, Table};
use rules::Concern;
use sets::SetUses;

/// The most rules and elements that are traced to their addresses at a time. Beyond that, checking every flow is less
/// work.
const MAX_TRACED: usize = 4096;

/// The elements that one transaction has added to a set, or those that it has deleted.
#[derive(PartialEq, Eq, Hash)]
struct SetChange {
    table: Table,
    set: String,
    added: bool,
}

/// The changes that have been announced and not yet reported.
#[derive(Default)]
struct Pending {
    /// Whether a change may concern any flow, which makes the other fields needless.
    concerns_any_flow: bool,
    /// The addresses that changed rules match.
    addresses: Vec<AddressRange>,
    /// The elements of the transaction that is still being announced. An interval's two ends come one by one.
    unfinished: HashMap<SetChange, Vec<Element>>,
    /// The elements of transactions that have been announced in full.
    finished: Vec<(SetChange, Vec<Element>)>,
    /// How many rules and elements the other fields hold.
    count: usize,
}

impl Pending {
    fn add(&mut self, notification: Notification) {
        if self.concerns_any_flow {
            return;
        }
        match notification {
            Notification::Rule(rule) => match rules::concern_of(&rule) {
                Concern::NoFlow => {}
                Concern::Addresses(addresses) => {
                    self.count += 1;
                    self.addresses.push(addresses);
                }
                Concern::AnyFlow => self.concerns_any_flow = true,
            },
            Notification::Elements { table, set, added, elements } => {
                self.count += elements.len();
                self.unfinished.entry(SetChange { table, set, added }).or_default().extend(elements);
            }
            // No rule can use a set before it is made, or when it is deleted.
            Notification::Set(_) => {}
            Notification::EndOfTransaction => self.finished.extend(self.unfinished.drain()),
            Notification::Other => self.concerns_any_flow = true,
        }
        self.concerns_any_flow |= self.count > MAX_TRACED;
    }

    /// Removes the changes that can be reported, and returns their addresses. `None` means any flow.
    fn take_addresses(&mut self, set_uses: &mut SetUses) -> Option<Vec<AddressRange>> {
        let Self { concerns_any_flow, mut addresses, unfinished, finished, .. } = std::mem::take(self);
        if concerns_any_flow {
            return None;
        }
        for (change, elements) in finished {
            addresses.extend(set_uses.concerned_addresses(&change.table, &change.set, elements)?);
        }
        self.count = unfinished.values().map(Vec::len).sum();
        self.unfinished = unfinished;
        Some(addresses)
    }
}

pub struct Nftables {
    subscription: Subscription,
    pending: Pending,
    set_uses: SetUses,
}

impl Nftables {
    pub fn open() -> io::Result<Self> {
        let subscription = Subscription::open(Some(NETFILTER), &[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Self { subscription, pending: Pending::default(), set_uses: SetUses::default() })
    }
}

impl Source for Nftables {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.subscription.as_fd()
    }

    fn drain(&mut self, changes: &mut Changes) {
        let outcome = self.subscription.read(|kind, body| {
            let notification = Notification::parse(kind, body);
            self.set_uses.forget_outdated(&notification);
            self.pending.add(notification);
        });
        if outcome.is_err() {
            self.set_uses = SetUses::default();
            self.pending.concerns_any_flow = true;
        }

        // The kernel announces a transaction only once all of it is in force. So if every flow is checked from now on,
        // it does no harm that the rest of an unfinished one is then misread.
        match self.pending.take_addresses(&mut self.set_uses) {
            Some(addresses) => changes.addresses.extend(addresses),
            None => changes.firewall = true,
        }
    }
}
