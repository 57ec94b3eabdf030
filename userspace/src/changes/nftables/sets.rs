//! Which addresses it concerns that a set's elements are added or deleted.

use std::collections::HashMap;
use std::io;

use crate::changes::ranges::{self, AddressRange};
use crate::nftables::{self, Element, Entry, Field, IpVersion, Lookup, Notification, Step, Table, Transform};

/// The most rules that are read to learn how a table's sets are used. Reading more would hold up the caller, so any
/// change to a set of a larger table concerns every flow.
const MAX_RULES: usize = 8192;

/// How the rules of its table use a set.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Unused,
    /// Each rule that uses the set looks up a packet's whole source or destination address, and nothing else.
    ByAddress,
    Other,
}

struct KnownSet {
    used: Use,
    has_intervals: bool,
    key_bytes: usize,
}

/// How each set is used. A table is read when one of its sets first changes, and forgotten when its rules do.
#[derive(Default)]
pub struct SetUses(HashMap<Table, HashMap<String, KnownSet>>);

impl SetUses {
    /// Forgets whatever the announced change may have made untrue.
    pub fn forget_outdated(&mut self, notification: &Notification) {
        match notification {
            Notification::Rule(rule) => _ = self.0.remove(&rule.table),
            Notification::Set(table) => _ = self.0.remove(table),
            Notification::Other => self.0.clear(),
            Notification::Elements { .. } | Notification::EndOfTransaction => {}
        }
    }

    /// Returns the addresses whose packets may fare differently now that one transaction has added these elements to a
    /// set, or has deleted them. `None` means any packet.
    pub fn concerned_addresses(
        &mut self,
        table: &Table,
        set: &str,
        elements: Vec<Element>,
    ) -> Option<Vec<AddressRange>> {
        if !self.0.contains_key(table) {
            self.0.insert(table.clone(), read_table(table).ok()?);
        }
        let set = self.0.get(table)?.get(set)?;
        match set.used {
            Use::Unused => Some(Vec::new()),
            Use::ByAddress => nftables::entries(elements, set.has_intervals)?.iter().map(addresses_of).collect(),
            Use::Other => None,
        }
    }
}

/// Returns an entry's addresses, unless it has no end. The kernel also announces an interval's start alone when only
/// its time-out has changed.
fn addresses_of(entry: &Entry) -> Option<AddressRange> {
    let (first, last) = (entry.keys.start(), entry.keys.end());
    if first != last && last.iter().all(|&byte| byte == 0xff) {
        return None;
    }
    Some(ranges::number(first)?..=ranges::number(last)?)
}

/// Reads how each set of a table is used. A table with too many rules gives no sets.
fn read_table(table: &Table) -> io::Result<HashMap<String, KnownSet>> {
    let Some(rules) = table.rules(MAX_RULES)? else { return Ok(HashMap::new()) };
    let mut sets = HashMap::new();
    for set in table.sets()? {
        let known = KnownSet { used: Use::Unused, has_intervals: set.has_intervals, key_bytes: set.key_bytes };
        sets.insert(set.name, known);
    }

    for step in rules.iter().flat_map(|rule| &rule.steps) {
        let (name, version) = match step {
            Step::Lookup(lookup) => (&lookup.set, looked_up_address(lookup)),
            Step::Update { set, .. } => (set, None),
            _ => continue,
        };
        if let Some(set) = sets.get_mut(name) {
            let is_by_address = version.is_some_and(|version| version.address_bytes() == set.key_bytes);
            set.used = if is_by_address && set.used != Use::Other { Use::ByAddress } else { Use::Other };
        }
    }
    Ok(sets)
}

/// Returns the IP version, if a look-up's key starts with a packet's whole source or destination address.
fn looked_up_address(lookup: &Lookup) -> Option<IpVersion> {
    let (0, operand) = lookup.key.first()? else { return None };
    let Field::Address(version) = operand.field else { return None };
    (operand.len == version.address_bytes() && operand.transform == Transform::None).then_some(version)
}
