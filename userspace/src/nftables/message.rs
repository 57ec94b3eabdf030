//! The netlink messages of nftables. The constants are those of `linux/netfilter/nf_tables.h`.

use std::io;

use libc::c_int;

use super::{Chain, Element, Family, Hook, HookPoint, Rule, Set, Step, Table, decode};
use crate::netlink::raw::{Attributes, RawMessage, attribute, malformed_reply, split_header};
use crate::sys::text_up_to_nul;

/// The size of `struct nfgenmsg`, which comes before the attributes and starts with the family.
const HEADER_BYTES: usize = 4;

/// The attribute with the table's name, in every message about something in a table.
const TABLE_NAME: u16 = 1;

/// The attribute with the set's name, in messages about a set and about its elements.
const SET_NAME: u16 = 2;

/// The kind of each item of a list.
pub const LIST_ITEM: u16 = 1;

/// A change that the kernel has announced.
pub enum Notification {
    /// The rule was added or deleted.
    Rule(Rule),
    /// A set of this table was made or deleted, or its settings changed.
    Set(Table),
    /// Elements were added to a set, or deleted from it.
    Elements { table: Table, set: String, added: bool, elements: Vec<Element> },
    /// All of a transaction's changes have been announced.
    EndOfTransaction,
    /// Something else changed, or the message was not understood.
    Other,
}

impl Notification {
    /// Parses a message of the group `NFNLGRP_NFTABLES`.
    pub fn parse(kind: u16, body: &[u8]) -> Self {
        let [_subsystem, kind] = kind.to_be_bytes();
        let parsed = match kind.into() {
            libc::NFT_MSG_NEWRULE | libc::NFT_MSG_DELRULE => rule(body).map(Self::Rule),
            libc::NFT_MSG_NEWSET | libc::NFT_MSG_DELSET => open(body).map(|(table, _)| Self::Set(table)),
            libc::NFT_MSG_NEWSETELEM => Self::of_elements(body, true),
            libc::NFT_MSG_DELSETELEM => Self::of_elements(body, false),
            libc::NFT_MSG_NEWGEN => Some(Self::EndOfTransaction),
            _ => None,
        };
        parsed.unwrap_or(Self::Other)
    }

    fn of_elements(body: &[u8], added: bool) -> Option<Self> {
        let (table, attributes) = open(body)?;
        Some(Self::Elements { table, set: attributes.text(SET_NAME)?, added, elements: elements(body)? })
    }
}

/// Builds a request for the tables of every family.
pub fn request_for_tables() -> RawMessage {
    RawMessage { kind: message_type(libc::NFT_MSG_GETTABLE), body: vec![0; HEADER_BYTES] }
}

/// Builds a request of type `kind` for all such things in one table.
pub fn request(kind: c_int, table: &Table) -> RawMessage {
    let header: [u8; HEADER_BYTES] = [table.family as u8, 0, 0, 0];
    RawMessage { kind: message_type(kind), body: [header.to_vec(), name_attribute(TABLE_NAME, &table.name)].concat() }
}

/// Builds a request for the elements of a set.
pub fn request_for_elements(table: &Table, set: &str) -> RawMessage {
    let mut request = request(libc::NFT_MSG_GETSETELEM, table);
    request.body.extend(name_attribute(SET_NAME, set));
    request
}

fn message_type(kind: c_int) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

fn name_attribute(kind: u16, name: &str) -> Vec<u8> {
    attribute(kind, format!("{name}\0").as_bytes())
}

/// Parses each message of a dump.
pub fn parse_all<T>(messages: &[RawMessage], parse: fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    messages.iter().map(|message| parse(&message.body).ok_or_else(malformed_reply)).collect()
}

/// Returns the table that a message is about, and the message's attributes.
fn open(body: &[u8]) -> Option<(Table, Attributes<'_>)> {
    let (&[family, ..], attributes) = split_header::<HEADER_BYTES>(body)?;
    Some((Table { family: Family::from_number(family)?, name: attributes.text(TABLE_NAME)? }, attributes))
}

