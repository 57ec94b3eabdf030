//! Changes of links and addresses.
//!
//! They may concern any flow, because the kernel removes and revives the routes through a link without announcing it. But
//! many notifications change nothing, such as the one for each router advertisement that extends an address's life. So
//! each is compared with the one before.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::{Changes, Source};
use crate::interface::{ADDRESS_HEADER_BYTES, LINK_HEADER_BYTES, member_state};
use crate::netlink::Netlink;
use crate::netlink::raw::{Attributes, RawMessage, split_header};
use crate::netlink::subscription::Subscription;

/// The attributes of a link that can bear on a flow, or on how the router serves the link. Most others hold counters
/// and timers.
const LINK_SETTINGS: [u16; 10] = [
    libc::IFLA_ADDRESS,
    libc::IFLA_GROUP,
    libc::IFLA_IFNAME,
    libc::IFLA_LINK,
    libc::IFLA_MASTER,
    libc::IFLA_MTU,
    libc::IFLA_NUM_RX_QUEUES,
    libc::IFLA_OPERSTATE,
    libc::IFLA_PROP_LIST,
    libc::IFLA_XDP,
];

/// The fields of a notification, which are only compared. An attribute that is absent is empty.
type Fields = Vec<Vec<u8>>;

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Link(Fields),
    Address(Fields),
}

pub struct Interfaces {
    subscription: Subscription,
    /// The last known settings of each link and address. A notification about one that is missing counts as a change.
    known: HashMap<Identity, Fields>,
}

impl Interfaces {
    pub fn open() -> io::Result<Self> {
        let groups = [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR];
        let subscription = Subscription::open(None, &groups)?;
        Ok(Self { subscription, known: read_all().unwrap_or_default() })
    }
}

impl Source for Interfaces {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.subscription.as_fd()
    }

    fn drain(&mut self, changes: &mut Changes) {
        let mut changed = false;
        let outcome = self.subscription.read(|kind, body| changed |= update(&mut self.known, kind, body));
        if outcome.is_err() {
            self.known.clear();
            changed = true;
        }
        if changed {
            changes.interfaces = true;
            changes.firewall = true;
        }
    }
}

fn read_all() -> io::Result<HashMap<Identity, Fields>> {
    let mut netlink = Netlink::connect(None)?;
    let mut known = HashMap::new();
    for (kind, header_bytes) in [(libc::RTM_GETLINK, LINK_HEADER_BYTES), (libc::RTM_GETADDR, ADDRESS_HEADER_BYTES)] {
        for message in netlink.dump(RawMessage { kind, body: vec![0; header_bytes] })? {
            update(&mut known, message.kind, &message.body);
        }
    }
    Ok(known)
}

/// Records what a message says, and returns whether that is a change.
fn update(known: &mut HashMap<Identity, Fields>, kind: u16, body: &[u8]) -> bool {
    let described = match kind {
        libc::RTM_NEWLINK | libc::RTM_DELLINK => describe_link(body),
        libc::RTM_NEWADDR | libc::RTM_DELADDR => describe_address(body),
        _ => None,
    };
    let Some((identity, settings)) = described else { return true };
    if matches!(kind, libc::RTM_DELLINK | libc::RTM_DELADDR) {
        known.remove(&identity);
        return true;
    }
    known.insert(identity, settings.clone()) != Some(settings)
}

fn describe_link(body: &[u8]) -> Option<(Identity, Fields)> {
    let (header, attributes) = split_header::<LINK_HEADER_BYTES>(body)?;
    // A bridge sends messages of its own family about its ports, with other attributes.
    let (family, index, flags) = (&header[..1], &header[4..8], &header[8..12]);
    let mut settings = fields(flags, attributes, &LINK_SETTINGS);
    settings.extend(member_state(attributes).map(Vec::from));
    Some((Identity::Link(vec![family.to_vec(), index.to_vec()]), settings))
}

fn describe_address(body: &[u8]) -> Option<(Identity, Fields)> {
    let (header, attributes) = split_header::<ADDRESS_HEADER_BYTES>(body)?;
    let [family, prefix_bits, flags, scope, index @ ..] = *header;
    let place = [&[family, prefix_bits], index.as_slice()].concat();
    let identity = fields(&place, attributes, &[libc::IFA_ADDRESS, libc::IFA_LOCAL]);
    Some((Identity::Address(identity), fields(&[flags, scope], attributes, &[libc::IFA_FLAGS])))
}

/// Collects some bytes of a message's header, and its attributes of these kinds.
fn fields(header: &[u8], attributes: Attributes<'_>, kinds: &[u16]) -> Fields {
    let values = kinds.iter().map(|&kind| attributes.bytes(kind).unwrap_or_default());
    [header].into_iter().chain(values).map(<[u8]>::to_vec).collect()
}
