//! The programs under test.
//!
//! Cargo builds only a package's own programs for its tests. So the first time that a test asks for a program of
//! another package, cargo is run to bring it up to date.
//!
//! If `NET64_PROGRAMS` is set, it names a folder of programs that are built already, and cargo is not run.
//! `cargo xtask` sets it, because its tests may run as root, or in a guest that has no cargo.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::succeed;

/// Returns the path of `net64`.
pub fn net64() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| provide("net64"));
    &PATH
}

/// Returns the path of `net64-cluster`, which has `net64` beside it.
pub fn cluster() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| provide("net64-cluster"));
    net64();
    &PATH
}

/// Returns the path of `net64-world`, which has `net64` beside it.
pub fn world() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| provide("net64-world"));
    net64();
    &PATH
}

/// Returns the path of `net64-arena`.
pub fn arena() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| provide("net64-arena"));
    &PATH
}

/// Returns the path of the program behind a [`ScriptedNode`](crate::ScriptedNode), which cargo builds with the tests.
pub fn scripted_node() -> PathBuf {
    profile_folder().join("net64-scripted-node")
}

/// Returns the path of a node that attacks its router on command, which cargo builds with the tests.
pub fn hostile_node() -> PathBuf {
    profile_folder().join("net64-hostile-node")
}

/// Returns a command for the cargo that built the tests, in the top folder of the checkout.
///
/// The command lacks the variables that cargo sets for a test. Some build scripts watch those, and would run again.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(checkout());
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_BIN_", "OUT_DIR"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Returns the top folder of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn provide(program: &str) -> String {
    let folder = match env::var_os("NET64_PROGRAMS") {
        Some(folder) => PathBuf::from(folder),
        None => build(program),
    };
    let path = folder.join(program);
    assert!(path.exists(), "{} is missing: build it, or unset NET64_PROGRAMS", path.display());
    path.into_os_string().into_string().expect("the path of a program is UTF-8")
}

/// Builds a program with the running test's profile and target folder, and returns the folder that it is in.
fn build(program: &str) -> PathBuf {
    let folder = profile_folder();
    let mut cargo = cargo();
    // `cargo test --workspace` gives each crate the features that any dev-dependency asks for. Naming an example has
    // `cargo build` do the same, so that the two share what they compile.
    cargo.args(["build", "--workspace", "--bin", program, "--example", "echo"]);
    cargo.arg("--target-dir").arg(folder.parent().unwrap());
    if !folder.ends_with("debug") {
        cargo.arg("--profile").arg(folder.file_name().unwrap());
    }
    succeed(&mut cargo);
    folder
}

/// Returns a folder such as `target/debug`. The running test is in `deps` beneath it.
fn profile_folder() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}
