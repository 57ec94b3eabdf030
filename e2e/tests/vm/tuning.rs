//! The settings that need a NIC's driver.

use net64_e2e::{TestRouter, drops, run_on};

use crate::guest::{self, assert_mostly_by_xdp};

/// Returns how many packets the kernel has taken from drivers by busy polling.
fn busy_polled(router: &TestRouter) -> u64 {
    let table = router.on_server(|| std::fs::read_to_string("/proc/thread-self/net/netstat")).unwrap();
    let mut lines = table.lines().map(str::split_whitespace);
    let mut counts = lines.next().unwrap().zip(lines.next().unwrap());
    counts.find(|(name, _)| *name == "BusyPollRxPackets").unwrap().1.parse().unwrap()
}

#[test]
fn a_busy_polling_router_takes_packets_from_the_driver_and_still_wakes_from_sleep() {
    for wait in ["spin", "sleep"] {
        let router = guest::start(&format!("--busy-poll --wait {wait}"));
        let settings = "/mnt/class/net/server0";
        let defer = format!("echo 2 > {settings}/napi_defer_hard_irqs; echo 5000000 > {settings}/gro_flush_timeout");
        let with_sysfs = |script: &str| format!("mkdir -p /mnt; mount -t sysfs none /mnt; {script}; umount /mnt");
        run_on(router.server(), &with_sysfs(&defer));
        let _echo = router.echo("--wait sleep");
        let client = router.client();
        client.assert_echoes((0..200).rev());
        run_on(
            router.server(),
            &with_sysfs(&format!("echo 0 > {settings}/napi_defer_hard_irqs; echo 0 > {settings}/gro_flush_timeout")),
        );

        let status = router.status();
        assert_mostly_by_xdp(&status);
        assert_eq!(drops(&status), []);
        assert!(wait == "sleep" || busy_polled(&router) > 0, "every packet came by an interrupt");
    }
}
