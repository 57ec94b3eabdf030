//! The values and offsets of the node protocol.
//!
//! The snapshot calls each by a label of its own, never by its name in Rust. So after a rename, update the name here, leave the label
//! alone, and the snapshot stays as it was.

use std::collections::BTreeSet;
use std::mem::offset_of;

use net64_abi::address::Address;
use net64_abi::control::{DefaultPath, Header};
use net64_abi::drops::{DropReason, Loss, TABLE_BYTES};
use net64_abi::record::IpOptions;
use net64_abi::roster::Receipt;
use net64_surface::{compare, layout};
use syn::{Attribute, ImplItem, Item, Type, Visibility};

use crate::sources::sources_in;

/// The modules of `net64-abi` that are no part of the node protocol. Any other module is, so a new one cannot be overlooked.
const OTHER_MODULES: [&str; 6] = ["allowance", "guard", "lib", "memory", "packet", "xdp"];

#[test]
fn the_node_protocol_is_as_in_its_snapshot() {
    compare("protocol", describe_protocol().lines).unwrap();
}

#[test]
fn every_constant_and_struct_of_the_node_protocol_is_in_its_snapshot() {
    let recorded = describe_protocol().items;
    let declared = declared_items();

    assert!(declared.contains("control::VERSION"), "the search of abi/src found only {declared:?}");
    let missing = Vec::from_iter(declared.difference(&recorded));
    assert!(missing.is_empty(), "add these to the tables in {}: {missing:?}", file!());
}

#[derive(Default)]
struct Description {
    /// The lines of the snapshot.
    lines: Vec<String>,
    /// The paths within `net64_abi` of the items that those lines cover.
    items: BTreeSet<String>,
}

macro_rules! record_constants {
    ($description:ident, { $($label:literal => $($segment:ident)::+,)+ }) => {$(
        $description.lines.push(format!("{} = {:?}", $label, net64_abi::$($segment)::+));
        $description.items.insert([$(stringify!($segment)),+].join("::"));
    )+};
}

macro_rules! record_struct {
    ($description:ident, $module:ident::$type:ident as $label:literal, $($fields:tt)+) => {{
        use net64_abi::$module::$type;
        $description.lines.push(format!("{} has {} bytes", $label, size_of::<$type>()));
        $description.lines.extend(layout!($type as $label, $($fields)+));
        $description.items.insert(format!("{}::{}", stringify!($module), stringify!($type)));
    }};
}

fn describe_protocol() -> Description {
    let mut protocol = Description::default();
    describe_constants(&mut protocol);
    describe_structs(&mut protocol);
    describe_header(&mut protocol);
    describe_encodings(&mut protocol);
    describe_states(&mut protocol);
    describe_loss_table(&mut protocol);
    protocol
}

fn describe_states(protocol: &mut Description) {
    for state in (0..u8::MAX.into()).filter_map(net64_abi::roster::State::from_bits) {
        protocol.lines.push(format!("roster state: {state:?} = {}", state as u8));
    }
}

fn describe_loss_table(protocol: &mut Description) {
    let rows = [("received", Loss::Received), ("sent", Loss::Sent), ("port", Loss::Port), ("router", Loss::Router)];
    for (label, row) in rows {
        protocol.lines.push(format!("loss table offset: {label} = {}", row.row_start(TABLE_BYTES)));
    }
    for &reason in DropReason::ALL {
        protocol.lines.push(format!("loss table word: {} = {}", reason.name(), reason as usize));
    }
}

