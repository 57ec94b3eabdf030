//! Without CAP_PERFMON the verifier is stricter, and each kernel's in its own way.

use std::{fs, thread};

use net64_e2e::assert_fails_saying;
use net64_testbed::kernel_needs_perfmon;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

use crate::guest::{self, assert_backend};

#[test]
fn without_cap_perfmon_a_router_serves_or_on_an_old_kernel_asks_for_it() {
    let kernel_flags = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(!kernel_flags.contains("mitigations=off"), "this verifier is more lenient than users' are");
    // A bounding set is a thread's own, and its children inherit it.
    let restricted = thread::spawn(|| {
        let sandbox = guest::sandbox();
        // CAP_SYS_ADMIN would stand in for it.
        for capability in [CapabilitySet::PERFMON, CapabilitySet::SYS_ADMIN] {
            remove_capability_from_bounding_set(capability).unwrap();
        }
        if kernel_needs_perfmon() {
            return assert_fails_saying(
                &sandbox.spawn_router(&guest::flags(&sandbox, "--backend xdp")),
                &["CAP_PERFMON"],
            );
        }
        let router = guest::serve(sandbox, "--backend xdp");
        let _echo = router.echo("");
        let client = router.client();
        router.assert_echoes_by_xdp(&client);
        assert_backend(&router.status());
    });
    restricted.join().unwrap();
}
