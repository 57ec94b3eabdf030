//! One payload for many sessions.

use net64_e2e::{Client, Setup, TestNode, TestRouter, drops, on_every_setup, until};
use net64_node::{SendError, Session};

on_every_setup!(a_broadcast_reaches_every_session_in_order_with_its_other_sends);

fn a_broadcast_reaches_every_session_in_order_with_its_other_sends(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let mut node = TestNode::named(&router, "world");
    let clients: Vec<Client> = (0..200).map(|n| router.client_over(n % 3 == 0)).collect();
    let mut sessions: Vec<_> = clients.iter().map(|client| node.admit(client, b"")).collect();
    sessions.insert(50, Session::from_bits(12345));

    // There are enough broadcasts to reuse the router's frames for copies, and the node's own frames.
    let mut random = fastrand::Rng::with_seed(1);
    for len in [0, 1, 64, 1200, 1452] {
        let mut rounds = 0;
        until("four rounds on the backend's own path", || {
            let before = router.status().packets.sent_by.xdp;
            let payloads = [(); 3].map(|()| std::iter::repeat_with(|| random.u8(..)).take(len).collect());
            assert_all_arrive(&mut node, &sessions, &clients, &payloads);
            // At any time, a few sessions may be renewing their leases through the kernel.
            if !setup.is_xdp() || router.status().packets.sent_by.xdp - before >= 3 * 180 {
                rounds += 1;
            }
            rounds == 4
        });
    }
    assert_eq!(drops(&router.status()), []);

    assert_eq!(node.out.broadcast(&sessions[..5], &[9; 16_000]), Ok(5));
    node.out.flush();
    assert!(clients[..5].iter().all(|client| client.recv() == [9; 16_000]));
    assert!(matches!(node.out.broadcast(&sessions, &[9; 16_001]), Err(SendError::TooLarge { .. })));
}

/// Broadcasts three payloads, with an ordinary send to the first session between two of them.
fn assert_all_arrive(node: &mut TestNode, sessions: &[Session], clients: &[Client], payloads: &[Vec<u8>; 3]) {
    assert_eq!(node.out.broadcast(sessions, &payloads[0]), Ok(clients.len()));
    node.out.send(sessions[0], b"between").unwrap();
    for payload in &payloads[1..] {
        assert_eq!(node.out.broadcast(sessions, payload), Ok(clients.len()));
    }
    node.out.flush();
    for (number, client) in clients.iter().enumerate() {
        assert_eq!(client.recv(), payloads[0]);
        if number == 0 {
            assert_eq!(client.recv(), b"between");
        }
        assert_eq!([client.recv(), client.recv()], payloads[1..]);
    }
}
