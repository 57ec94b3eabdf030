//! The router under a service manager.

use std::os::unix::net::UnixDatagram;

use net64_e2e::{Sandbox, Setup, TEST_TIMEOUT, TestRouter, on_every_backend, programs, succeed};
use net64_testbed::Process;
use rustix::process::Signal;

on_every_backend!(sigusr2_leaves_the_sessions_to_the_next_router);

#[test]
fn it_reports_readiness_signs_of_life_reloads_and_its_end() {
    let sandbox = Sandbox::new(None);
    let path = sandbox.path("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();

    let next = || {
        let mut bytes = [0; 256];
        let len = manager.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..len]).lines().next().unwrap().to_owned()
    };
    let next_change = || std::iter::repeat_with(next).find(|message| message != "WATCHDOG=1").unwrap();

    let mut command = sandbox.server_command("sh");
    command.args(["-c", "WATCHDOG_PID=$$ exec \"$@\"", "sh", programs::net64()]);
    command.args(["router", "--port", &sandbox.port.to_string()]);
    command.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "60000");
    let router = Process::spawn(command).unwrap();
    assert_eq!(next(), "READY=1");

    succeed(&mut sandbox.net64(["status"]));
    assert_eq!([next(), next(), next()], ["WATCHDOG=1"; 3]);
    router.signal(Signal::HUP);
    assert_eq!([next_change(), next_change()], ["RELOADING=1", "READY=1"]);
    router.signal(Signal::TERM);
    assert_eq!(next_change(), "STOPPING=1");
    assert!(router.wait_for_exit().unwrap().success());
}

fn sigusr2_leaves_the_sessions_to_the_next_router(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let _echo = router.echo("");
    let client = router.client();
    client.assert_echo(10);
    router.process.signal(Signal::USR2);
    assert!(router.process.wait_for_exit().unwrap().success());
    router.crash_and_restart(&setup.flags(""));
    client.assert_echo(20);
    let sessions = router.status().sessions;
    assert_eq!(sessions.accepted, 1);
    assert_eq!(sessions.opened, 0);
}
