//! Where the kernel would send a reply, for every client at once.
//!
//! Routing is not modelled here. The tables and rules are read only for their prefixes, which cut the address space
//! into ranges that the kernel cannot tell apart, and the kernel is then asked about one address of each range. So
//! metrics, policy rules, next-hop objects, redirects and learned path MTUs all come out as it would have them.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use net64_abi::packet::Ip;

use crate::interface::Interface;
use crate::netlink::Netlink;
use crate::netlink::route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia};
use crate::netlink::route::rule::{RuleAttribute, RuleMessage};
use crate::netlink::route::{AddressFamily, RouteNetlinkMessage};

/// The most routes read, and the most questions asked, in one survey. At the limit it takes about a tenth of a second.
const MAX_ROUTES: usize = 8192;

/// Replies from any of `locals` to any of `clients` leave by the interface. Addresses are as [`Ip::to_bits`] has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// Our own addresses.
    pub locals: RangeInclusive<u128>,
    /// The clients' addresses.
    pub clients: RangeInclusive<u128>,
    /// `None` if the clients are on the link.
    pub gateway: Option<IpAddr>,
    /// The largest IP packet that may take this path.
    pub mtu: u32,
}

/// Why the kernel's choices cannot be known in advance.
#[derive(Debug, thiserror::Error)]
pub enum SurveyError {
    /// A full BGP table, say.
    #[error("this host has too many routes to follow (over {MAX_ROUTES} ranges)")]
    TooMany,
    /// The answer would differ from one flow to the next.
    #[error("a routing rule looks at ports (`ip rule` shows it)")]
    ByPort,
    /// The kernel could not be asked.
    #[error("the routes cannot be read: {0}")]
    Netlink(#[from] io::Error),
}

/// The paths out of `interface` from the `served` addresses, in order of `locals` and then of `clients`. Whatever has
/// none is unreachable, local, or routed some other way.
pub fn survey(interface: &Interface, served: &[IpAddr]) -> Result<Vec<Path>, SurveyError> {
    let mut netlink = Netlink::open()?;
    let (mut paths, mut questions) = (Vec::<Path>::new(), 0);
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        if !served.iter().any(|&ip| family_of(ip) == family) {
            continue;
        }
        let (sources, destinations) = read_cuts(&mut netlink, family)?;
        let link_mtu = link_mtu(interface, family);
        for locals in sources.ranges() {
            let Some(&local) = served.iter().find(|&&ip| locals.contains(&Ip::from(ip).to_bits())) else { continue };
            for clients in destinations.ranges() {
                questions += 1;
                if questions > MAX_ROUTES {
                    return Err(SurveyError::TooMany);
                }
                let client = Ip::from_bits(clients.start().midpoint(*clients.end())).into();
                let Some((gateway, mtu)) = ask(&mut netlink, interface, local, client) else { continue };
                let mtu = mtu.min(link_mtu);
                match paths.last_mut() {
                    Some(last)
                        if (&last.locals, last.gateway, last.mtu) == (&locals, gateway, mtu)
                            && last.clients.end().checked_add(1) == Some(*clients.start()) =>
                    {
                        last.clients = *last.clients.start()..=*clients.end();
                    }
                    _ => paths.push(Path { locals: locals.clone(), clients, gateway, mtu }),
                }
            }
        }
    }
    Ok(paths)
}

/// IPv6 has a setting of its own, which router advertisements can lower.
fn link_mtu(interface: &Interface, family: AddressFamily) -> u32 {
    let setting = || std::fs::read_to_string(format!("/proc/sys/net/ipv6/conf/{}/mtu", interface.name)).ok();
    (family == AddressFamily::Inet6)
        .then(setting)
        .flatten()
        .and_then(|mtu| mtu.trim().parse().ok())
        .unwrap_or(interface.mtu)
}

