//! An isolated user tries to keep the router's memory, by holding on to what each of its nodes was given.

use net64_e2e::{Setup, assert_fails_saying, until};
use net64_router::status::NodeState;
use rustix::process::Signal;

use super::{ALICE, Host, MALLORY};

const REFUSAL: &str = "still holds the memory of";

/// Starts a router at which the hostile user may have two nodes, and so may hold the memory of four earlier ones.
fn start() -> Option<Host> {
    Host::start(Setup::Socket, &format!("--confine {MALLORY}:max-nodes=2"))
}

/// Returns whether the hostile user may attach a node.
fn may_attach(host: &Host) -> bool {
    let echo = host.spawn_echo(MALLORY, "");
    until("an answer", || ["echoing", REFUSAL].iter().any(|answer| echo.output().contains(answer)));
    !echo.output().contains(REFUSAL)
}

/// Has a node hoard until it is refused, and returns its host once that node has ended.
fn hoard(how: &str) -> Option<Host> {
    let host = start()?;
    let hostile = host.hostile(MALLORY, host.ports[0]);
    let answer = hostile.ask(&format!("hoard {how}"));
    assert!(answer.starts_with("5: ") && answer.contains(REFUSAL), "{answer}");

    let _echo = host.echo(ALICE, "");
    host.router.client().assert_echo(10);
    Some(host)
}

#[test]
fn a_user_who_lets_go_may_attach_again_and_again() {
    let Some(host) = start() else { return };
    assert_eq!(host.hostile(MALLORY, host.ports[0]).ask("hoard nothing"), "never refused");
}

#[test]
fn pages_in_a_pipe_count_until_the_pipe_is_closed() {
    let Some(host) = hoard("pipe") else { return };
    until("the memory to be freed", || may_attach(&host));
}

#[test]
fn a_file_counts_until_its_last_path_descriptor_is_closed() {
    let Some(host) = hoard("path") else { return };
    until("the memory to be freed", || may_attach(&host));
}

#[test]
fn pages_that_were_removed_from_their_file_count_until_a_reload() {
    let Some(mut host) = hoard("removed") else { return };
    host.router.take_over(&host.flags);
    assert!(!may_attach(&host));
    host.router.process.signal(Signal::HUP);
    until("the reload", || may_attach(&host));
}

#[test]
fn welcomes_that_lie_unread_count_too() {
    let Some(host) = start() else { return };
    let hostile = host.hostile(MALLORY, host.ports[0]);
    for _ in 0..5 {
        assert_eq!(hostile.ask("ignore"), "done");
        host.router.wait_for("that node to leave", |status| status.nodes.len() + status.nodes_leaving == 1);
    }
    assert_fails_saying(&host.spawn_echo(MALLORY, ""), &[REFUSAL]);
}

#[test]
fn a_node_that_keeps_each_routers_memory_is_refused_by_a_later_one() {
    let Some(mut host) =
        Host::start(Setup::Socket, &format!("--confine {MALLORY}:max-nodes=1 --confine {ALICE}:max-nodes=1"))
    else {
        return;
    };
    let hostile = host.hostile(MALLORY, host.ports[0]);
    let honest = host.echo(ALICE, "");
    for _ in 0..3 {
        assert_eq!(hostile.ask("keep"), "done");
        host.router.take_over(&host.flags);
    }
    host.router.process.wait_for_output(REFUSAL).unwrap();
    assert!(host.node(&hostile.process).is_none());
    assert_eq!(host.node(&honest).unwrap().state, NodeState::Serving);
}
