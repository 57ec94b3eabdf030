//! Reading whole tables.

use std::collections::{HashMap, HashSet};
use std::io;

use super::{Element, Field, Rule, Set, Step, Table, connect, message};

/// A table with all that is in it.
#[derive(Clone, Debug)]
pub struct TableContents {
    /// Which table this is.
    pub table: Table,
    /// The table's chains.
    pub chains: Vec<Chain>,
    /// The rules of each chain that has any, by the chain's name.
    pub rules: HashMap<String, Vec<Rule>>,
    /// The table's sets and maps, by name.
    pub sets: HashMap<String, Set>,
    /// The elements of some sets, by the set's name. Lists of addresses can be huge, and are left out unless they give
    /// verdicts.
    pub elements: HashMap<String, Vec<Element>>,
}

/// A chain, without its rules.
#[derive(Clone, Debug)]
pub struct Chain {
    /// The chain's name.
    pub name: String,
    /// Where packets enter the chain, if it is a base chain.
    pub hook: Option<Hook>,
}

/// How a base chain is attached.
#[derive(Clone, Debug)]
pub struct Hook {
    /// Where in the kernel the chain sees packets.
    pub point: HookPoint,
    /// The interfaces of an ingress or egress chain.
    pub interfaces: Vec<String>,
    /// Whether the chain is of type `nat`, and so sees only the first packet of a connection.
    pub is_nat: bool,
    /// Whether the chain's policy is to accept.
    pub accepts_by_default: bool,
}

/// A place in the kernel where a chain can see packets, under the name that `nft` gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookPoint {
    /// All that an interface receives.
    Ingress,
    /// All that is received, before it is routed.
    Prerouting,
    /// What is for this host.
    Input,
    /// What is for another host.
    Forward,
    /// What this host sends.
    Output,
    /// All that is sent, after it is routed.
    Postrouting,
    /// All that an interface sends.
    Egress,
}

/// Reads every table that is not dormant.
pub fn active_tables() -> io::Result<Vec<TableContents>> {
    let tables = message::parse_all(&connect()?.dump(message::request_for_tables())?, message::table_if_active)?;
    tables.into_iter().flatten().map(read).collect()
}

fn read(table: Table) -> io::Result<TableContents> {
    let mut netlink = connect()?;
    // The kernel dumps the chains of all of a family's tables, whichever is asked for.
    let chains = message::parse_all(&netlink.dump(message::request(libc::NFT_MSG_GETCHAIN, &table))?, message::chain)?;
    let chains = chains.into_iter().filter(|(owner, _)| *owner == table).map(|(_, chain)| chain).collect();

    let mut rules: HashMap<String, Vec<Rule>> = HashMap::new();
    for rule in table.rules(usize::MAX)?.unwrap_or_default() {
        rules.entry(rule.chain.clone()).or_default().push(rule);
    }
    let sets = table.sets()?.into_iter().map(|set| (set.name.clone(), set)).collect();

    let mut elements = HashMap::new();
    for set in sets_worth_reading(rules.values().flatten()) {
        match netlink.dump(message::request_for_elements(&table, set)) {
            Ok(messages) => {
                elements.insert(set.to_owned(), message::parse_all(&messages, message::elements)?.concat());
            }
            // The set has just been deleted.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(TableContents { table, chains, rules, sets, elements })
}

fn sets_worth_reading<'a>(rules: impl Iterator<Item = &'a Rule>) -> HashSet<&'a str> {
    let mut names = HashSet::new();
    for step in rules.flat_map(|rule| &rule.steps) {
        if let Step::Lookup(lookup) = step {
            let is_address_list =
                lookup.key.iter().all(|(_, part)| matches!(part.field, Field::Address(_) | Field::Other));
            if lookup.gives_verdict || !is_address_list {
                names.insert(lookup.set.as_str());
            }
        }
    }
    names
}
