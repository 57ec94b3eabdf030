//! Starting a router again when the last one has only just been killed, or has left no room.

use std::mem;

use net64_e2e::{Players, ScriptedNode, Setup, TestRouter, assert_fails_saying, freeze, kill, on_every_backend, until};
use net64_testbed::Process;
use rustix::process::Signal;

use crate::machine::{DEVELOPER, Machine};

on_every_backend!(a_router_starts_in_the_instant_in_which_the_last_is_killed);

fn a_router_starts_in_the_instant_in_which_the_last_is_killed(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    let _node = ScriptedNode::in_pool(&router, router.port);
    let players = Players::join(&router, router.port, 2);

    players.keep_their_sessions_during(|| {
        for flags in ["", "--takeover"] {
            router.process.signal(Signal::KILL);
            let new = router.spawn_router(&setup.flags(flags));
            let _old = mem::replace(&mut router.process, new);
            router.process.wait_for_output("serving").unwrap();
        }

        // However fast the kernel frees a killed router, this one is still there when the next finds the path taken.
        freeze(&router.process);
        let new = router.spawn_router(&setup.flags(""));
        until("the new router to call the old one", || is_polling(&new) || new.exit_status().is_some());
        mem::replace(&mut router.process, new).signal(Signal::KILL);
        router.process.wait_for_output("serving").unwrap();
    });
    assert_eq!(router.status().backend, setup.backend());
}

/// Returns whether a process is waiting in `poll`, as a router does only for an answer until it serves.
fn is_polling(process: &Process) -> bool {
    std::fs::read_to_string(format!("/proc/{}/wchan", process.pid())).is_ok_and(|place| place.contains("poll"))
}

#[test]
fn a_router_starts_again_where_there_is_room_for_only_one_session_file() {
    let Some(machine) = Machine::new() else { return };
    machine.shell("mkdir /run/net64; mount -t tmpfs -o size=8m,mode=755 none /run/net64");
    let router = machine.sudo_router("--idle-timeout off");
    let node = machine.spawn(DEVELOPER, "net64 echo");
    node.wait_for_output("echoing").unwrap();
    machine.assert_echoes_and_shows(&node);
    kill(&router);

    // A router that fails after it has taken the room gives it back.
    assert_fails_saying(&machine.spawn(0, "net64 router --max-sessions 1000000"), &["make room"]);

    let router = machine.sudo_router("--idle-timeout off");
    assert!(router.output().contains("kept 1 nodes and 2 sessions"), "{}", router.output());
    machine.assert_echoes_and_shows(&node);
}
