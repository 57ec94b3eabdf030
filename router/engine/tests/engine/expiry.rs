//! The two time-outs, and the notices that tell a node of them.

use std::time::Duration;

use net64_abi::record::EventRecord;
use net64_engine::DropReason::{NodeFull, SessionClosed};

use crate::harness::{
    Client, Event, IDLE_TIMEOUT, NOTICE_QUOTA, PENDING_QUOTA, PENDING_TIMEOUT, PORT, QUOTA, Router, SWEEP,
};

#[track_caller]
fn assert_is_notice(notice: &Event, of: &Event, reason: u16) {
    assert_eq!((notice.kind, notice.detail), (EventRecord::CLOSED, reason));
    assert_eq!((notice.session, notice.peer, notice.payload.len()), (of.session, of.peer, 0));
}

#[test]
fn a_pending_session_expires_however_much_it_sends() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    router.pass(Duration::from_secs(7));
    let session = router.open(&mut node, Client::v6(0));
    for _ in 0..19 {
        router.pass(PENDING_TIMEOUT / 20);
        assert_eq!(router.open(&mut node, Client::v6(0)).kind, EventRecord::PACKET);
    }
    router.pass(PENDING_TIMEOUT / 20 + SWEEP);
    assert_is_notice(&node.take_one(), &session, EventRecord::NOT_ACCEPTED);

    node.accept(&session);
    node.send(&session, b"too late");
    assert_eq!(router.transmit(), []);
    assert_eq!((router.sessions(), router.drops()), ((0, 0), vec![(SessionClosed, 1)]));
    router.assert_all_buffers_are_free();
}

#[test]
fn an_accepted_session_expires_only_after_silence() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let session = router.connect(&mut node, Client::v4(0));
    for _ in 0..3 {
        router.pass(IDLE_TIMEOUT);
        assert_eq!(router.open(&mut node, Client::v4(0)).kind, EventRecord::PACKET);
    }
    router.pass(IDLE_TIMEOUT + SWEEP);
    assert_is_notice(&node.take_one(), &session, EventRecord::IDLE);
    assert_eq!((router.sessions(), router.engine.sessions_of(0)), ((0, 0), 0));
}

#[test]
fn without_an_idle_timeout_only_pending_sessions_expire() {
    let mut router = Router::with(|settings| settings.pool.idle_timeout = None);
    let mut node = router.attach(0);
    router.connect(&mut node, Client::v4(0));
    let pending = router.open(&mut node, Client::v4(1));
    router.loops[0].now += Duration::from_hours(24 * 365).as_nanos() as u64;
    router.pass(SWEEP);
    assert_is_notice(&node.take_one(), &pending, EventRecord::NOT_ACCEPTED);
    assert_eq!(router.sessions(), (0, 1));
}

#[test]
fn expiry_asks_for_a_turn_only_while_there_are_sessions() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    assert_eq!(router.loops[0].ingress.timer_due(), None);
    router.open(&mut node, Client::v4(0));
    let receive_loop = &mut router.loops[0];
    while let Some(due) = receive_loop.ingress.timer_due() {
        assert!(due > receive_loop.now && Duration::from_nanos(due) < PENDING_TIMEOUT + SWEEP);
        receive_loop.now = due;
        receive_loop.turn();
    }
    assert_eq!(node.take_one().kind, EventRecord::CLOSED);
}

#[test]
fn a_full_node_gets_every_notice_late_but_once() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    for n in 0..=PENDING_QUOTA {
        router.receive(Client::v4(n), b"");
    }
    let mut opened = node.read();
    assert_eq!(router.drops(), [(NodeFull, 1)]);

    router.pass(10 * PENDING_TIMEOUT);
    let mut notices = node.take();
    assert_eq!(notices.len(), NOTICE_QUOTA as usize, "packets cannot take the room of notices");
    for _ in 0..QUOTA / NOTICE_QUOTA + 2 {
        router.pass(SWEEP);
        notices.extend(node.take());
    }

    opened.sort_by_key(|event| event.session);
    notices.sort_by_key(|event| event.session);
    assert_eq!(notices.len(), opened.len());
    for (notice, session) in notices.iter().zip(&opened) {
        assert_is_notice(notice, session, EventRecord::NOT_ACCEPTED);
    }
    assert_eq!(router.sessions(), (0, 0));
    router.assert_all_buffers_are_free();
}

#[test]
fn a_closed_session_leaves_its_room_at_once_and_its_index_only_when_its_notice_is_released() {
    let mut router = Router::with(|settings| {
        settings.sizes.max_sessions = 1;
        settings.policy.max_pending = 1;
        settings.pool.stall_timeout = None;
    });
    let mut node = router.attach(0);
    let session = router.open(&mut node, Client::v4(0));
    router.pass(PENDING_TIMEOUT + SWEEP);
    assert_is_notice(&node.read()[0], &session, EventRecord::NOT_ACCEPTED);

    // Enough to use every other index twice.
    let mut other = router.attach_to(1, PORT + 1);
    for _ in 0..2500 {
        let opened = router.open(&mut other, Client::v4(1).on_port(PORT + 1));
        assert_ne!(opened.session.index(), session.session.index());
        other.close(&opened);
        router.transmit();
    }
}

#[test]
fn a_node_that_leaves_with_a_notice_unread_frees_its_index() {
    let mut router = Router::with(|settings| settings.sizes.max_sessions = 1);
    let mut node = router.attach(0);
    router.open(&mut node, Client::v4(0));
    router.pass(PENDING_TIMEOUT + SWEEP);
    router.remove(0);
    let mut next = router.attach(0);
    assert_eq!(router.open(&mut next, Client::v4(1)).kind, EventRecord::OPENED);
    assert_eq!(router.drops(), [], "a notice is not a packet");
}

#[test]
fn a_stalled_node_cannot_keep_the_pending_budget_from_others() {
    let mut router = Router::with(|settings| settings.policy.max_pending = QUOTA / 2);
    let _stalled = router.attach(0);
    let mut healthy = router.attach_to(1, 8888);
    for round in 0..3 {
        for n in 0..QUOTA {
            router.receive(Client::v4(round * QUOTA + n), b"");
        }
        router.pass(10 * PENDING_TIMEOUT);
    }
    router.receive(Client::v6(0).on_port(8888), b"");
    assert_eq!(healthy.take().len(), 1, "pending and accepted: {:?}", router.sessions());
}
