//! Findings about the host's firewall.
//!
//! With XDP the firewall judges a flow's first packets, and then one packet each way for each lease. That is enough for a
//! rule that treats all of a flow's packets alike. To find the other rules, [`walk`] follows a [`packet`] of a flow that
//! is under way through each table, and notes the [`concern`]s of the rules that it can reach. So a rule for another
//! protocol or port, or one that only new flows reach, is not reported.

mod concern;
mod packet;
mod walk;

use std::collections::BTreeMap;

use net64_router::PortRange;
use net64_userspace::nftables::{IpVersion, Table, TableContents};

use super::facts::{Device, Firewall};
use super::report::{Finding, Level, Topic};
use concern::Concern;
use packet::{Direction, Packet, State};
use walk::Walk;

const TOPIC: Topic = Topic("firewall");
const SHOW_RULESET: &str = "sudo nft --handle list ruleset";
const VERSIONS: [IpVersion; 2] = [IpVersion::V4, IpVersion::V6];

pub fn findings(firewall: &Firewall, devices: &[Device]) -> Vec<Finding> {
    let mut findings = match &firewall.nftables {
        Ok(tables) => nftables(tables, &firewall.ports, devices),
        Err(why) => vec![TOPIC.finding(Level::Unknown, format!("cannot see nftables: {why}"), SHOW_RULESET)],
    };
    findings.extend(legacy(firewall));
    findings
}

fn nftables(tables: &[TableContents], ports: &[PortRange], devices: &[Device]) -> Vec<Finding> {
    let mut interfaces = Vec::from_iter(devices.iter().map(Some));
    if interfaces.is_empty() {
        interfaces.push(None);
    }

    let mut findings = Vec::from_iter(ports.iter().filter_map(|&ports| closed(tables, ports, &interfaces)));
    let mut packets = packets_under_way(ports, &interfaces, State::Established);
    if tables.iter().any(|table| packets.iter().any(|packet| Walk::through(table, packet).may_untrack)) {
        packets.extend(packets_under_way(ports, &interfaces, State::Untracked));
    }
    for table in tables {
        findings.extend(rules_of_concern(table, &packets));
    }

    if findings.is_empty() {
        let ports = Vec::from_iter(ports.iter().map(PortRange::to_string)).join(", ");
        let text = format!("no rule of nftables needs to see each packet of UDP port {ports}");
        findings.push(TOPIC.finding(Level::Ok, text, SHOW_RULESET));
    }
    findings
}

/// Lists each kind of packet that XDP can carry.
fn packets_under_way<'a>(ports: &[PortRange], interfaces: &[Option<&'a Device>], state: State) -> Vec<Packet<'a>> {
    let mut packets = Vec::new();
    for &ports in ports {
        for &interface in interfaces {
            for version in VERSIONS {
                for direction in [Direction::In, Direction::Out] {
                    packets.push(Packet { direction, version, ports, interface, state });
                }
            }
        }
    }
    packets
}

/// Reports ports that no client can reach, on any of the interfaces and by either version of IP.
fn closed(tables: &[TableContents], ports: PortRange, interfaces: &[Option<&Device>]) -> Option<Finding> {
    let mut first_obstacle = None;
    for &interface in interfaces {
        for version in VERSIONS {
            let packet = Packet { direction: Direction::In, version, ports, interface, state: State::New };
            let walks = Vec::from_iter(tables.iter().map(|table| (&table.table, Walk::through(table, &packet))));
            if walks.iter().any(|(_, walk)| walk.may_untrack) {
                return None;
            }
            let obstacle = walks.iter().find_map(|(table, walk)| Some((*table, walk.dropped_by?)))?;
            first_obstacle.get_or_insert(obstacle);
        }
    }
    let (table, chain) = first_obstacle?;
    let text = format!("{} lets no client in to UDP port {ports}: open the port", describe_chain(table, chain));
    Some(TOPIC.finding(Level::Warning, text, &show_chain(table, chain)))
}

/// Reports each rule of a table that does not treat all the packets of a flow alike, by its gravest concern.
fn rules_of_concern(table: &TableContents, packets: &[Packet<'_>]) -> Vec<Finding> {
    let mut gravest: BTreeMap<(&str, u64), Concern> = BTreeMap::new();
    for packet in packets {
        for (rule, concern) in Walk::through(table, packet).concerns {
            let known = gravest.entry((&rule.chain, rule.handle)).or_insert(concern);
            *known = concern.min(*known);
        }
    }
    let findings = gravest.into_iter().map(|((chain, handle), concern)| {
        let text = format!("{}, handle {handle}: {concern}", describe_chain(&table.table, chain));
        TOPIC.finding(concern.level(), text, &show_chain(&table.table, chain))
    });
    findings.collect()
}

fn describe_chain(table: &Table, chain: &str) -> String {
    format!("table {} {}, chain {chain}", table.family, table.name)
}

/// Returns a command that lists a chain. `nft` joins its arguments and parses them again, so no quoting for the shell
/// would make an unusual name safe.
fn show_chain(table: &Table, chain: &str) -> String {
    let is_plain = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "_-".contains(character))
    };
    if is_plain(&table.name) && is_plain(chain) {
        format!("sudo nft --handle list chain {} {} {chain}", table.family, table.name)
    } else {
        SHOW_RULESET.to_owned()
    }
}

fn legacy(firewall: &Firewall) -> Option<Finding> {
    let (level, text) = match &firewall.legacy_tables {
        Ok(tables) if tables.is_empty() => return None,
        Ok(tables) => (
            Level::Note,
            format!(
                "legacy iptables is in use ({}), and its rules were not read. With XDP a change to them takes up to a \
                 lease, and they see few of a flow's packets: move to iptables-nft, or use --backend socket",
                tables.join(", ")
            ),
        ),
        Err(why) => (Level::Unknown, format!("cannot see legacy iptables: {why}")),
    };
    Some(TOPIC.finding(level, text, "sudo iptables-legacy-save; sudo ip6tables-legacy-save"))
}
