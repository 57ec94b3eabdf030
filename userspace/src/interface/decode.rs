//! Reads rtnetlink's messages about links and addresses.
//!
//! Only the attributes that are wanted are looked at. A parser of whole messages would refuse them all for one interface
//! whose alias or name is not UTF-8.

use std::net::{IpAddr, Ipv4Addr};

use super::Interface;
use crate::netlink::raw::{Attributes, split_header};
use crate::sys::text_up_to_nul;

/// The size of `struct ifinfomsg`: family, padding, type, index, flags, and a mask of the flags that have changed.
pub(crate) const LINK_HEADER_BYTES: usize = 16;

/// The size of `struct ifaddrmsg`: family, prefix length, flags, scope and index.
pub(crate) const ADDRESS_HEADER_BYTES: usize = 8;

pub(super) fn link(body: &[u8]) -> Option<Interface> {
    const BOND_MODE: u16 = 1;

    let (header, attributes) = split_header::<LINK_HEADER_BYTES>(body)?;
    let [family_and_type, index, flags, _]: [u32; 4] = bytemuck::cast(*header);
    let [_, link_type]: [u16; 2] = bytemuck::cast(family_and_type);
    let has_flag = |flag: libc::c_int| flags & flag.cast_unsigned() != 0;

    let info = attributes.nested(libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = info.text(libc::IFLA_INFO_KIND);
    let settings_of = |wanted| info.nested(libc::IFLA_INFO_DATA).filter(|_| kind.as_deref() == Some(wanted));
    // The index of a parent in another namespace means nothing here.
    let parent = attributes.u32(libc::IFLA_LINK).filter(|_| attributes.bytes(libc::IFLA_LINK_NETNSID).is_none());
    let other_names = attributes.nested(libc::IFLA_PROP_LIST).unwrap_or_default().all(libc::IFLA_ALT_IFNAME);

    Some(Interface {
        name: attributes.text(libc::IFLA_IFNAME)?,
        other_names: other_names.map(text_up_to_nul).collect(),
        index,
        mac: attributes.array(libc::IFLA_ADDRESS).filter(|_| link_type == libc::ARPHRD_ETHER),
        mtu: attributes.u32(libc::IFLA_MTU).unwrap_or(0),
        up: has_flag(libc::IFF_UP),
        running: has_flag(libc::IFF_RUNNING),
        loopback: has_flag(libc::IFF_LOOPBACK),
        controller: attributes.u32(libc::IFLA_MASTER),
        is_idle_member: member_state(attributes).is_some_and(|state| state != [0, 0] || !has_flag(libc::IFF_RUNNING)),
        xdp_program: attributes.nested(libc::IFLA_XDP).and_then(xdp_program),
        max_rx_queues: attributes.u32(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1),
        plain_vlan: settings_of("vlan").and_then(plain_vlan_id).zip(parent),
        bond_mode: settings_of("bond").and_then(|bond| bond.array(BOND_MODE)).map(u8::from_ne_bytes),
        kind,
        addresses: Vec::new(),
        broadcasts: Vec::new(),
    })
}

/// Returns the state of a bond's member, and that of its link. Both are zero while the bond uses it.
pub(crate) fn member_state(link: Attributes<'_>) -> Option<[u8; 2]> {
    const STATE: u16 = 1;
    const MII_STATUS: u16 = 2;

    let info = link.nested(libc::IFLA_LINKINFO)?;
    let member = info.nested(libc::IFLA_INFO_SLAVE_DATA).filter(|_| {
        // A bridge's ports have attributes of the same numbers.
        info.text(libc::IFLA_INFO_SLAVE_KIND).as_deref() == Some("bond")
    })?;
    let ([state], [link_state]) = (member.array(STATE)?, member.array(MII_STATUS)?);
    Some([state, link_state])
}

fn xdp_program(xdp: Attributes<'_>) -> Option<u32> {
    /// The attributes for the only program, the driver's and the generic one.
    const IDS: [u16; 3] = [4, 5, 6];
    IDS.into_iter().find_map(|kind| xdp.u32(kind))
}

/// Returns a VLAN's id, unless its frames are 802.1ad, have priorities, or show their tags to the VLAN's own device.
fn plain_vlan_id(vlan: Attributes<'_>) -> Option<u16> {
    const ID: u16 = 1;
    const FLAGS: u16 = 2;
    const EGRESS_QOS: u16 = 3;
    const PROTOCOL: u16 = 5;
    const REORDER_HEADER: u32 = 1;

    let [flags, _]: [u32; 2] = bytemuck::cast(vlan.array::<8>(FLAGS)?);
    let is_plain = vlan.array(PROTOCOL) == Some(net64_abi::xdp::ETHER_TYPE_VLAN)
        && flags & REORDER_HEADER != 0
        && vlan.bytes(EGRESS_QOS).is_none_or(<[u8]>::is_empty);
    vlan.array(ID).map(u16::from_ne_bytes).filter(|&id| is_plain && id != 0)
}

/// Gives an interface the address in a message, if that is its own and did not turn out to be a duplicate.
pub(super) fn add_address(interface: &mut Interface, body: &[u8]) -> Option<()> {
    let (&[_, prefix_bits, flags, _, index @ ..], attributes) = split_header::<ADDRESS_HEADER_BYTES>(body)?;
    if u32::from_ne_bytes(index) != interface.index {
        return None;
    }
    let ip = |kind| attributes.array::<4>(kind).map(IpAddr::from).or(attributes.array::<16>(kind).map(IpAddr::from));

    // The kernel takes the last address of a subnet for a broadcast, besides any that was set.
    let last = attributes.array::<4>(libc::IFA_ADDRESS).filter(|_| prefix_bits < 31);
    interface.broadcasts.extend(last.map(|ip| Ipv4Addr::from(u32::from_be_bytes(ip) | u32::MAX >> prefix_bits)));
    interface.broadcasts.extend(attributes.array::<4>(libc::IFA_BROADCAST).map(Ipv4Addr::from));
    if u32::from(flags) & libc::IFA_F_DADFAILED == 0 {
        // Where both are given, `IFA_ADDRESS` may be the far end of a point-to-point link.
        interface.addresses.extend(ip(libc::IFA_LOCAL).or(ip(libc::IFA_ADDRESS)));
    }
    Some(())
}