fn describe_constants(protocol: &mut Description) {
    record_constants!(protocol, {
        "version" => control::VERSION,
        "revision" => control::REVISION,
        "control: most bytes of a message" => control::MAX_MESSAGE_BYTES,
        "control: variable with the socket's path" => control::PATH_VARIABLE,
        "control: most lanes" => control::MAX_LANES,
        "control: descriptors before those of the lanes" => control::NODE_DESCRIPTORS,
        "control: most descriptors" => control::MAX_DESCRIPTORS,
        "control kind: hello" => control::Header::HELLO,
        "control kind: welcome" => control::Header::WELCOME,
        "control kind: refusal" => control::Header::REFUSAL,
        "control: variable for a standalone node" => control::STANDALONE_VARIABLE,
        "control: variable for a takeover" => control::TAKEOVER_VARIABLE,
        "control kind: drain" => control::Header::DRAIN,
        "control kind: serve" => control::Header::SERVE,
        "control kind: owner of a key" => keys::OWNER,
        "control kind: notice read" => keys::NOTICE_READ,
        "keys: most unread notices" => keys::WINDOW,
        "keys: most of a node" => keys::MAX_PER_NODE,
        "cookie: bytes" => cookie::LEN,
        "cookie: start of a challenge" => cookie::CHALLENGE,
        "cookie: start of an answer" => cookie::ANSWER,
        "hello: most ports" => control::Hello::MAX_PORTS,
        "hello flag: cookies" => control::Hello::COOKIES,
        "hello claim: pool" => control::Hello::POOL,
        "hello claim: own" => control::Hello::OWN,
        "hello claim: attach preloaded" => preload::ATTACH,
        "hello claim: rebind" => preload::REBIND,
        "hello claim: ask" => preload::ASK,
        "control kind: served addresses" => preload::SERVED,
        "hello: most bindings" => preload::MAX_BINDINGS,
        "preloaded node: variable with its name" => preload::NAME_VARIABLE,
        "preloaded node: name of its thread" => preload::THREAD_NAME,
        "hello flag: unlisted" => control::Hello::UNLISTED,
        "hello flag: draining" => control::Hello::DRAINING,
        "hello flag: keep while sending" => control::Hello::KEEP_WHILE_SENDING,
        "hello flag: takeover" => control::Hello::TAKEOVER,
        "hello flag: trial" => control::Hello::TRIAL,
        "hello flag: only with trials" => control::Hello::ONLY_WITH_TRIALS,
        "hello: bytes of the name" => control::Hello::NAME_BYTES,

        "most bytes of a payload" => packet::MAX_PAYLOAD,

        "address: hosts" => address::Address::HOSTS,
        "address: indices" => address::Address::INDICES,
        "address: generations" => address::Address::GENERATIONS,

        "segment offset: node's wake word" => lane::NODE_SIGNAL,
        "segment offset: node's wake word for poll" => lane::NODE_BELL,
        "segment offset: longest batch delay" => lane::MAX_BATCH_DELAY,
        "segment offset: check the connection" => lane::CHECK_CONNECTION,
        "segment offset: departures" => lane::DEPARTURES,
        "segment offset: stale after" => lane::STALE_AFTER,
        "segment offset: rebind wanted" => lane::REBIND_WANTED,
        "segment offset: seconds of silence" => lane::SILENCE,
        "segment offset: standing" => lane::STANDING,
        "segment offset: receives" => lane::RECEIVES,
        "standing: draining" => lane::DRAINING,
        "standing: replaced" => lane::REPLACED,
        "segment offset: not ready" => lane::NOT_READY,
        "segment offset: routing" => lane::ROUTING,
        "segment offset: joins parts" => lane::JOINS_PARTS,
        "segment offset: stale in overload" => lane::STALE_IN_OVERLOAD,
        "segment offset: send time-out" => lane::SEND_TIMEOUT,
        "segment offset: refused sends" => lane::REFUSED_SENDS,
        "segment offset: histogram of waits" => lane::WAITS,
        "segment offset: sum of waits" => lane::WAIT_SUM,
        "segment offset: first lane" => lane::FIRST_LANE,
        "segment: bounds of the histogram of waits" => lane::WAIT_BOUNDS,
        "lane offset: TX worker's wake word" => lane::DOORBELL,
        "lane offset: receive loop's wake word" => lane::COMMAND_BELL,
        "lane offset: events released" => lane::RELEASED,
        "lane offset: stale packets" => lane::STALE,
        "lane offset: sends completed" => lane::COMPLETED,
        "lane offset: commands completed" => lane::COMMANDS_COMPLETED,
        "lane offset: inbox" => lane::INBOX,

        "loss table: words of a row" => drops::ROW_WORDS,
        "loss table: bytes" => drops::TABLE_BYTES,

        "roster: words of an entry" => roster::ENTRY_WORDS,
        "roster word: address" => roster::ADDRESS,
        "roster word: port" => roster::PORT,
        "roster word: name" => roster::NAME,
        "roster word: receipt" => roster::RECEIPT,
        "roster word: stalled" => roster::STALLED,
        "roster word: state" => roster::STATE,
        "roster word: sessions" => roster::SESSIONS,

        "event kind: packet" => record::EventRecord::PACKET,
        "event kind: opened" => record::EventRecord::OPENED,
        "event kind: closed" => record::EventRecord::CLOSED,
        "event kind: inherited" => record::EventRecord::INHERITED,
        "event kind: connected" => record::EventRecord::CONNECTED,
        "event kind: unreachable" => record::EventRecord::UNREACHABLE,
        "event kind: roamed" => record::EventRecord::ROAMED,
        "event kind: message" => record::EventRecord::MESSAGE,
        "event kind: fenced" => record::EventRecord::FENCED,
        "event kind: offered" => record::EventRecord::OFFERED,
        "event kind: handed off" => record::EventRecord::HANDED_OFF,
        "event kind: stayed" => record::EventRecord::STAYED,
        "event kind: part" => record::EventRecord::PART,
        "event detail: last part" => record::EventRecord::LAST_PART,
        "event detail: held" => record::EventRecord::HELD,
        "event detail: was pending" => record::EventRecord::WAS_PENDING,
        "event detail: wrapped" => record::EventRecord::WRAPPED,
        "event detail: by cookie" => record::EventRecord::BY_COOKIE,
        "close reason: idle" => record::EventRecord::IDLE,
        "close reason: not accepted" => record::EventRecord::NOT_ACCEPTED,
        "close reason: recalled" => record::EventRecord::RECALLED,
        "close reason: kicked" => record::EventRecord::KICKED,
        "close reason: host lost" => record::EventRecord::HOST_LOST,
        "close reason: evicted" => record::EventRecord::EVICTED,
        "unreachable reason: no route" => record::EventRecord::NO_ROUTE,
        "unreachable reason: taken" => record::EventRecord::TAKEN,
        "unreachable reason: no room" => record::EventRecord::NO_ROOM,
        "stay reason: refused" => record::EventRecord::REFUSED,
        "stay reason: target left" => record::EventRecord::TARGET_LEFT,
        "stay reason: timed out" => record::EventRecord::TIMED_OUT,
        "stay reason: interrupted" => record::EventRecord::INTERRUPTED,
        "stay reason: gone" => record::EventRecord::GONE,

        "send kind: send" => record::SendRecord::SEND,
        "send kind: accept" => record::SendRecord::ACCEPT,
        "send kind: admit" => record::SendRecord::ADMIT,
        "send kind: close" => record::SendRecord::CLOSE,
        "send kind: vouch" => record::SendRecord::VOUCH,
        "send kind: share" => record::SendRecord::SHARE,
        "send kind: barrier" => record::SendRecord::BARRIER,

        "command kind: message" => command::Command::MESSAGE,
        "command kind: send first" => command::Command::SEND_FIRST,
        "command kind: fence" => command::Command::FENCE,
        "command kind: offer" => command::Command::OFFER,
        "command kind: take" => command::Command::TAKE,
        "command kind: refuse" => command::Command::REFUSE,
        "command kind: close" => command::Command::CLOSE,
        "command kind: challenge" => command::Command::CHALLENGE,
        "command kind: confirm" => command::Command::CONFIRM,
        "command kind: resume" => command::Command::RESUME,
        "command kind: unreliable message" => command::Command::UNRELIABLE_MESSAGE,

        "gateway: name" => gateway::NAME,
        "gateway: most bytes added to a payload" => gateway::WRAPPING,
        "gateway: most bytes of a key" => gateway::MAX_KEY,
        "gateway request: reply" => gateway::REPLY,
        "gateway request: claim" => gateway::CLAIM,
        "gateway request: release" => gateway::RELEASE,
        "gateway request: watch" => gateway::WATCH,
        "gateway request: unwatch" => gateway::UNWATCH,
        "gateway request: ask" => gateway::ASK,
        "gateway request: status" => gateway::STATUS,
        "gateway notice: hello" => gateway::GATEWAY_HELLO,
        "gateway notice: joined" => gateway::JOINED,
        "gateway notice: left" => gateway::LEFT,
        "gateway notice: host lost" => gateway::HOST_LOST,
        "gateway notice: receipt" => gateway::RECEIPT,
        "gateway notice: owner" => gateway::OWNER,
    });
}

