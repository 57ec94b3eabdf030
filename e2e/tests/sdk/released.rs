//! Today's router with the node of each release, which is built from that commit's SDK and lock file.
//!
//! A release that speaks today's version of the node protocol must be served. Any other must be refused, and told why.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use net64_abi::control::{Header, MAX_MESSAGE_BYTES, VERSION};
use net64_e2e::{Client, Setup, TestRouter, assert_fails_saying, kill, on_every_backend, programs, succeed, until};
use net64_router::status::NodeState;
use net64_surface::Release;
use net64_testbed::{Process, wait_until};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

on_every_backend!(
    released_nodes_are_served_through_an_upgrade_and_a_crash,
    a_released_socket_keeps_its_port_and_its_descriptor,
    a_released_node_follows_a_client_by_its_token,
);

/// The program in `surface/veteran/`, as one release had it.
struct ReleasedNode {
    program: PathBuf,
    protocol_version: u16,
}

/// The node of each release, oldest first.
static RELEASED_NODES: LazyLock<Vec<ReleasedNode>> = LazyLock::new(|| {
    let releases = Release::all().unwrap();
    assert!(!releases.is_empty());
    releases.iter().map(ReleasedNode::build).collect()
});

/// Returns the released nodes that today's router must serve, oldest first.
fn served_nodes() -> impl Iterator<Item = &'static ReleasedNode> {
    RELEASED_NODES.iter().filter(|node| node.protocol_version == VERSION)
}

impl ReleasedNode {
    fn build(release: &Release) -> Self {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("releases").join(&release.commit);
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("source.tar"), net64_surface::git(&["archive", &release.commit]).unwrap()).unwrap();
        succeed(Command::new("tar").args(["-xf", "source.tar"]).current_dir(&folder));

        // In a shared target folder, cargo would take another commit's build for this one's.
        let arguments = ["build", "--locked", "--package", "net64-veteran", "--target-dir", "target"];
        succeed(programs::cargo().args(arguments).current_dir(&folder));

        Self {
            program: folder.join("target/debug/net64-veteran"),
            protocol_version: release.protocol_version().unwrap(),
        }
    }

    fn spawn(&self, control: &Path, arguments: &str) -> Process {
        let mut command = Command::new(&self.program);
        command.args(arguments.split(' ')).env("NET64_CONTROL", control);
        Process::spawn(command).unwrap()
    }

    /// Starts the node, and waits until it is attached.
    fn start(&self, router: &TestRouter, arguments: &str) -> Process {
        let node = self.spawn(&router.control, arguments);
        node.wait_for_output("attached").unwrap();
        node
    }
}

/// Sends the client's node an order, and returns its reply.
fn ask(client: &Client, order: &str) -> String {
    client.send(order.as_bytes());
    String::from_utf8(client.recv()).unwrap()
}

fn released_nodes_are_served_through_an_upgrade_and_a_crash(setup: Setup) {
    let Some(oldest) = served_nodes().next() else { return };
    for newer in served_nodes() {
        serve_in_one_pool(setup, oldest, newer, "");
        serve_in_one_pool(setup, oldest, newer, "--isolate-all");
    }
}

fn serve_in_one_pool(setup: Setup, older: &ReleasedNode, newer: &ReleasedNode, flags: &str) {
    let settings = &format!("--inherit --idle-timeout off {flags}");
    let mut router = TestRouter::start(setup, settings);
    let east = older.start(&router, "east");
    let player = router.client();
    let other = router.client();
    assert_eq!(ask(&player, "who"), "east");
    assert_eq!(ask(&other, "who"), "east");

    // Echoes, messages, hand-offs and broadcasts work under the first router, the one that takes over, and the one after a crash.
    let west = newer.start(&router, "west");
    play_and_move(&player, "at-first", "east", "west", &west);

    router.take_over(&setup.flags(settings));
    play_and_move(&player, "upgraded", "west", "east", &east);
    assert_eq!(ask(&player, "shout hello"), "hello");
    assert_eq!(other.recv(), b"hello");

    router.crash_and_restart(&setup.flags(settings));
    router.wait_for("both to be back", |status| {
        status.nodes.iter().filter(|node| node.state == NodeState::Serving).count() == 2
    });
    play_and_move(&player, "restarted", "east", "west", &west);

    // A node can refuse a hand-off.
    let closed = newer.start(&router, "closed");
    player.send(b"move closed");
    west.wait_for_output("stayed: Refused").unwrap();
    drop(closed);
    router.wait_for("it to leave", |status| status.nodes.len() == 2);

    // A node can vouch for a reply that is beyond a pending session's allowance.
    assert_eq!(ask(&router.client(), "?").len(), 100);

    // A node can send first, and close that session.
    let called = router.client();
    player.send(format!("call {}", called.address()).as_bytes());
    assert_eq!(called.recv(), b"west");
    west.wait_for_output("connected").unwrap();
    called.send(b"close");
    router.wait_for("its session to close", |status| status.sessions.accepted == 2);

    // A node inherits the sessions of one that dies, and hears of a kick.
    kill(&east);
    west.wait_for_output("left with").unwrap();
    west.wait_for_output("inherited").unwrap();
    assert_eq!(ask(&other, "who"), "west");
    succeed(&mut router.net64(["kick", &other.address().to_string()]));
    west.wait_for_output("closed: Kicked").unwrap();
}

