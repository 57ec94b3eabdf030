//! More than a lane's large buffers hold, in each direction.

use std::time::Duration;

use net64_node::{Event, SendError};
use net64_testkit::Network;

#[test]
fn a_backlog_of_any_sizes_arrives_intact_and_in_order_in_batches_of_any_size() {
    for (seed, max_batch) in [1, 2, 7, 64, usize::MAX].into_iter().enumerate() {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let mut network = Network::new(seed as u64);
        let (mut inbox, out) = network.attach(|node| node.max_batch(max_batch).attach());

        for _round in 0..3 {
            // Each client's first packet opens its session, whether or not that packet comes in parts.
            let clients = [(); 100].map(|()| network.client());
            let mut sent = Vec::new();
            for _ in 0..400 {
                let lens = [0, 100, 1936, 1937, 3840, 3841, 16_000, random.usize(..=16_000)];
                let mut payload = vec![0; lens[random.usize(..lens.len())]];
                random.fill(&mut payload);
                let client = clients[random.usize(..clients.len())];
                network.send(client, 7777, &payload);
                sent.push((client, payload));
            }
            network.advance(Duration::from_millis(1));

            let mut heard = Vec::new();
            while let batch = inbox.try_recv().unwrap()
                && !batch.is_empty()
            {
                for event in &batch {
                    if let Event::Packet { peer, payload, info, .. } = event {
                        assert_eq!(info.local_addr().port(), 7777);
                        heard.push((peer, payload.to_vec()));
                    }
                }
            }
            assert!(heard == sent, "{} of 400 came in batches of {max_batch}: {:?}", heard.len(), out.losses());
        }
    }
}

#[test]
fn a_packet_that_came_in_parts_adds_to_its_pending_sessions_allowance() {
    let mut network = Network::new(0);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    let [filler, client] = [(); 2].map(|()| network.client());
    for _ in 0..40 {
        network.send(filler, 7777, &[0; 2000]);
    }
    network.send(client, 7777, &[0; 2000]);
    network.send(client, 7777, &[0; 3000]);
    network.advance(Duration::ZERO);

    let batch = inbox.try_recv().unwrap();
    let Some(Event::Packet { session, .. }) = batch.iter().last() else { panic!("no packet") };
    assert_eq!(out.send(session, &[0; 15_001]), Err(SendError::NotAccepted));
    assert_eq!(out.send(session, &[0; 15_000]), Ok(()));
}

#[test]
fn a_full_outbox_refuses_and_counts_until_the_network_has_advanced() {
    let mut network = Network::new(0);
    let (mut inbox, mut out) = network.attach(|node| node.attach());
    let client = network.client();
    network.send(client, 7777, b"hello");
    network.advance(Duration::ZERO);
    let batch = inbox.try_recv().unwrap();
    let Some(Event::Opened { session, .. }) = batch.iter().next() else { panic!("no session") };
    out.accept(session).unwrap();

    // If a send waited for a router that cannot run, these rounds would take minutes.
    for round in 1..=1000 {
        let queued = (0..33).filter(|_| out.send(session, &[0; 2500]).is_ok()).count();
        assert_eq!((queued, out.losses().refused), (32, round));
        network.advance(Duration::ZERO);
        assert_eq!(std::iter::from_fn(|| network.recv(client)).count(), 32);
    }
}