fn describe_structs(protocol: &mut Description) {
    record_struct!(protocol, control::Hello as "hello", {
        claim: "claim",
        port: "port",
        name: "name",
        ticket: "ticket",
        flags: "flags",
    });
    record_struct!(protocol, control::Welcome as "welcome", {
        address: "address",
        ticket: "ticket",
        clock: "clock",
        clock_origin: "clock origin",
        restored_sessions: "restored sessions",
        session_indices: "session indices",
        lanes: "lanes",
        lane_bytes: "lane bytes",
        outbox_offset: "outbox offset",
        commands_offset: "commands offset",
        roster_offset: "roster offset",
        roster_entries: "roster entries",
        message_window: "message window",
        large_message_window: "large message window",
        hand_offs: "hand-offs",
        token_bytes: "token bytes",
        send_frames: "send frames",
        frame_bytes: "frame bytes",
        send_large_buffers: "send large buffers",
        large_bytes: "large bytes",
        send_headroom: "send headroom",
        max_payload: "max payload",
        port: "port",
        revision: "revision",
    });
    record_struct!(protocol, lane::RestoredSession as "restored session", {
        session: "session",
        lane: "lane",
        accepted: "accepted",
    });
    record_struct!(protocol, record::EventRecord as "event", {
        session: "session",
        arrived: "arrived",
        peer_ip: "peer IP",
        peer_port: "peer port",
        len: "length",
        kind: "kind",
        detail: "detail",
    });
    record_struct!(protocol, record::PacketInfo as "packet info", {
        local_ip: "local IP",
        scope: "scope",
        tos: "TOS",
        local_port: "local port",
    }; spare unused);
    record_struct!(protocol, preload::Binding as "binding", {
        ip: "IP",
        socket: "socket",
        port: "port",
        is_active: "is active",
        hop_limit: "hop limit",
    });
    record_struct!(protocol, preload::Served as "served address", {
        ip: "IP",
        interface: "interface",
        port: "port",
        hop_limit: "hop limit",
    }; spare unused);
    record_struct!(protocol, record::MessageHeader as "message header", {
        node: "node",
        number: "number",
    });
    record_struct!(protocol, record::SendRecord as "send", {
        session: "session",
        payload: "payload",
        len: "length",
        kind: "kind",
    });
    record_struct!(protocol, command::Command as "command", {
        session: "session",
        node: "node",
        number: "number",
        barriers: "barriers",
        peer_ip: "peer IP",
        peer_port: "peer port",
        len: "length",
        kind: "kind",
        detail: "detail",
        options: "options",
        local_port: "local port",
        scope: "scope",
    });
}