/// Has the player's node, called `from`, echo and send a message. It then hands the player off to `taker`, which is called `to`.
fn play_and_move(player: &Client, message: &str, from: &str, to: &str, taker: &Process) {
    player.assert_echoes([0, 64, 1200, 16_000]);
    player.send(format!("tell {to} {message}").as_bytes());
    taker.wait_for_output(&format!("told {message}")).unwrap();

    let hand_offs = || taker.output().matches(&format!("taken from {from}")).count();
    let before = hand_offs();
    player.send(format!("move {to}").as_bytes());
    until("the hand-off", || hand_offs() > before);
    assert_eq!(ask(player, "who"), to);
}

fn a_released_socket_keeps_its_port_and_its_descriptor(setup: Setup) {
    for released in served_nodes() {
        let mut router = TestRouter::start(setup, "");
        let _node = released.start(&router, &format!("match {}", router.port));
        let client = router.client();
        client.assert_echo(1);

        router.take_over(&setup.flags(""));
        client.assert_echoes([64, 16_000]);
        router.crash_and_restart(&setup.flags(""));
        client.assert_echoes([64, 16_000]);
        assert!(!router.status().nodes[0].pool);

        router.take_over(&setup.flags("--isolate-all"));
        client.assert_echoes([64, 16_000, 64]);
        assert!(router.status().nodes[0].isolated);
    }
}

fn a_released_node_follows_a_client_by_its_token(setup: Setup) {
    for released in served_nodes() {
        let router = TestRouter::start(setup, "--placement prefix:4");
        let _node = released.start(&router, "shard");
        let token = hex::decode(succeed(&mut router.net64(["token", "add", "shard"])).trim()).unwrap();
        let with_token = |text: &str| [&token, text.as_bytes()].concat();

        let old = router.client();
        old.send(&with_token("who"));
        assert_eq!(old.recv(), b"shard");

        let new = router.client();
        new.send(&with_token("hello"));
        while new.recv() != b"moved" {}
        new.send(&with_token("who"));
        while new.recv() != b"shard" {}
        assert_eq!(router.status().sessions.accepted, 1);
    }
}

#[test]
fn a_released_node_with_an_older_protocol_is_refused_and_told_both_versions() {
    let router = TestRouter::start(Setup::Socket, "");
    for released in &*RELEASED_NODES {
        let mut version = released.protocol_version;
        let node = if version == VERSION {
            // This node is made to look older, to show what its users will see once the version is raised.
            version -= 1;
            spawn_as_version(released, version, &router)
        } else {
            released.spawn(&router.control, "old")
        };

        assert_fails_saying(&node, &[&format!("version {version}"), &format!("version {VERSION}")]);
        assert!(router.status().nodes.is_empty());
    }
}

/// Starts a node, passes its hello to the router with another version in it, and passes the answer back.
fn spawn_as_version(released: &ReleasedNode, version: u16, router: &TestRouter) -> Process {
    let path = router.path("proxy");
    let listener = unix_socket(SocketFlags::NONBLOCK);
    rustix::net::bind(&listener, &SocketAddrUnix::new(&path).unwrap()).unwrap();
    rustix::net::listen(&listener, 1).unwrap();
    let node = released.spawn(&path, "old");
    let to_node = wait_until("the node", || rustix::net::accept_with(&listener, SocketFlags::CLOEXEC).ok()).unwrap();
    fs::remove_file(path).unwrap();

    let hello = recv_message(&to_node);
    let (mut header, body) = Header::split(&hello).unwrap();
    header.version = version;

    let to_router = unix_socket(SocketFlags::empty());
    rustix::net::connect(&to_router, &SocketAddrUnix::new(&router.control).unwrap()).unwrap();
    rustix::net::send(&to_router, &[bytemuck::bytes_of(&header), body].concat(), SendFlags::empty()).unwrap();
    rustix::net::send(&to_node, &recv_message(&to_router), SendFlags::empty()).unwrap();
    node
}

fn unix_socket(flags: SocketFlags) -> OwnedFd {
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None).unwrap()
}

fn recv_message(socket: &OwnedFd) -> Vec<u8> {
    let mut buffer = [0; MAX_MESSAGE_BYTES];
    let (len, _) = rustix::net::recv(socket, &mut buffer, RecvFlags::empty()).unwrap();
    buffer[..len].to_vec()
}
