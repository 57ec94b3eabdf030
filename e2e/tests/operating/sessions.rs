//! `net64 sessions` and `net64 kick`.

use std::net::UdpSocket;

use net64_e2e::{
    Client, SessionEvent, Setup, TestRouter, assert_fails_saying, events, on_every_backend, open_session, succeed,
};
use net64_node::{CloseReason, Event, Inbox, Outbox, Session};
use net64_router::admin;
use net64_testbed::Process;

on_every_backend!(sessions_are_listed_and_kicked, a_session_is_kicked_in_the_middle_of_a_hand_off);

fn list_sessions(router: &TestRouter, words: &str) -> Vec<admin::Session> {
    let lines = succeed(router.net64(["sessions", "--json"]).args(words.split_whitespace()));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn kick(router: &TestRouter, words: &str) {
    succeed(router.net64(["kick"]).args(words.split_whitespace()));
}

fn admit(client: &Client, (inbox, out): &mut (Inbox, Outbox)) -> Session {
    let session = open_session(client, inbox, b"hello");
    out.accept(session).unwrap();
    out.send(session, b"welcome").unwrap();
    out.flush();
    assert_eq!(client.recv(), b"welcome");
    session
}

fn sessions_are_listed_and_kicked(setup: Setup) {
    let router = TestRouter::start(setup, "--debugger");
    let mut node = router.node().name("lobby").attach().unwrap();
    let player = router.client();
    let pending_client = router.client_over(true);
    let accepted = admit(&player, &mut node);
    let pending = open_session(&pending_client, &mut node.0, b"?");

    let listed: Vec<_> =
        list_sessions(&router, "").into_iter().map(|it| (it.id, it.peer, it.local.port(), it.accepted)).collect();
    assert_eq!(
        listed,
        [
            (accepted.to_bits(), player.address(), router.port, true),
            (pending.to_bits(), pending_client.address(), router.port, false)
        ]
    );

    let counts = ["--pending", "::/0", "--node lobby", "--port 1", &player.address().to_string(), &pending.to_string()];
    assert_eq!(counts.map(|words| list_sessions(&router, words).len()), [1, 1, 2, 0, 1, 1]);
    let table = succeed(&mut router.net64(["sessions"]));
    assert!(table.contains(&format!("{accepted} ")), "{table}");
    assert!(table.contains(&pending_client.address().to_string()), "{table}");

    let idle =
        || list_sessions(&router, &accepted.to_string()).pop().map(|it| it.age_seconds - it.idle_seconds).unwrap();
    router.deliver(&player, 1);
    assert!(idle() > 0.0);
    events(&mut node.0, 1);

    kick(&router, &accepted.to_string());
    assert_eq!(events(&mut node.0, 1), [SessionEvent::Closed(accepted, player.address(), CloseReason::Kicked)]);
    let again = open_session(&player, &mut node.0, b"back");
    kick(&router, &format!("--deny {}", player.address().ip()));
    assert_eq!(events(&mut node.0, 1), [SessionEvent::Closed(again, player.address(), CloseReason::Kicked)]);

    player.send(b"back again");
    let status = router.wait_for("a denial", |status| status.drops["denied"] == 1);
    assert_eq!(status.sessions.accepted, 0);
    assert_eq!(status.sessions.pending, 1);

    for (words, reason) in [
        ("", "say whom"),
        ("s0.9.9", "no session matches"),
        ("--deny 192.0.2.99", "Nobody was denied"),
        ("--node x", "no node has"),
        ("bob's", "use --node"),
    ] {
        let mut command = router.net64(["kick"]);
        command.args(words.split_whitespace());
        assert_fails_saying(&Process::spawn(command).unwrap(), &[reason]);
    }
}

fn a_session_is_kicked_in_the_middle_of_a_hand_off(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let mut source = router.attach();
    let client = router.client();
    let session = admit(&client, &mut source);
    let target = router.attach();
    let mut seen = Vec::new();

    let mut read_until = |(inbox, out): &mut (Inbox, Outbox), count| {
        while seen.len() < count {
            out.flush();
            for event in &inbox.recv().unwrap() {
                seen.push(match event {
                    Event::Fenced { .. } => "fenced",
                    Event::Stayed { .. } => "stayed",
                    Event::Packet { .. } => "packet",
                    Event::Closed { reason: CloseReason::Kicked, .. } => "kicked",
                    other => panic!("{other:?}"),
                });
            }
        }
    };

    source.1.begin_hand_off(session, target.1.id()).unwrap();
    read_until(&mut source, 1);
    router.deliver(&client, 1);
    kick(&router, &session.to_string());
    read_until(&mut source, 4);
    assert_eq!(seen, ["fenced", "stayed", "packet", "kicked"]);
    assert_eq!(router.status().sessions.accepted, 0);
}

#[test]
fn thousands_are_listed_once_each_and_a_node_that_reads_late_hears_of_every_kick() {
    const CLIENTS: usize = 2500;
    let router = TestRouter::start(Setup::SocketThreads, "--debugger");
    let (mut inbox, _out) = router.attach();

    for number in 0..CLIENTS {
        let source = std::net::Ipv4Addr::new(127, 1, (number / 200) as u8, (number % 200 + 1) as u8);
        UdpSocket::bind((source, 0)).unwrap().send_to(b"hello", (router.server_ip(false), router.port)).unwrap();
        events(&mut inbox, 2);
    }

    let ids: Vec<_> = list_sessions(&router, "").into_iter().map(|session| session.id).collect();
    assert_eq!(ids.len(), CLIENTS);
    assert_eq!(ids.iter().collect::<std::collections::HashSet<_>>().len(), CLIENTS);
    kick(&router, "127.1.0.0/16");
    assert_eq!(router.status().sessions.pending, 0);
    assert_eq!(list_sessions(&router, "").len(), 0);
    assert!(
        events(&mut inbox, CLIENTS).iter().all(|seen| matches!(seen, SessionEvent::Closed(.., CloseReason::Kicked)))
    );
}
