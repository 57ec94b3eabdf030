//! Changes of routes, of the rules and settings that choose among them, and of traffic control.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::ranges::{self, AddressRange};
use super::{Changes, Source};
use crate::netlink::raw::split_header;
use crate::netlink::subscription::Subscription;

const GROUPS: [u32; 8] = [
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_NEXTHOP,
    libc::RTNLGRP_TC,
];

/// The size of `struct rtmsg`, which starts with the family and the length of the destination's prefix.
const ROUTE_HEADER_BYTES: usize = 12;

/// The types of the messages about chains of tc filters, which libc lacks.
const RTM_NEWCHAIN: u16 = 100;
const RTM_DELCHAIN: u16 = 101;

pub struct Routing(Subscription);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Subscription::open(None, &GROUPS).map(Self)
    }
}

impl Source for Routing {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn drain(&mut self, changes: &mut Changes) {
        let outcome = self.0.read(|kind, body| match kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                changes.addresses.push(destination(body).unwrap_or(Changes::ALL_ADDRESSES));
            }
            // These are the messages of tc, about qdiscs, classes, filters, actions and chains.
            libc::RTM_NEWQDISC..=libc::RTM_GETACTION | RTM_NEWCHAIN | RTM_DELCHAIN => changes.firewall = true,
            // Each new link has its own settings announced.
            libc::RTM_NEWNETCONF..libc::RTM_GETNETCONF => changes.firewall = true,
            _ => changes.concern_every_flow(),
        });
        if outcome.is_err() {
            changes.concern_every_flow();
        }
    }
}

/// Returns the addresses that a route leads to. No other address is looked up differently for that route's sake.
fn destination(route: &[u8]) -> Option<AddressRange> {
    let (&[family, prefix_bits, ..], attributes) = split_header::<ROUTE_HEADER_BYTES>(route)?;
    let unspecified: &[u8] = match family.into() {
        libc::AF_INET => &[0; 4],
        libc::AF_INET6 => &[0; 16],
        _ => return None,
    };
    ranges::prefix(attributes.bytes(libc::RTA_DST).unwrap_or(unspecified), prefix_bits.into())
}
