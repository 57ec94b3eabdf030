//! Which devices carry an interface's frames: the interface itself, a VLAN's parent, or a bond's members.

use std::io;

use net64_abi::xdp::MAX_WIRES;

use super::Interface;
use crate::ethtool;

/// The modes of a bond in which each member carries the same frames as the bond: `balance-rr`, `active-backup`,
/// `balance-xor` and `802.3ad`. The others send each frame several times, or rewrite its addresses.
const PLAIN_BOND_MODES: [u8; 4] = [0, 1, 2, 4];

/// An interface, and the devices on which native XDP can serve it.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The interface that has the addresses.
    pub top: Interface,
    /// The devices whose drivers receive and send its frames. A bond may have none.
    pub wires: Vec<Interface>,
    /// The id of the VLAN whose tag frames have on the wires, or zero.
    pub vlan: u16,
    /// Why only generic XDP can serve the interface, if that is so. It is then its own wire.
    pub why_not_native: Option<String>,
}

impl Stack {
    /// Looks beneath an interface.
    pub fn of(top: Interface) -> io::Result<Self> {
        let is_stacked = top.plain_vlan.is_some() || top.bond_mode.is_some();
        let all = if is_stacked { Interface::all()? } else { Vec::new() };
        Ok(match wires_of(&top, &all) {
            Ok((wires, vlan)) => Self { top, wires, vlan, why_not_native: None },
            Err(reason) => Self { wires: vec![top.clone()], top, vlan: 0, why_not_native: Some(reason) },
        })
    }
}

/// Returns an interface's wires and the id of its VLAN, or why native XDP cannot serve it.
fn wires_of(top: &Interface, all: &[Interface]) -> Result<(Vec<Interface>, u16), String> {
    let (vlan, untagged) = match top.plain_vlan {
        Some((id, parent)) => (id, all.iter().find(|other| other.index == parent).unwrap_or(top)),
        None => (0, top),
    };
    let name = &untagged.name;
    let wires: Vec<_> = match untagged.bond_mode {
        None => vec![untagged.clone()],
        Some(mode) if PLAIN_BOND_MODES.contains(&mode) => {
            all.iter().filter(|other| other.controller == Some(untagged.index)).cloned().collect()
        }
        Some(_) => return Err(format!("{name} is a bond whose mode copies or rewrites frames")),
    };
    if wires.len() > MAX_WIRES {
        return Err(format!("{name} has more than {MAX_WIRES} members"));
    }
    wires.iter().find_map(against_native).map_or(Ok((wires, vlan)), Err)
}

/// Returns why AF_XDP would not get the packets of a native program on this device, even if the device took one.
fn against_native(device: &Interface) -> Option<String> {
    let name = &device.name;
    match device.kind.as_deref() {
        Some("vlan") => Some(format!("{name} is not a single 802.1Q VLAN without priorities")),
        Some(kind @ ("bond" | "team" | "bridge" | "macvlan" | "ipvlan")) => {
            Some(format!("{name} is a {kind} device, whose packets come through other interfaces"))
        }
        None if ethtool::driver(name).is_ok_and(|driver| driver == "hv_netvsc") => {
            Some("hv_netvsc runs a native program on its virtual function, whose packets AF_XDP refuses".to_owned())
        }
        _ => None,
    }
}
