//! Messages between nodes on different hosts.

use std::time::{Duration, Instant};

use net64_cluster_rig::Etcd;
use net64_e2e::until;
use net64_node::{Event, SendError};

use crate::agent::{Agent, LoggedEvent, builder};
use crate::new_lan;

fn message(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let len = if number % 97 == 96 { random.usize(2000..=16_000) } else { random.usize(..200) };
    std::iter::repeat_with(|| random.u8(..)).take(len).collect()
}

#[test]
fn messages_come_once_and_in_order_and_a_slow_reader_holds_up_only_its_own() {
    const COUNT: u64 = 5000;
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(2);
    let sender = Agent::start(&hosts[0], "sender");
    let other = Agent::start(&hosts[1], "other");
    let (mut inbox, mut out) = builder(&hosts[1], "slow").attach().unwrap();
    let slow = out.id();
    let other_id = other.id;

    until("a name to be found", || sender.call(|out| out.find("slow")) == Some(slow));
    sender.watch(other.id);
    assert_eq!(slow.host(), 2);

    // Sends until the reader is full, and returns the number of the next message.
    let send_from = |first: u64| {
        sender.call(move |out| {
            for number in first..COUNT {
                match out.send_message(slow, &message(number)) {
                    Err(SendError::Full) => return number,
                    outcome => outcome.unwrap(),
                }
            }
            COUNT
        })
    };

    let mut sent = 0;
    for round in 0..20 {
        sent = send_from(sent);
        until("room for another reader", || sender.call(move |out| out.send_message(other_id, &[round]).is_ok()));
        other.wait_for_event(&LoggedEvent::Message(sender.id, vec![round]));
    }
    assert!((1..=512).contains(&sent), "{sent} were taken for a node that reads nothing");

    let mut read = 0;
    until("all messages", || {
        sent = send_from(sent);
        for event in &inbox.recv_until(Instant::now() + Duration::from_millis(5)).unwrap() {
            assert!(
                matches!(event, Event::Message { from, payload, .. } if from == sender.id && payload == message(read))
            );
            read += 1;
        }
        out.flush();
        read == COUNT
    });
}

#[test]
fn a_node_that_leaves_does_so_after_its_last_message_and_with_a_count_of_the_unread() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(2);
    let sender = Agent::start(&hosts[0], "sender");
    let other = Agent::start(&hosts[1], "other");
    let (mut inbox, mut out) = builder(&hosts[1], "leaver").attach().unwrap();
    let leaver = out.id();
    let other_id = other.id;

    for node in [leaver, other_id] {
        sender.watch(node);
    }

    sender.call(move |out| out.send_message(leaver, b"read")).unwrap();
    until("the first", || inbox.try_recv().unwrap().iter().any(|event| matches!(event, Event::Message { .. })));
    sender.call(move |out| {
        for to in [leaver, leaver, leaver, other_id] {
            out.send_message(to, b"next").unwrap();
        }
    });

    other.wait_for_event(&LoggedEvent::Message(sender.id, b"next".to_vec()));
    out.send_message(sender.id, b"last").unwrap();
    out.flush();
    drop((inbox, out));

    sender.wait_for_event(&LoggedEvent::Left(leaver, 3));
    assert_eq!(sender.log(), [LoggedEvent::Message(leaver, b"last".to_vec()), LoggedEvent::Left(leaver, 3)]);
    assert_eq!(
        sender.call(move |out| (out.send_message(leaver, b""), out.find("leaver"))),
        (Err(SendError::NoSuchNode), None)
    );
}