fn family_of(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The addresses of one family, and those among them at which a new range starts.
#[derive(Clone)]
struct Cuts {
    space: RangeInclusive<u128>,
    starts: BTreeSet<u128>,
}

impl Cuts {
    /// Already cut around the addresses that the kernel treats specially with no route to say so.
    fn new(family: AddressFamily) -> Self {
        let bits = |ip: Ipv4Addr| Ip::v4(ip.octets()).to_bits();
        let ipv4 = bits(Ipv4Addr::UNSPECIFIED)..=bits(Ipv4Addr::BROADCAST);
        let space = if family == AddressFamily::Inet { ipv4 } else { ipv4.end() + 1..=u128::MAX };
        let mut cuts = Self { starts: [*space.start()].into(), space };
        for (first, prefix_len) in [(0, 8), (127, 8), (224, 4)] {
            cuts.add(Ipv4Addr::new(first, 0, 0, 0).into(), prefix_len);
        }
        for (first, prefix_len) in [(0xfe80, 10), (0xff00, 8)] {
            cuts.add(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0).into(), prefix_len);
        }
        cuts
    }

    fn add(&mut self, ip: IpAddr, prefix_len: u8) {
        let prefix_len = u32::from(prefix_len) + if ip.is_ipv4() { 96 } else { 0 };
        let (bits, hosts) = (Ip::from(ip).to_bits(), u128::MAX.unbounded_shr(prefix_len));
        let edges = [Some(bits & !hosts), (bits | hosts).checked_add(1)];
        self.starts.extend(edges.into_iter().flatten().filter(|edge| self.space.contains(edge)));
    }

    fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u128>> {
        let ends = self.starts.iter().skip(1).map(|next| next - 1).chain([*self.space.end()]);
        self.starts.iter().zip(ends).map(|(&start, end)| start..=end)
    }
}

/// The source and the destination prefixes of every route and rule.
fn read_cuts(netlink: &mut Netlink, family: AddressFamily) -> Result<(Cuts, Cuts), SurveyError> {
    let (mut sources, mut destinations) = (Cuts::new(family), Cuts::new(family));
    let (mut routes, mut rules) = (RouteMessage::default(), RuleMessage::default());
    (routes.header.address_family, rules.header.family) = (family, family);
    let routes =
        netlink.dump_at_most(RouteNetlinkMessage::GetRoute(routes), MAX_ROUTES)?.ok_or(SurveyError::TooMany)?;
    // A kernel built without policy routing refuses to list rules.
    let rules = netlink.dump(RouteNetlinkMessage::GetRule(rules)).unwrap_or_default();
    for message in routes.iter().chain(&rules) {
        match message {
            RouteNetlinkMessage::NewRoute(RouteMessage { header, attributes, .. }) => {
                for attribute in attributes {
                    let (cuts, address, prefix_len) = match attribute {
                        RouteAttribute::Source(address) => (&mut sources, address, header.source_prefix_length),
                        RouteAttribute::Destination(to) => (&mut destinations, to, header.destination_prefix_length),
                        _ => continue,
                    };
                    ip_of(address).inspect(|&ip| cuts.add(ip, prefix_len));
                }
            }
            RouteNetlinkMessage::NewRule(RuleMessage { header, attributes, .. }) => {
                for attribute in attributes {
                    match attribute {
                        RuleAttribute::Source(ip) => sources.add(*ip, header.src_len),
                        RuleAttribute::Destination(ip) => destinations.add(*ip, header.dst_len),
                        RuleAttribute::SourcePortRange(_) | RuleAttribute::DestinationPortRange(_) => {
                            return Err(SurveyError::ByPort);
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    Ok((sources, destinations))
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

/// The gateway and the MTU, if a plain packet out of `interface` is what the kernel would send.
fn ask(netlink: &mut Netlink, interface: &Interface, local: IpAddr, client: IpAddr) -> Option<(Option<IpAddr>, u32)> {
    let mut question = RouteMessage::default();
    let whole = if local.is_ipv4() { 32 } else { 128 };
    question.header.address_family = family_of(local);
    (question.header.source_prefix_length, question.header.destination_prefix_length) = (whole, whole);
    question.attributes = vec![
        RouteAttribute::Source(local.into()),
        RouteAttribute::Destination(client.into()),
        RouteAttribute::IpProto(libc::IPPROTO_UDP as u8),
    ];
    if [local, client].iter().any(|ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())) {
        question.attributes.push(RouteAttribute::Oif(interface.index));
    }
    let answers = netlink.request(RouteNetlinkMessage::GetRoute(question), 0).ok()?;
    let [RouteNetlinkMessage::NewRoute(route)] = &answers[..] else { return None };

    let (mut gateway, mut mtu, mut ours) = (None, interface.mtu, false);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => ours = *index == interface.index,
            RouteAttribute::Gateway(address) => gateway = Some(ip_of(address)?),
            RouteAttribute::Via(RouteVia::Inet6(ip)) => gateway = Some((*ip).into()),
            RouteAttribute::Via(_) | RouteAttribute::EncapType(_) | RouteAttribute::MultiPath(_) => return None,
            RouteAttribute::Metrics(metrics) => {
                let limits = metrics.iter().filter_map(|metric| match *metric {
                    RouteMetric::Mtu(limit @ 1..) => Some(limit),
                    _ => None,
                });
                mtu = limits.fold(mtu, u32::min);
            }
            _ => {}
        }
    }
    (ours && route.header.kind == RouteType::Unicast).then_some((gateway, mtu))
}
