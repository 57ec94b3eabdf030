//! The packets of accepted sessions take a shortcut through a batch, and must fare there as any others do.

use net64_engine::DropReason::{BadChecksum, BadSource};

use crate::harness::{Client, Router, for_seeds, random_bytes};

#[test]
fn a_batch_of_every_kind_of_packet_is_echoed_in_order() {
    for_seeds(10, |random| {
        let mut router = Router::with(|settings| settings.sizes.node_frames = Some(256));
        let mut node = router.attach(0);
        let clients = [Client::v4(0), Client::v4(1), Client::v6(0), Client::v4(2), Client::v6(1)];
        for &client in &clients[..3] {
            router.connect(&mut node, client);
        }
        for &client in &clients[3..] {
            router.open(&mut node, client);
        }

        let mut damaged = 0;
        for _ in 0..30 {
            // Some batches have only short IPv4 packets, and some have everything.
            let senders = random.usize(1..=clients.len());
            let longest = [127, 300][random.usize(..2)];
            let mut frames = Vec::new();
            let mut sound = Vec::new();
            for _ in 0..random.usize(1..150) {
                let client = clients[random.usize(..senders)];
                let len = random.usize(1..=longest);
                let payload = random_bytes(random, len);
                let mut frame = client.frame(&payload);
                if random.u8(..20) == 0 {
                    frame[client.header_len() + random.usize(..len)] ^= 1;
                    damaged += 1;
                } else {
                    sound.push((client, payload));
                }
                let buffer = router.loops[0].ingress.free_buffers().frames.pop().unwrap();
                frames.push(router.loops[0].fill(buffer, &frame));
            }
            let receive_loop = &mut router.loops[0];
            receive_loop.ingress.receive_frames(&frames, receive_loop.now);
            router.turn();

            let events = node.take();
            assert_eq!(events.len(), sound.len());
            for (events, sound) in events.chunks(80).zip(sound.chunks(80)) {
                for event in events {
                    node.send(event, &event.payload);
                }
                let replies = router.transmit();
                assert_eq!(replies.len(), sound.len());
                for ((event, reply), (client, payload)) in events.iter().zip(replies).zip(sound) {
                    assert_eq!((event.peer, reply.payload_for(*client)), (client.address, &payload[..]));
                }
            }
            router.turn();
        }
        assert_eq!(router.drops(), [(BadChecksum, damaged)]);
    });
}

#[test]
fn an_impossible_source_is_refused_even_if_it_has_an_accepted_session() {
    let mut router = Router::new();
    let mut node = router.attach(0);
    let remote = Client::v4(0);
    let mut local = Client::v4(1);
    router.connect(&mut node, remote);
    local.address.set_ip([127, 0, 0, 1].into());
    router.loops[0].receive_datagram(local.flow(), 0, b"by a socket");
    router.turn();
    let opened = node.take_one();
    node.accept(&opened);
    router.transmit();

    for forged in [local, Client { mac: [1, 0, 0x5e, 0, 0, 1], ..remote }].repeat(2) {
        router.receive(forged, b"by Ethernet");
    }
    assert!(node.take().is_empty());
    assert_eq!((router.sessions(), router.drops()), ((0, 2), vec![(BadSource, 4)]));
}
