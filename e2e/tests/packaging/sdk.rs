//! A new user's first crate.

use std::fs;
use std::process::Command;

use net64_e2e::{Setup, TestRouter, programs, succeed};
use net64_testbed::Process;
use tempfile::TempDir;

use crate::outside::{GIT_URL, cargo, kept_folder};

#[test]
fn a_new_crate_builds_the_readmes_node_from_a_git_url_and_serves() {
    let readme = fs::read_to_string(programs::checkout().join("README.md")).unwrap();
    let source = readme.split("```").find_map(|block| block.strip_prefix("rust\n")).expect("the README has no Rust");
    let folder = TempDir::new().unwrap();
    let cargo =
        |arguments: &[&str]| succeed(cargo(folder.path()).args(arguments).env("CARGO_TARGET_DIR", kept_folder("sdk")));

    cargo(&["init", "--name", "game", "--vcs", "none"]);
    fs::write(folder.path().join("src/main.rs"), source).unwrap();
    // Other people's crates stay at the versions that the rest of the tests use.
    fs::copy(programs::checkout().join("Cargo.lock"), folder.path().join("Cargo.lock")).unwrap();
    cargo(&["add", "--git", &GIT_URL, "net64-node"]);
    cargo(&["build"]);

    // The node names port 7777, which only a private network is sure to have free.
    if Setup::Xdp.can_run() {
        let router = TestRouter::start(Setup::Xdp, "");
        let mut game = Command::new(kept_folder("sdk").join("debug/game"));
        game.current_dir(&folder).env("NET64_CONTROL", &router.control);
        let _game = Process::spawn(game).unwrap();
        router.wait_for("the node to attach", |status| status.nodes.len() == 1);
        let client = router.client();
        client.send(b"hello");
        client.send(&net64_node::answer_challenge(&client.recv()).unwrap());
        router.assert_echoes_by_xdp(&client);
        assert_eq!(router.status().sessions.accepted, 1);
    }
}
