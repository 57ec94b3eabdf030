//! The control protocols, and the session file that one router reads of another. Nothing panics, a node's name is safe
//! to print, a range reads back as it is written, and restored sessions add up.

use bytemuck::bytes_of;
use net64_abi::control::{Header, Hello};
use net64_attach::handshake::parse_node_request;
use net64_engine::{Engine, ExternalMemory, Layout, Policy, Sizes};
use net64_harness::{Client, PORT, Router};
use net64_router::admin::Request;

pub fn examples() -> Vec<Vec<u8>> {
    let hello = Hello { claim: Hello::OWN, port: PORT, name: [b'n'; _], ticket: [7; _], flags: 0 };
    let mut router = Router::new();
    let mut node = router.attach(1);
    for client in Client::of_each_family() {
        router.connect(&mut node, client);
    }
    router.open(&mut node, Client::v4(1));
    let requests = [
        r#"{"request":"status"}"#,
        r#"{"request":"drain","node":"n0.1.2","draining":true}"#,
        r#"{"request":"change-lists","named":[],"force":false,"change":{"add":[{"terms":{"listing":"allow-metered","port":7777,"until":4000000000},"ranges":["198.51.100.0/24","::ffff:1.2.0.0/112","2001:db8::1"]}]}}"#,
        r#"{"request":"change-lists","named":["::/0"],"force":true,"change":{"remove":[{"terms":{"listing":"deny"},"ranges":["::/0"]}]}}"#,
    ];
    let hello_message = [bytes_of(&Header::new(Header::HELLO)), bytes_of(&hello)].concat();
    let session_file = router.session_file()[..200].to_vec();

    let mut examples = vec![hello_message, session_file];
    examples.extend(requests.map(Vec::from));
    examples
}

pub fn check(input: &[u8]) -> bool {
    let hello = parse_node_request(input);
    if let Ok(hello) = &hello {
        assert!(!hello.name.contains(char::is_control));
    }

    let request = Request::parse(input);
    if let Ok(Request::ChangeLists(request)) = &request {
        for range in request.change.groups().iter().flat_map(|group| &group.ranges) {
            assert_eq!(range.to_string().parse(), Ok(*range));
        }
    }

    // Making an engine is slow, so what is plainly no session file is not given one.
    let is_restored = input.starts_with(b"Nt64s") && restores(input);
    hello.is_ok() || request.is_ok() || is_restored
}

fn restores(session_file: &[u8]) -> bool {
    let sizes = Sizes { max_nodes: 2, node_frames: Some(64), max_sessions: 8, loops: 2, kernel_frames: 0 };
    let engine = Engine::new(Layout::new(sizes).unwrap(), Policy::default(), ExternalMemory::default()).unwrap();
    let Some(restored) = engine.restore(session_file, |_, port| port == PORT, 0) else { return false };

    let counts = engine.session_counts();
    let placed = restored.by_loop.iter().map(Vec::len).sum::<usize>() as u32;
    assert!(placed <= sizes.max_sessions);
    assert_eq!((counts.accepted + counts.pending, engine.sessions_of(0) + engine.sessions_of(1)), (placed, placed));
    assert!(restored.by_node.values().flatten().all(|session| session.lane < sizes.loops));
    true
}
