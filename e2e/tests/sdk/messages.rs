//! Messages between nodes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use net64_e2e::{
    NodeEvent, SetOnDrop, Setup, TEST_TIMEOUT, TestNode, TestRouter, freeze, kill, on_every_backend, until,
};
use net64_node::{NodeId, SendError};
use net64_testbed::wait_until;

use crate::child::idle_node;

on_every_backend!(
    messages_come_once_each_and_in_order_through_crashes_and_takeovers,
    a_stalled_reader_holds_up_nobody_else_and_its_death_is_announced,
);

/// Returns the message with this number. Messages have many lengths, and some are too long for a frame.
fn message(number: usize) -> Vec<u8> {
    let len = if number.is_multiple_of(97) { 16_000 } else { number % 2100 };
    number.to_le_bytes().into_iter().cycle().take(len).collect()
}

/// Sends as fast as the router allows and checks what comes, until both nodes have said that they have finished.
fn converse(mut node: TestNode, other: NodeId, progress: &AtomicUsize, is_over: &AtomicBool) -> TestNode {
    const END: &[u8] = b"end";
    let mut sent = 0;
    let mut heard = 0;
    let mut has_ended = false;
    let mut has_heard_end = false;
    let mut deadline = Instant::now() + TEST_TIMEOUT;

    while !(has_ended && has_heard_end) {
        assert!(Instant::now() < deadline, "sent {sent} and heard {heard}");
        while !is_over.load(Relaxed) && node.out.send_message(other, &message(sent)).is_ok() {
            sent += 1;
        }
        if !has_ended && is_over.load(Relaxed) {
            has_ended = node.out.send_message(other, END).is_ok();
        }
        while let Some(seen) = node.poll(Duration::from_micros(200)) {
            has_heard_end = seen == NodeEvent::Message(other, END.to_vec());
            assert!(
                has_heard_end || seen == NodeEvent::Message(other, message(heard)),
                "message {heard}: {:.200}",
                format!("{seen:?}")
            );
            heard += 1;
            deadline = Instant::now() + TEST_TIMEOUT;
            progress.fetch_add(1, Relaxed);
        }
    }
    node
}

fn messages_come_once_each_and_in_order_through_crashes_and_takeovers(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let mut west = TestNode::named(&router, "west");
    let mut east = TestNode::named(&router, "east");
    let ids = [west.out.id(), east.out.id()];

    assert_eq!(west.out.find("east"), Some(ids[1]));
    assert_eq!(east.out.find("west"), Some(ids[0]));
    assert_eq!(east.out.find("wes"), None);
    let progress = &AtomicUsize::new(0);
    let is_over = &AtomicBool::new(false);

    let wait_for_progress = || {
        let enough = progress.load(Relaxed) + 3000;
        until("messages to flow", || progress.load(Relaxed) >= enough);
    };

    std::thread::scope(|scope| {
        let stop = SetOnDrop(is_over);
        let threads = [(west, ids[1]), (east, ids[0])]
            .map(|(node, other)| scope.spawn(move || converse(node, other, progress, is_over)));
        for change in [TestRouter::crash_and_restart, TestRouter::take_over].repeat(2) {
            wait_for_progress();
            change(&mut router, &setup.flags(""));
        }
        wait_for_progress();
        drop(stop);
        // Neither leaves before both have finished.
        drop(threads.map(|thread| thread.join().unwrap()));
    });
}

fn a_stalled_reader_holds_up_nobody_else_and_its_death_is_announced(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let mut writer = TestNode::new(router.node().pool(router.port));
    let mut reader = TestNode::named(&router, "reader");
    let client = router.client();
    let stalled = idle_node(&router, "stalled");
    let session = writer.admit(&client, b"");
    let id = writer.out.find("stalled").unwrap();
    let mut sent = 0;

    while writer.out.send_message(id, b"wake up").is_ok() {
        sent += 1;
    }
    assert!(sent >= 256);
    assert!(writer.out.send_message(id, b"") == Err(SendError::Full));

    assert_eq!(writer.out.send_message_to("reader", b"hello"), Ok(reader.out.id()));
    writer.reply(session, b"still here");
    assert_eq!(reader.next_event(), NodeEvent::Message(writer.out.id(), b"hello".to_vec()));
    assert_eq!(client.recv(), b"still here".to_vec());

    reader.out.watch_node(id).unwrap();
    kill(&stalled);
    writer.expect(&["NodeLeft", &id.to_string(), &format!("unread: {sent} ")]);
    reader.expect(&["NodeLeft", &id.to_string(), "unread: 0 "]);
    assert_eq!(writer.out.send_message(id, b""), Err(SendError::NoSuchNode));
    assert_eq!(writer.out.find("stalled"), None);
    router.wait_for("every frame to come back", |status| status.frames.with_nodes == 0);
}

