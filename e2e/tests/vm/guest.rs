//! A router on one of the guest's NICs.

pub use net64_e2e::guest::{add_second_link, backend, bare_network, bring_up, network, run, wait_for_link};
use net64_e2e::{Sandbox, TestRouter};
use net64_router::status::Status;
use net64_testbed::wait_until;

use crate::load::Load;

/// Makes a sandbox on the two NICs, which are up and have their addresses.
pub fn sandbox() -> Sandbox {
    Sandbox::new(Some(network()))
}

/// Returns a router's flags for the server's interface, and then `others`.
pub fn flags(sandbox: &Sandbox, others: &str) -> String {
    let limits = "--max-nodes 2 --session-rate 1000000 --idle-timeout off --pending-timeout off";
    format!("--iface {} {limits} {others}", sandbox.server().iface)
}

/// Starts a router on the server's interface, in whichever mode it picks.
pub fn serve(sandbox: Sandbox, others: &str) -> TestRouter {
    let flags = flags(&sandbox, others);
    let router = sandbox.start_router(&flags);
    wait_for_link(router.network.as_ref().unwrap());
    router
}

/// Starts a router on the bare NIC, and fails unless it picks this guest's backend.
pub fn start(flags: &str) -> TestRouter {
    let router = serve(sandbox(), flags);
    assert_backend(&router.status());
    router
}

/// Checks that the router has this guest's backend.
pub fn assert_backend(status: &Status) {
    assert_eq!(status.backend.to_string(), backend(), "{}", status.backend_reason);
}

/// Checks that most packets have gone by XDP, each way. Those that earn and renew leases go through the kernel.
pub fn assert_mostly_by_xdp(status: &Status) {
    for ways in [&status.packets.received_by, &status.packets.sent_by] {
        assert!(ways.xdp > ways.socket, "{status:#?}");
    }
}

/// Returns how many packets the router has received through the kernel, and how many it has sent that way.
pub fn by_socket(status: &Status) -> (u64, u64) {
    (status.packets.received_by.socket, status.packets.sent_by.socket)
}

/// Waits until XDP carries the load. The companion socket serves until the queues are bound and the flow has its
/// leases again.
pub fn assert_serves_by_xdp(router: &TestRouter, load: &Load) {
    let served_by_xdp = || {
        let before = by_socket(&router.status());
        load.assert_served();
        let status = router.status();
        (by_socket(&status) == before).then_some(status)
    };
    let status = wait_until("the load to stay off the companion socket", served_by_xdp).unwrap();
    assert_backend(&status);
}
