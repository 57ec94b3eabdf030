//! The router's log.

use net64_e2e::{Sandbox, Setup, TestRouter, programs, succeed};
use serde_json::Value;

use crate::{HOSTILE_NAME, assert_inert};

#[test]
fn json_lines_have_fields_and_even_a_failure_is_one() {
    let router = TestRouter::start(Setup::Socket, "--log-format json");
    drop(router.node().name(HOSTILE_NAME).attach().unwrap());
    router.process.wait_for_output("node_left").unwrap();
    let second = router.spawn_router("--log-format json");
    assert!(!second.wait_for_exit().unwrap().success());

    let log = router.process.output() + &second.output();
    assert_inert(&log);
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let events: Vec<_> = lines.iter().map(|line| line["event"].as_str().unwrap()).collect();
    assert_eq!(events, ["backend", "serving", "node_attached", "node_left", "failed"]);

    let attached = &lines[2];
    assert_eq!(attached["pid"], std::process::id());
    assert_eq!(attached["port"], router.port);
    assert_eq!(attached["level"], "INFO");
    assert_eq!(lines[4]["level"], "ERROR");
    assert_inert(attached["name"].as_str().unwrap());
}

#[test]
fn a_name_is_inert_in_the_log_and_the_status_and_a_kind_of_loss_is_named_once() {
    let router = TestRouter::start(Setup::Socket, "--length 0-1");
    let _node = router.node().name(HOSTILE_NAME).attach().unwrap();
    let client = router.client();
    router.deliver(&client, 500);
    router.process.wait_for_output("as length: the payload's length is outside `--length`").unwrap();

    // By the time that the log names another kind of loss, the router has seen the further drops too.
    router.deliver(&client, 500);
    client.send(&[0; 16_001]);
    router.process.wait_for_output("dropped a packet as too_large").unwrap();
    let log = router.process.output();
    assert_eq!(log.lines().count(), 5, "{log}");
    for text in [log, succeed(&mut router.net64(["status"]))] {
        assert!(text.contains("\\u{1b}[2J"), "{text}");
        assert_inert(&text);
    }
}

#[test]
fn a_node_that_keeps_being_refused_cannot_fill_the_log() {
    let router = TestRouter::start(Setup::Socket, "");
    let mut refusals = 0;
    let log = net64_testbed::wait_until("lines to be left out", || {
        for _ in 0..100 {
            assert!(router.node().port(1).attach().is_err());
        }
        refusals += 100;
        let log = router.process.output();
        log.contains("lines like the next").then_some(log)
    });
    assert!(log.unwrap().matches("refused a node").count() < refusals);
}

#[test]
fn a_reader_that_has_stalled_does_not_hold_the_router_up() {
    let sandbox = Sandbox::new(None);
    let script = r#"mkfifo "$1.log"; exec 3<>"$1.log"; head -c 65536 /dev/zero >&3; exec "$0" router --port "$2" 2>&3"#;
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script, programs::net64()]).arg(&sandbox.control).arg(sandbox.port.to_string());
    command.env("NET64_CONTROL", &sandbox.control);
    let router = TestRouter { process: net64_testbed::Process::spawn(command).unwrap(), sandbox };
    let _node = router.node().draining().attach().unwrap();
    assert_eq!(router.status().nodes[0].state, net64_router::status::NodeState::Draining);
}

#[test]
fn a_higher_level_leaves_the_routine_out() {
    let sandbox = Sandbox::new(None);
    let router = TestRouter { process: sandbox.spawn_router("--log-level warn"), sandbox };
    let _node = router.attach();
    assert!(router.node().port(1).attach().is_err());
    let log = router.process.output();
    assert!(log.contains("refused a node"), "{log}");
    assert!(log.lines().count() == 1, "{log}");
}