#[test]
fn the_last_messages_of_a_node_that_ends_come_before_the_news_of_that() {
    let router = TestRouter::start(Setup::SocketThreads, "");
    let mut reader = TestNode::new(router.node().name("reader").max_batch(7));
    for _ in 0..20 {
        let mut writer = TestNode::named(&router, "writer");
        let id = writer.out.id();
        for number in 0..200_u8 {
            _ = writer.out.send_message_to("reader", &[number]).unwrap();
        }
        drop(writer);
        for number in 0..200_u8 {
            assert_eq!(reader.next_event(), NodeEvent::Message(id, vec![number]));
        }
        reader.expect(&["NodeLeft", &id.to_string()]);
    }
}

#[test]
fn a_clean_exit_of_the_router_tells_a_node_that_its_peers_have_left() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let mut writer = TestNode::named(&router, "writer");
    let _stalled = idle_node(&router, "stalled");
    let own = writer.out.id();
    let id = writer.out.send_message_to("stalled", b"unread").unwrap();
    writer.out.flush();
    router.exit_and_restart(&Setup::Socket.flags(""));
    writer.expect(&["NodeLeft", &id.to_string(), "unread: 1 "]);
    assert_ne!(wait_until("a new address", || writer.out.nodes().pop()).unwrap().id, own);
}

#[test]
fn an_unlisted_node_neither_sees_nor_is_seen() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut listed = TestNode::named(&router, "naïve \"one\"");
    let mut unlisted = TestNode::new(router.node().name("apart").unlisted());
    let nodes = listed.out.nodes();
    assert_eq!(
        Vec::from_iter(nodes.iter().map(|node| (node.name.as_str(), node.port))),
        [("naïve \"one\"", router.port)]
    );
    assert_eq!(listed.out.send_message(unlisted.out.id(), b""), Err(SendError::NoSuchNode));
    assert_eq!(unlisted.out.nodes(), []);
    assert_eq!(unlisted.out.watch_node(listed.out.id()), Err(SendError::NoSuchNode));
}

#[test]
fn every_message_that_was_not_refused_arrives_though_the_router_was_behind_and_its_sender_has_gone() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut writer = TestNode::named(&router, "writer");
    let mut readers = [(); 3].map(|()| TestNode::named(&router, "reader"));
    let id = writer.out.id();
    let mut sent = [0; 3];

    freeze(&router.process);
    for number in 0..1500 {
        if writer.out.send_message(readers[number % 3].out.id(), b"word").is_ok() {
            sent[number % 3] += 1;
        }
    }

    drop(writer);
    router.process.signal(rustix::process::Signal::CONT);
    for (reader, sent) in readers.iter_mut().zip(sent) {
        assert!(sent > 200);
        for _ in 0..sent {
            assert_eq!(reader.next_event(), NodeEvent::Message(id, b"word".to_vec()));
        }
        reader.expect(&["NodeLeft"]);
    }
}

#[test]
fn a_node_that_only_waits_still_sends_again_all_that_a_crash_lost() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let mut writer = TestNode::named(&router, "writer");
    let mut readers = [(); 3].map(|()| TestNode::named(&router, "reader"));
    // These are more messages than the ring of commands holds, and none of them is read.
    for reader in readers.iter().flat_map(|reader| std::iter::repeat_n(reader, 500)) {
        wait_until("room", || writer.out.send_message(reader.out.id(), b"word").ok()).unwrap();
    }
    router.crash_and_restart(&Setup::Socket.flags(""));
    let id = writer.out.id();

    let waiting = std::thread::spawn(move || {
        while writer.inbox.recv().unwrap().is_empty() {
            writer.out.flush();
        }
    });

    router
        .wait_for("all to come again", |status| status.nodes.iter().map(|node| node.inbox_frames).sum::<u32>() == 1500);
    TestNode::named(&router, "last").out.send_message(id, b"enough").unwrap();
    waiting.join().unwrap();

    for reader in &mut readers {
        for _ in 0..500 {
            assert_eq!(reader.next_event(), NodeEvent::Message(id, b"word".to_vec()));
        }
        reader.expect(&["NodeLeft"]);
    }
}
