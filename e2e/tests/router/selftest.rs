//! `net64 selftest`, between the two hosts of a test network.

use net64_e2e::{Sandbox, Setup, assert_fails_saying, run_on, succeed};
use net64_testbed::Process;

#[test]
fn the_report_compares_with_a_socket_names_no_address_and_leaves_the_host_as_it_was() {
    if !Setup::Xdp.can_run() {
        return;
    }
    let sandbox = Sandbox::new(Setup::Xdp.network());
    let state = || run_on(sandbox.server(), "ip -details link show server0; ethtool -k server0; ss -Hlnut");
    let before = state();
    let flags = "selftest --iface server0 --yes --rate 1000 --duration 500ms";
    let tested = Process::spawn(sandbox.net64(flags.split(' '))).unwrap();
    tested.wait_for_output("net64 selftest --send-to 192.0.2.1:7777").unwrap();
    succeed(sandbox.client_command(sandbox.shared_net64()).args(["selftest", "--send-to", "192.0.2.1:7777"]));
    assert!(tested.wait_for_exit().unwrap().success(), "{}", tested.output());

    let output = tested.output();
    let report = &output[output.find("\nnet64     ").unwrap()..];
    assert!(report.contains("device    veth") && report.contains("backend   xdp-copy"), "{report}");
    assert!(!["192.0.2", "2001:db8", "02:00:"].iter().any(|address| report.contains(address)), "{report}");
    for trial in ["socket", "net64", "takeover"] {
        let line = report.lines().rfind(|line| line.starts_with(&format!("{trial} "))).unwrap();
        let [_sent, echoed, _lost, damaged] = [1, 2, 3, 4].map(|at| line.split_whitespace().nth(at).unwrap());
        assert!(echoed.parse::<u32>().unwrap() > 0 && damaged == "0", "{report}");
    }
    assert_eq!(state(), before);
}

#[test]
fn nothing_is_attached_without_consent() {
    if Setup::Xdp.can_run() {
        let sandbox = Sandbox::new(Setup::Xdp.network());
        let tested = Process::spawn(sandbox.net64(["selftest", "--iface", "server0"])).unwrap();
        assert_fails_saying(&tested, &["link down", "--yes"]);
    }
}
