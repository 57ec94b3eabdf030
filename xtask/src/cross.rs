//! Building for other processors and systems.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::ebpf;

/// Prepares a cargo command for `target`. It builds the standard library too, so that rustup need not have that target.
pub fn cargo<'a>(sh: &'a Shell, target: &str, arguments: &str) -> Result<Cmd<'a>> {
    let arguments = arguments.split(' ');
    Ok(cmd!(sh, "cargo {arguments...} --locked --target {target} -Zbuild-std")
        .env("CARGO_TARGET_DIR", target_dir())
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::library_source(sh)?))
}

/// Where those builds go. It is apart, because `RUSTC_BOOTSTRAP` has cargo run some build scripts again.
pub fn target_dir() -> PathBuf {
    crate::target_dir().join("cross")
}

/// Runs a cargo command that builds programs, and returns the path of the last.
pub fn build(cargo: Cmd<'_>) -> Result<PathBuf> {
    let missing = format!("`{cargo}` built no program");
    let messages = cargo.args(["--message-format", "json-render-diagnostics"]).read()?;
    let executable = |line| Some(PathBuf::from(serde_json::from_str::<Value>(line).ok()?["executable"].as_str()?));
    messages.lines().rev().find_map(executable).context(missing)
}
