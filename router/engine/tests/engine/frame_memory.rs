//! A write to a buffer cannot fail unseen. Only a bug in the router could make one fail, so that is a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use net64_abi::memory::Memory;
use net64_abi::packet::{Datagram, SOCKET_HEADROOM, Span};
use net64_engine::{Engine, ExternalMemory, Layout, Policy, Sizes};

use crate::harness::{Client, Router};

#[test]
fn a_datagram_outside_the_frame_memory_panics_and_is_not_lent() {
    // The first packet of a flow and a later one are lent by different code.
    for has_session in [false, true] {
        let mut router = Router::new();
        let mut node = router.attach(0);
        let client = Client::v4(0);
        if has_session {
            router.connect(&mut node, client);
            router.turn();
        }

        let payload = Span { offset: router.memory.len() + SOCKET_HEADROOM, len: 10 };
        let datagram = Datagram::new(client.flow(), payload);
        let ingress = &mut router.loops[0].ingress;
        let panic = catch_unwind(AssertUnwindSafe(|| ingress.receive_datagrams(&[datagram], 0))).unwrap_err();
        assert_eq!(panic.downcast_ref::<String>().unwrap(), "a buffer lies within the frame memory");

        router.turn();
        assert_eq!(router.loops[0].ingress.usage_of(0).buffers, 0);
        assert_eq!(node.take(), []);
    }
}

#[test]
#[should_panic(expected = "the frame memory is smaller than its layout")]
fn an_ingress_over_too_small_a_memory_panics() {
    let sizes = Sizes { max_nodes: 1, node_frames: Some(64), max_sessions: 8, loops: 1, kernel_frames: 0 };
    let layout = Layout::new(sizes).unwrap();
    let engine = Engine::new(layout, Policy::default(), ExternalMemory::default()).unwrap();
    let mut words = vec![0; layout.frame_memory_bytes() as usize / 8 - 1];
    _ = engine.ingress(0, Memory::from_words(&mut words));
}
