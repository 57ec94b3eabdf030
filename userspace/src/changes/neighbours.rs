//! Changes of neighbours' hardware addresses.
//!
//! A notification gives only the new address, and the flows that it concerns are those that use the old one. So this
//! keeps a copy of the kernel's table. Most notifications only move a neighbour between reachable and stale.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::{Changes, Source, ranges};
use crate::netlink::raw::split_header;
use crate::netlink::subscription::Subscription;
use crate::query::neighbours::{self, HEADER_BYTES};

#[derive(PartialEq, Eq, Hash)]
struct Neighbour {
    interface: u32,
    address: u128,
}

/// The hardware address of each neighbour that has one.
type Table = HashMap<Neighbour, [u8; 6]>;

pub struct Neighbours {
    subscription: Subscription,
    table: Table,
}

impl Neighbours {
    pub fn open() -> io::Result<Self> {
        let subscription = Subscription::open(None, &[libc::RTNLGRP_NEIGH])?;
        Ok(Self { subscription, table: read_table()? })
    }
}

impl Source for Neighbours {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.subscription.as_fd()
    }

    fn drain(&mut self, changes: &mut Changes) {
        let outcome = self.subscription.read(|kind, body| {
            if let Some(outdated) = update(&mut self.table, kind, body) {
                changes.next_hops.push(outdated);
            }
        });
        if outcome.is_err() {
            changes.concern_every_flow();
            // If the table cannot be read, the old copy is the best there is. Later notifications correct it.
            if let Ok(table) = read_table() {
                self.table = table;
            }
        }
    }
}

fn read_table() -> io::Result<Table> {
    let mut table = Table::new();
    for message in neighbours::dump()? {
        update(&mut table, message.kind, &message.body);
    }
    Ok(table)
}

/// Records what a message says. Returns the hardware address that the neighbour had, if it no longer has it.
fn update(table: &mut Table, kind: u16, body: &[u8]) -> Option<[u8; 6]> {
    let (header, attributes) = split_header::<HEADER_BYTES>(body)?;
    let (family, flags) = (header[0], header[10]);
    // A bridge's forwarding entries and proxy entries come this way too.
    if !matches!(family.into(), libc::AF_INET | libc::AF_INET6) || flags & libc::NTF_PROXY != 0 {
        return None;
    }
    let neighbour = Neighbour {
        interface: u32::from_ne_bytes(header[4..8].try_into().ok()?),
        address: ranges::number(attributes.bytes(libc::NDA_DST)?)?,
    };

    // The kernel leaves out the hardware address of a neighbour that has failed.
    match (kind, attributes.array(libc::NDA_LLADDR)) {
        (libc::RTM_NEWNEIGH, Some(new)) => table.insert(neighbour, new).filter(|&old| old != new),
        (libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH, _) => table.remove(&neighbour),
        _ => None,
    }
}
