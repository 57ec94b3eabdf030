//! Has the kernel run a loaded program on one frame, with `BPF_PROG_TEST_RUN`.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libbpf_rs::libbpf_sys::{XDP_DROP, XDP_PASS, XDP_REDIRECT, bpf_prog_test_run_opts, bpf_test_run_opts, xdp_md};
use net64_testbed::Namespace;
use rustix::net::sockopt::set_xdp_rx_ring_size;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

pub const PRIVILEGES: &str = "to load an XDP program and open AF_XDP sockets";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Drop,
    Pass,
    Redirect,
}

/// Opens an AF_XDP socket in a namespace of its own, with the receive ring that a map demands. It is not bound, so the
/// program redirects to it but nothing arrives.
pub fn xdp_socket() -> OwnedFd {
    let open = || socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None);
    let socket = Namespace::new().unwrap().run(open).unwrap();
    set_xdp_rx_ring_size(&socket, 1).unwrap();
    socket
}

/// Returns the program's verdict on a frame from queue 0.
pub fn verdict(program: impl AsFd, frame: &[u8]) -> Verdict {
    verdict_on_queue(program, frame, 0, 0)
}

/// Returns the program's verdict on a frame from a queue of an interface in this thread's namespace. Fails if the frame
/// was changed.
pub fn verdict_on_queue(program: impl AsFd, frame: &[u8], ifindex: u32, queue: u32) -> Verdict {
    let context =
        xdp_md { data_end: frame.len() as u32, ingress_ifindex: ifindex, rx_queue_index: queue, ..Default::default() };
    let mut output = vec![0_u8; frame.len() + 256];
    let mut options = bpf_test_run_opts {
        sz: size_of::<bpf_test_run_opts>() as _,
        data_in: frame.as_ptr().cast(),
        data_size_in: frame.len() as u32,
        data_out: output.as_mut_ptr().cast(),
        data_size_out: output.len() as u32,
        ctx_in: (&raw const context).cast(),
        ctx_size_in: size_of_val(&context) as u32,
        ..Default::default()
    };
    // SAFETY: each pointer in the options is to a live buffer of the size given beside it.
    let status = unsafe { bpf_prog_test_run_opts(program.as_fd().as_raw_fd(), &mut options) };
    assert_eq!(status, 0, "the test run failed: {}", io::Error::from_raw_os_error(-status));
    assert_eq!(&output[..options.data_size_out as usize], frame, "the program changed the frame");
    match options.retval {
        XDP_DROP => Verdict::Drop,
        XDP_PASS => Verdict::Pass,
        XDP_REDIRECT => Verdict::Redirect,
        other => panic!("the program returned {other} for {frame:02x?}"),
    }
}
