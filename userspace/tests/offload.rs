//! Checksum offload, whose requests lie where a node can corrupt them.

use net64_abi::packet::{FRAME_BYTES, OFFLOAD_FROM_BYTES, OffloadRequest, Span};
use net64_attach::umem::Umem;
use net64_testbed::{Network, privileged, wait_until};
use net64_userspace::interface::Interface;
use net64_userspace::xdp::{BindMode, Socket};

#[test]
fn a_corrupt_request_holds_up_no_other_packet() {
    if !privileged("AF_XDP on a veth pair") {
        return;
    }
    let network = Network::new(1).unwrap();
    let (umem, mut socket) = network.server.namespace.run(|| {
        let umem = Umem::new(64 << 10, 0, 0).unwrap();
        let mut socket = Socket::with_umem(&umem, FRAME_BYTES, true).unwrap();
        socket.bind(Interface::by_name(&network.server.iface).unwrap().index, 0, BindMode::Copy).unwrap();
        (umem, socket)
    });
    socket.transmitter.offloads_checksums = true;

    let good: [u8; 16] = bytemuck::cast(OffloadRequest::new(34));
    let requests = [good, [0xff; 16], bytemuck::cast(OffloadRequest::new(60_000)), good];
    let frames = [0, 1, 2, 3].map(|n| Span { offset: n * FRAME_BYTES + 16, len: OFFLOAD_FROM_BYTES });
    for (frame, request) in frames.iter().zip(requests) {
        umem.memory().write(frame.offset - 16, request).unwrap();
    }

    socket.transmitter.submit(&frames);
    let mut completed = Vec::new();
    wait_until("every frame to be completed", || {
        socket.transmitter.kick();
        socket.transmitter.reap(|offset| completed.push(offset));
        (completed.len() == frames.len()).then_some(())
    })
    .unwrap();
    completed.sort_unstable();
    assert_eq!(completed, frames.map(|frame| frame.offset));
}