/// The header's first field is private, so `layout!` cannot describe it.
fn describe_header(protocol: &mut Description) {
    let header = Header::new(Header::HELLO);
    let magic = &bytemuck::bytes_of(&header)[..offset_of!(Header, version)];

    protocol.lines.extend([
        format!("header has {} bytes", size_of::<Header>()),
        format!("header starts with {magic:?}"),
        format!("header.version has {} bytes at {}", size_of_val(&header.version), offset_of!(Header, version)),
        format!("header.kind has {} bytes at {}", size_of_val(&header.kind), offset_of!(Header, kind)),
    ]);
    protocol.items.insert("control::Header".to_owned());
}

/// What a function computes is recorded by examples.
fn describe_encodings(protocol: &mut Description) {
    let node = Address::node(1, 2, 3);
    let session = Address::session(1, 2, 3);

    protocol.lines.extend([
        format!("the address {node} is {:#x}", node.to_bits()),
        format!("the address {session} is {:#x}", session.to_bits()),
        format!("the receipt of {node} for message 4 is {:#x}", Receipt::new(node, 4).0),
        format!(
            "the options TOS 0xb8 and don't fragment are {:#x}",
            IpOptions { tos: 0xb8, dont_fragment: true }.to_bits()
        ),
        format!("the router of user 0 is at {}", DefaultPath(0)),
        format!("the router of user 1000 is at {}", DefaultPath(1000)),
    ]);
    protocol.items.insert("address::Address".to_owned());
}

/// Returns the path of each public constant of the protocol's modules, and of each type there that has a fixed layout.
fn declared_items() -> BTreeSet<String> {
    let mut items = BTreeSet::new();
    for source in sources_in("abi/src") {
        let path = source.path.with_extension("");
        let module = path.iter().next().unwrap().to_str().unwrap();
        if !OTHER_MODULES.contains(&module) {
            collect_items(module, &syn::parse_file(&source.text).unwrap().items, &mut items);
        }
    }
    items
}

fn collect_items(module: &str, items: &[Item], paths: &mut BTreeSet<String>) {
    let is_public = |visibility: &Visibility| matches!(visibility, Visibility::Public(_));
    let has_repr = |attributes: &[Attribute]| attributes.iter().any(|attribute| attribute.path().is_ident("repr"));

    for item in items {
        match item {
            Item::Const(constant) if is_public(&constant.vis) => {
                paths.insert(format!("{module}::{}", constant.ident));
            }
            Item::Struct(structure) if has_repr(&structure.attrs) => {
                paths.insert(format!("{module}::{}", structure.ident));
            }
            Item::Enum(enumeration) if has_repr(&enumeration.attrs) => {
                paths.insert(format!("{module}::{}", enumeration.ident));
            }
            Item::Impl(block) => {
                let Type::Path(owner) = &*block.self_ty else { continue };
                let owner = &owner.path.segments.last().unwrap().ident;
                for member in &block.items {
                    if let ImplItem::Const(constant) = member
                        && is_public(&constant.vis)
                    {
                        paths.insert(format!("{module}::{owner}::{}", constant.ident));
                    }
                }
            }
            Item::Mod(inner) => {
                if let Some((_, items)) = &inner.content {
                    collect_items(&format!("{module}::{}", inner.ident), items, paths);
                }
            }
            _ => {}
        }
    }
}
