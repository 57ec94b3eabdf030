//! A node meets a router of an earlier release than its SDK.

use bytemuck::{Zeroable, bytes_of};
use net64_abi::control::{Header, MAX_MESSAGE_BYTES, REVISION, Welcome};
use net64_e2e::Sandbox;
use net64_node::Error;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

#[test]
fn a_node_refuses_a_router_of_an_earlier_revision_and_says_to_upgrade_it() {
    let sandbox = Sandbox::new(None);
    let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    net::bind(&listener, &SocketAddrUnix::new(&sandbox.control).unwrap()).unwrap();
    net::listen(&listener, 1).unwrap();
    let router = std::thread::spawn(move || {
        let connection = net::accept_with(&listener, SocketFlags::CLOEXEC).unwrap();
        net::recv(&connection, &mut [0; MAX_MESSAGE_BYTES], RecvFlags::empty()).unwrap();
        let welcome = Welcome { revision: REVISION - 1, ..Zeroable::zeroed() };
        let message = [bytes_of(&Header::new(Header::WELCOME)), bytes_of(&welcome)].concat();
        net::send(&connection, &message, SendFlags::empty()).unwrap();
    });

    let error = sandbox.node().attach().unwrap_err();
    assert!(matches!(error, Error::RouterTooOld { router, node: REVISION, .. } if router == REVISION - 1), "{error}");
    assert!(error.to_string().contains("upgrade the router"), "{error}");
    router.join().unwrap();
}
