//! What tc has attached to an interface. Reading it needs no privileges.

use std::collections::BTreeSet;
use std::io;

use crate::netlink::Netlink;
use crate::netlink::raw::{RawMessage, malformed_reply, split_header};

/// `struct tcmsg`, as words: the family with its padding, the interface's index, a handle, its parent, and more.
type Header = [u32; 5];

/// The parents of a `clsact` qdisc's filters, for ingress and for egress.
const CLSACT_PARENTS: [u32; 2] = [0xffff_fff2, 0xffff_fff3];

/// The kinds of an interface's qdiscs and filters, as `tc` names them.
#[derive(Clone, Debug, Default)]
pub struct TrafficControl {
    /// The kinds of qdisc, such as `fq_codel` or `htb`.
    pub qdiscs: BTreeSet<String>,
    /// The kinds of filter that are attached to those qdiscs, such as `u32` or `bpf`.
    pub filters: BTreeSet<String>,
}

/// Reads what the interface with this index has.
pub fn of_interface(index: u32) -> io::Result<TrafficControl> {
    let mut netlink = Netlink::connect(None)?;
    let mut found = TrafficControl::default();
    for (handle, kind) in dump(&mut netlink, libc::RTM_GETQDISC, index, 0)? {
        let parents = match handle {
            _ if kind == "clsact" => CLSACT_PARENTS.as_slice(),
            // The qdiscs that the kernel attaches by itself have no handle and no filters.
            0 => &[],
            _ => &[handle],
        };
        for &parent in parents {
            let filters = dump(&mut netlink, libc::RTM_GETTFILTER, index, parent)?;
            found.filters.extend(filters.into_iter().map(|(_, kind)| kind));
        }
        found.qdiscs.insert(kind);
    }
    Ok(found)
}

/// Returns the handle and the kind of each of an interface's qdiscs, or of each filter under `parent`.
fn dump(netlink: &mut Netlink<RawMessage>, request: u16, index: u32, parent: u32) -> io::Result<Vec<(u32, String)>> {
    let header: Header = [0, index, 0, parent, 0];
    let messages = match netlink.dump(RawMessage { kind: request, body: bytemuck::bytes_of(&header).to_vec() }) {
        // The kernel was built without traffic control.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
        outcome => outcome?,
    };

    let mut found = Vec::new();
    for message in messages {
        let (header, attributes) =
            split_header::<{ size_of::<Header>() }>(&message.body).ok_or_else(malformed_reply)?;
        let [_, interface, handle, ..]: Header = bytemuck::cast(*header);
        if interface == index {
            found.push((handle, attributes.text(libc::TCA_KIND).ok_or_else(malformed_reply)?));
        }
    }
    Ok(found)
}
