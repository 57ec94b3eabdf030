//! `docs/porting.md` shows the code of the example, and every step of it plays the same game.

#[path = "../../../node/examples/porting/game.rs"]
mod game;
#[path = "../../../node/examples/porting/step0.rs"]
mod step0;
#[path = "../../../node/examples/porting/step1.rs"]
mod step1;
#[path = "../../../node/examples/porting/step2.rs"]
mod step2;
#[path = "../../../node/examples/porting/step3.rs"]
mod step3;

use net64_e2e::{Client, Setup, TEST_TIMEOUT, TestRouter, programs, until};
use net64_testbed::wait_until;

use crate::child::{role, spawn_test};

#[test]
#[ignore = "another test starts it as a process"]
fn serve_a_step() {
    let steps = [step0::serve, step1::serve, step2::serve, step3::serve];
    if let Some(step) = role() {
        steps[step.parse::<usize>().unwrap()]().unwrap();
    }
}

fn join(client: &Client) {
    client.0.set_read_timeout(Some(std::time::Duration::from_millis(100))).unwrap();
    let mut cookie = [0; 8];
    wait_until("a challenge", || client.0.send(b"hello").and_then(|_| client.0.recv(&mut cookie)).ok()).unwrap();
    client.0.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    client.send(&cookie);
}

#[test]
fn every_step_plays_the_same_game() {
    if !Setup::Xdp.can_run() {
        return;
    }

    for step in 0..4 {
        let router = TestRouter::start(Setup::Xdp, "");
        let _server = spawn_test(&router, "guide::serve_a_step", &step.to_string());
        router.wait_for("the node", |status| status.nodes.len() == step.min(1));
        let clients = [router.client(), router.client()];
        for client in &clients {
            join(client);
            for _ in 0..3 {
                client.send(b"step");
            }
        }
        for client in &clients {
            until("a snapshot of both", || client.recv() == [3, 3]);
        }
        let status = router.status();
        assert_eq!(status.sessions.accepted, if step == 0 { 0 } else { 2 });
        if step == 0 {
            assert_eq!(status.packets.sent, 0);
            continue;
        }
        until("ten snapshots in a row by XDP", || {
            let before = router.status().packets;
            let after = router.wait_for("ten snapshots", |status| status.packets.sent >= before.sent + 10).packets;
            after.sent_by.socket == before.sent_by.socket
        });
    }
}

#[test]
fn the_guide_shows_that_code() {
    let read = |path: &str| std::fs::read_to_string(programs::checkout().join(path)).unwrap();
    let code = |step| {
        let text = read(&format!("node/examples/porting/step{step}.rs"));
        text[text.find("pub fn serve").unwrap()..].to_owned()
    };

    let guide = read("docs/porting.md");
    let sections: Vec<_> = guide.split("\n## ").skip(1).collect();
    assert!(sections.len() == 4);
    assert!([0, 3].iter().all(|&step| sections[step].contains(&format!("```rust\n{}```", code(step)))));

    for step in [1, 2] {
        let before = code(step - 1);
        let after = code(step);
        let shown = |sign| sections[step].lines().filter_map(move |line| line.strip_prefix(sign));
        assert!(shown('+').eq(after.lines().filter(|line| !before.contains(line))), "step {step}");
        assert!(shown('-').eq(before.lines().filter(|line| !after.contains(line))), "step {step}");
    }
}