/// Parses a table's message. The inner `None` is for a table that is dormant.
pub fn table_if_active(body: &[u8]) -> Option<Option<Table>> {
    const FLAGS: u16 = 2;
    const DORMANT: u32 = 1;

    let (table, attributes) = open(body)?;
    let is_dormant = attributes.be_u32(FLAGS)? & DORMANT != 0;
    Some((!is_dormant).then_some(table))
}

pub fn chain(body: &[u8]) -> Option<(Table, Chain)> {
    const NAME: u16 = 3;

    let (table, attributes) = open(body)?;
    let chain = Chain { name: attributes.text(NAME)?, hook: hook(table.family, attributes) };
    Some((table, chain))
}

fn hook(family: Family, chain: Attributes<'_>) -> Option<Hook> {
    const HOOK: u16 = 4;
    const POLICY: u16 = 5;
    const TYPE: u16 = 7;
    const HOOK_NUMBER: u16 = 1;
    const HOOK_INTERFACE: u16 = 3;
    const HOOK_INTERFACES: u16 = 4;

    let hook = chain.nested(HOOK)?;
    let points: &[HookPoint] = match family {
        Family::Netdev => &[HookPoint::Ingress, HookPoint::Egress],
        Family::Arp => &[HookPoint::Input, HookPoint::Output],
        Family::Inet | Family::Ip | Family::Ip6 | Family::Bridge => &[
            HookPoint::Prerouting,
            HookPoint::Input,
            HookPoint::Forward,
            HookPoint::Output,
            HookPoint::Postrouting,
            HookPoint::Ingress,
        ],
    };
    Some(Hook {
        point: *points.get(hook.be_u32(HOOK_NUMBER)? as usize)?,
        interfaces: decode::one_or_many(hook, HOOK_INTERFACE, HOOK_INTERFACES).map(text_up_to_nul).collect(),
        is_nat: chain.text(TYPE)? == "nat",
        accepts_by_default: chain.be_u32(POLICY)? as c_int == libc::NF_ACCEPT,
    })
}

pub fn rule(body: &[u8]) -> Option<Rule> {
    const CHAIN: u16 = 2;
    const HANDLE: u16 = 3;
    const EXPRESSIONS: u16 = 4;

    let (table, attributes) = open(body)?;
    let expressions = attributes.nested(EXPRESSIONS)?.all(LIST_ITEM);
    Some(Rule {
        chain: attributes.text(CHAIN)?,
        handle: u64::from_be_bytes(attributes.array(HANDLE)?),
        steps: decode::steps(table.family, expressions),
        table,
    })
}

pub fn set(body: &[u8]) -> Option<Set> {
    const FLAGS: u16 = 3;
    const KEY_BYTES: u16 = 5;
    const OBJECT_TYPE: u16 = 15;
    const EXPRESSION: u16 = 17;
    const EXPRESSIONS: u16 = 18;

    let (table, attributes) = open(body)?;
    let flags = attributes.be_u32(FLAGS).unwrap_or(0) as c_int;
    let mut element_steps = decode::steps(table.family, decode::one_or_many(attributes, EXPRESSION, EXPRESSIONS));
    element_steps.extend(attributes.be_u32(OBJECT_TYPE).map(decode::object_action).map(Step::Act));
    Some(Set {
        name: attributes.text(SET_NAME)?,
        key_bytes: attributes.be_u32(KEY_BYTES)? as usize,
        has_intervals: flags & libc::NFT_SET_INTERVAL != 0,
        has_timeouts: flags & libc::NFT_SET_TIMEOUT != 0,
        element_steps,
    })
}

pub fn elements(body: &[u8]) -> Option<Vec<Element>> {
    const ELEMENTS: u16 = 3;
    const KEY: u16 = 1;
    const DATA: u16 = 2;
    const FLAGS: u16 = 3;
    const LAST_KEY: u16 = 10;

    let (_, attributes) = open(body)?;
    let elements = attributes.nested(ELEMENTS)?.all(LIST_ITEM).map(Attributes).map(|element| Element {
        key: decode::value(element, KEY),
        last_key: decode::value(element, LAST_KEY),
        ends_interval: element.be_u32(FLAGS).unwrap_or(0) as c_int & libc::NFT_SET_ELEM_INTERVAL_END != 0,
        verdict: decode::verdict(element, DATA),
    });
    Some(elements.collect())
}
