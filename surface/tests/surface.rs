//! The snapshots that need no running program, and the promise about all of them.

use std::collections::BTreeSet;
use std::fs;

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::control::{DefaultPath, Header, Hello, Welcome};
use net64_abi::lane::RestoredSession;
use net64_abi::record::{EventRecord, MessageHeader, SendRecord};
use net64_abi::roster::Receipt;
use net64_surface::{checkout, compare, git, layout, releases, statements};

fn git_text(arguments: &[&str]) -> String {
    String::from_utf8(git(arguments).unwrap()).unwrap()
}

#[test]
fn every_line_of_every_release_still_stands() {
    let mut lines = 0;
    for commit in releases().unwrap() {
        for file in git_text(&["ls-tree", "--name-only", &commit, "surface/snapshots/"]).lines() {
            let released = git_text(&["show", &format!("{commit}:{file}")]);
            let today = fs::read_to_string(checkout().join(file)).unwrap_or_default();
            let today: BTreeSet<_> = today.lines().collect();
            let gone: Vec<_> = released.lines().filter(|line| !today.contains(line)).collect();
            assert!(gone.is_empty(), "{file} has lost what {commit} released:\n{}", gone.join("\n"));
            lines += released.lines().count();
        }
    }
    assert_ne!(lines, 0);
}

#[test]
fn the_node_protocol_is_as_in_its_snapshot() {
    let constants = ["control", "command", "gateway", "lane", "record", "roster"].into_iter().flat_map(|module| {
        let source = fs::read_to_string(checkout().join(format!("abi/src/{module}.rs"))).unwrap();
        let is_kept = |it: &str| it.starts_with(char::is_uppercase) && !it.starts_with("VERSION");
        let constant =
            move |it: String| Some(format!("{module} {}", it.strip_prefix("pub const ").filter(|it| is_kept(it))?));
        statements(&source).into_iter().filter_map(constant)
    });
    let node = Address::node(1, 2, 3);
    let lines = [
        constants.collect(),
        vec![format!(
            "a header starts with {:?}, and has {} bytes",
            &bytemuck::bytes_of(&Header::new(0))[..4],
            size_of::<Header>()
        )],
        [0, 1000].map(|user| format!("the router of user {user} is at {}", DefaultPath(user))).to_vec(),
        layout!(Hello: claim, port, name, ticket, flags),
        layout!(Welcome: address, ticket, clock, clock_origin, restored_sessions, session_indices, lanes, lane_bytes, outbox_offset, commands_offset,
            roster_offset, roster_entries, message_window, large_message_window, hand_offs, token_bytes, send_frames, frame_bytes,
            send_large_buffers, large_bytes, send_headroom, max_payload, port; spare unused),
        layout!(RestoredSession: session, lane, accepted),
        layout!(EventRecord: session, arrived, peer_ip, peer_port, len, kind, detail),
        layout!(MessageHeader: node, number),
        layout!(SendRecord: session, payload, len, kind),
        layout!(Command: session, node, number, barriers, peer_ip, peer_port, len, kind, detail; spare unused),
        [node, Address::session(1, 2, 3)].map(|it| format!("the address {it} is {:#x}", it.to_bits())).to_vec(),
        vec![format!("the receipt of {node} for message 4 is {:#x}", Receipt::new(node, 4).0)],
    ];
    compare("protocol", lines.concat()).unwrap();
}

/// Those of the settings follow from their keys.
#[test]
fn the_variables_are_as_in_their_snapshot() {
    let names =
        git_text(&["grep", "-hoE", r#""NET64_[A-Z_]+""#, "--", "abi/src", "node/src", "tools/src", "cluster/src"]);
    compare("variables", names.lines().map(|name| name.replace('"', ""))).unwrap();
}

#[test]
fn the_events_of_the_log_are_as_in_their_snapshot() {
    let pattern = r#"(event = |log_node!\([a-z]+, )"[a-z_]+""#;
    let events = git_text(&["grep", "-hoE", pattern, "--", "router/daemon/src", "tools/src"]);
    compare("log", events.lines().map(|line| line.split('"').nth(1).unwrap().to_owned())).unwrap();
}
