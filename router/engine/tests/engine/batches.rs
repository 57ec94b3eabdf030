//! The packets of accepted sessions take a shortcut through a batch, and must fare there as any others do.

use net64_engine::DropReason::BadChecksum;

use crate::harness::{Client, Reply, Router, for_seeds, random_bytes};

#[test]
fn a_batch_of_every_kind_of_packet_is_echoed_in_order() {
    for_seeds(10, |random| {
        let mut router = Router::with(|settings| settings.sizes.node_frames = Some(256));
        let mut node = router.attach(0);
        let clients = [Client::v4(0), Client::v4(1), Client::v6(0), Client::v4(2), Client::v6(1)];
        for &client in &clients[..3] {
            router.connect_leased(&mut node, client);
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
                for (event, (client, payload)) in events.iter().zip(sound) {
                    assert_eq!((event.peer, &event.payload), (client.address, payload));
                }

                // The replies to the pending sessions go through the kernel.
                let (frames, datagrams) = router.transmit().into_iter().partition::<Vec<_>, _>(Reply::is_frame);
                let (leased, pending) =
                    sound.iter().partition::<Vec<_>, _>(|(client, _)| clients[..3].contains(client));
                assert_eq!((frames.len(), datagrams.len()), (leased.len(), pending.len()));
                for (reply, (client, payload)) in frames.iter().zip(leased).chain(datagrams.iter().zip(pending)) {
                    assert_eq!(reply.payload_for(*client), payload);
                }
            }
            router.turn();
        }
        assert_eq!(router.drops(), [(BadChecksum, damaged)]);
    });
}
