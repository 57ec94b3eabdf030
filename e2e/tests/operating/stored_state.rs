//! Today's router restores everything that a router of 0.1.0 left when it was killed.
//!
//! The fixtures `control.state` and `control.sessions` were written by that release on a little-endian host, with the ports, host number and pools of
//! [`FLAGS`]. The expected values are what its `net64` commands showed just before the kill. Its monotonic clock was set a century
//! ahead, so the tokens have not expired on any host.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use bytemuck::{Zeroable, bytes_of};
use net64_abi::address::Address;
use net64_abi::control::{Header, Hello, MAX_MESSAGE_BYTES, Welcome, read_prefix};
use net64_e2e::{Sandbox, Setup, TestRouter, drops, succeed};
use net64_router::status::NodeState;
use net64_surface::fixture;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::Value;

const FLAGS: &str = "--iface server0 --port 7778-7779 --host-number 3 --max-sessions 16 --debugger \
                     --pool 7777:placement=hash --pool 7779:placement=suffix:4";

/// The generation in the address of every stored node.
const NODE_GENERATION: u32 = 840_226;

/// The stored nodes, as `ADDRESS NAME PID PORT CLAIM`. A sixth, in slot 5, had left.
const NODES: [&str; 5] = [
    "n3.0.840226 shard 29627 7777 pool",
    "n3.1.840226 shard 29658 7777 pool",
    "n3.2.840226 match 29555 7778 own",
    "n3.3.840226 login 29684 7779 pool",
    "n3.4.840226 retiring 29555 7777 pool",
];

/// The stored sessions, as `ADDRESS CLIENT SERVER NODE STATE`. A ninth, `s3.8.671816216`, had been kicked.
const SESSIONS: [&str; 8] = [
    "s3.0.671816216 192.0.2.2:40001 192.0.2.1:7777 n3.0.840226 accepted",
    "s3.1.671816216 192.0.2.2:40002 192.0.2.1:7777 n3.1.840226 accepted",
    "s3.2.671816216 192.0.2.2:40003 192.0.2.1:7777 n3.1.840226 accepted",
    "s3.3.671816216 192.0.2.2:40004 192.0.2.1:7777 n3.0.840226 accepted",
    "s3.4.671816216 192.0.2.2:40005 192.0.2.1:7777 n3.0.840226 accepted",
    "s3.5.671816216 [2001:db8::2]:40006 [2001:db8::1]:7777 n3.1.840226 accepted",
    "s3.6.671816216 192.0.2.2:40007 192.0.2.1:7778 n3.2.840226 pending",
    "s3.7.671816216 192.0.2.2:40008 192.0.2.1:7779 n3.3.840226 accepted",
];

#[test]
fn the_nodes_come_back_as_they_were() {
    let Some(restored) = Restored::start() else { return };
    let router = &restored.router;

    let mut nodes = Vec::new();
    for node in router.status().nodes {
        assert_eq!(node.state, NodeState::Awaited);
        let claim = if node.pool { "pool" } else { "own" };
        nodes.push(format!("{} {} {} {} {claim}", node.address, node.name, node.pid, node.port));
    }
    assert_eq!(nodes, NODES);

    let returned = restored.bring_nodes_back();
    let session_counts = Vec::from_iter(returned.iter().map(|node| node.welcome.restored_sessions));
    assert_eq!(session_counts, [3, 3, 1, 1, 0]);
    let is_draining = Vec::from_iter(router.status().nodes.iter().map(|node| node.state == NodeState::Draining));
    assert_eq!(is_draining, [false, false, false, false, true]);

    // The slot of the node that had left goes on from its generation, and only the listed nodes can be found.
    let (_inbox, mut outbox) = router.node().name("new").attach().unwrap();
    assert_eq!(outbox.id().to_string(), "n3.5.840227");
    assert_eq!(outbox.find("match").unwrap().to_string(), "n3.2.840226");
    assert_eq!(outbox.find("retiring").unwrap().to_string(), "n3.4.840226");
    assert_eq!(outbox.find("login"), None);
}

