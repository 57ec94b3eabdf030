//! `cargo install`.

use net64_e2e::succeed;
use tempfile::TempDir;

use crate::outside::{GIT_URL, assert_runs_the_demo, cargo};

#[test]
#[ignore = "a release build: cargo xtask dist --check install"]
fn what_cargo_installs_from_a_git_url_runs_the_demo() {
    let home = TempDir::new().unwrap();
    // In a target folder that it had used before, cargo would take the crates of any commit for unchanged.
    succeed(cargo(home.path()).args(["install", "--locked", "--git", &GIT_URL, "net64", "--root", "."]));
    assert_runs_the_demo(&home.path().join("bin/net64"));
}