#[test]
fn the_sessions_keep_their_addresses_and_get_their_clients_packets() {
    let Some(restored) = Restored::start() else { return };
    let router = &restored.router;
    assert_eq!(restored.sessions(), SESSIONS);

    let _nodes = restored.bring_nodes_back();
    restored.send_from_stored_clients(&SESSIONS[..7]);
    let status = router.wait_for("the packets to reach their nodes", |status| {
        status.nodes.iter().map(|node| node.packets_received).eq([3, 3, 1, 0, 0])
    });
    assert_eq!(drops(&status), []);
    assert_eq!(restored.sessions(), SESSIONS);
}

#[test]
fn a_client_that_connects_again_is_placed_on_the_node_that_it_had() {
    let Some(restored) = Restored::start() else { return };
    let router = &restored.router;
    let _nodes = restored.bring_nodes_back();

    let hashed = &SESSIONS[..6];
    succeed(&mut router.net64(["kick", "--port", "7777"]));
    router.wait_for("the sessions to close", |status| status.sessions.accepted == 1);
    restored.send_from_stored_clients(hashed);
    router.wait_for("new sessions", |status| status.sessions.pending == 7);

    let sessions = restored.sessions();
    for old in hashed {
        let (address, rest) = old.split_once(' ').unwrap();
        let flow_and_node = rest.trim_end_matches("accepted");
        let new = sessions.iter().find(|new| new.contains(flow_and_node));
        assert!(new.is_some_and(|new| !new.starts_with(address)), "{old} is not among {sessions:#?}");
    }
    assert!(sessions.iter().all(|new| !new.starts_with("s3.8.671816216")), "an address is used twice: {sessions:#?}");
}

#[test]
fn each_token_allows_what_it_allowed() {
    let Some(restored) = Restored::start() else { return };
    let router = &restored.router;
    let _nodes = restored.bring_nodes_back();

    // Sends a packet that ends in the token, and returns whether the router has let it through.
    let is_admitted = |client_port: u16, token: &str| {
        let before = router.status();
        router.client_of("192.0.2.1:7779".parse().unwrap(), client_port).send(format!("hello {token}").as_bytes());
        let after = router.wait_for("the packet", |status| {
            status.nodes[3].packets_received > before.nodes[3].packets_received
                || status.drops["bad_token"] > before.drops["bad_token"]
        });
        after.drops["bad_token"] == before.drops["bad_token"]
    };
    let kick = |client: &str| {
        succeed(&mut router.net64(["kick", client]));
        router.wait_for("the session to close", |status| status.sessions.pending == 1);
    };

    assert!(is_admitted(40008, "used"), "a session keeps its token");
    assert!(!is_admitted(40008, "free"), "a session takes no other token");
    assert!(!is_admitted(41000, "void"), "this token was revoked");
    assert!(!is_admitted(41000, "done"), "this single-use token was spent");
    assert_eq!(restored.sessions(), SESSIONS);

    assert!(is_admitted(41001, "free"));
    kick("192.0.2.2:41001");
    assert!(is_admitted(41002, "free"), "this token can be used again");
    kick("192.0.2.2:41002");

    assert!(is_admitted(41003, "once"));
    kick("192.0.2.2:41003");
    assert!(!is_admitted(41004, "once"), "this token is for a single use");
}

#[test]
fn the_deny_and_allow_lists_are_as_they_were() {
    let Some(mut restored) = Restored::start() else { return };
    let router = &mut restored.router;

    let lists = |router: &TestRouter| ["deny", "allow"].map(|list| succeed(&mut router.net64([list])));
    let stored = ["198.51.100.0/24\n2001:db8:bad::/48\n", "198.51.100.128/25 # metered\n203.0.113.7/32\n"];
    assert_eq!(lists(router), stored);
    router.exit_and_restart(FLAGS);
    assert_eq!(lists(router), stored, "they are in the list file now");
}

/// A router that has started on the stored files.
struct Restored {
    router: TestRouter,
    /// Holds the locks that the stored nodes' processes would hold.
    _presence: File,
}

/// A stored node that has attached again. It reads nothing and accepts nothing.
struct ReturnedNode {
    welcome: Welcome,
    _connection: OwnedFd,
}

impl Restored {
    /// Returns `None` if the test is skipped. The stored addresses and ports need a private network.
    fn start() -> Option<Self> {
        if !Setup::Xdp.can_run() {
            return None;
        }
        let sandbox = Sandbox::new(Setup::Xdp.network());
        let create = |name| {
            File::options().read(true).write(true).create_new(true).mode(0o600).open(sandbox.path(name)).unwrap()
        };
        for name in ["control.state", "control.sessions"] {
            create(name);
            fs::write(sandbox.path(name), fs::read(fixture("0.1.0").join(name)).unwrap()).unwrap();
        }

        let presence = create("control.nodes");
        for slot in 0..NODES.len() {
            lock_presence(&presence, slot);
        }
        Some(Self { router: sandbox.start_router(FLAGS), _presence: presence })
    }

    /// Attaches each stored node with the ticket that the release gave it.
    fn bring_nodes_back(&self) -> Vec<ReturnedNode> {
        let state: Value = serde_json::from_slice(&fs::read(fixture("0.1.0/control.state")).unwrap()).unwrap();
        let mut nodes = Vec::new();
        for stored in state["nodes"].as_array().unwrap() {
            let node = self.attach_with(serde_json::from_value(stored["ticket"].clone()).unwrap());
            assert!(NODES[nodes.len()].starts_with(&Address::from_bits(node.welcome.address).to_string()));
            nodes.push(node);
        }
        self.router.wait_for("the nodes", |status| status.nodes.iter().all(|node| node.state != NodeState::Awaited));
        nodes
    }

    /// Speaks the handshake itself, because the SDK cannot be given a ticket.
    fn attach_with(&self, ticket: [u8; 16]) -> ReturnedNode {
        let connection =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
        rustix::net::connect(&connection, &SocketAddrUnix::new(&self.router.control).unwrap()).unwrap();

        let hello = Hello { ticket, ..Hello::zeroed() };
        let request = [bytes_of(&Header::new(Header::HELLO)), bytes_of(&hello)].concat();
        rustix::net::send(&connection, &request, SendFlags::empty()).unwrap();

        let mut answer = [0; MAX_MESSAGE_BYTES];
        let (len, _) = rustix::net::recv(&connection, &mut answer, RecvFlags::empty()).unwrap();
        let (header, body) = Header::split(&answer[..len]).unwrap();
        assert_eq!(header.kind, Header::WELCOME, "{}", String::from_utf8_lossy(body));
        ReturnedNode { welcome: read_prefix(body).unwrap(), _connection: connection }
    }

    /// Returns the router's sessions, in the form of [`SESSIONS`].
    fn sessions(&self) -> Vec<String> {
        let mut sessions = Vec::new();
        for line in succeed(&mut self.router.net64(["sessions", "--json"])).lines() {
            let session: Value = serde_json::from_str(line).unwrap();
            let field = |name: &str| session[name].as_str().unwrap();
            let state = if session["accepted"] == true { "accepted" } else { "pending" };
            sessions.push([field("session"), field("peer"), field("local"), field("node"), state].join(" "));
        }
        sessions.sort();
        sessions
    }

    /// Sends one packet on the flow of each of these lines of [`SESSIONS`].
    fn send_from_stored_clients(&self, sessions: &[&str]) {
        for session in sessions {
            let words = Vec::from_iter(session.split(' '));
            let peer: SocketAddr = words[1].parse().unwrap();
            let client = self.router.client_of(words[2].parse().unwrap(), peer.port());
            client.send(b"hello");
        }
    }
}

/// Takes the lock by which a router of 0.1.0 knows that the node in this slot is alive: one byte, at an offset made of the slot and
/// the generation.
fn lock_presence(file: &File, slot: usize) {
    let lock = libc::flock {
        l_type: libc::F_RDLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (slot as i64) << 30 | i64::from(NODE_GENERATION),
        l_len: 1,
        l_pid: 0,
    };
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock)).unwrap();
}
