//! Programs from crates.io that tasks run. Each is pinned to a version, and installed once in the cache folder.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cache_dir;

/// A crate with a program of the same name.
pub struct CargoTool {
    name: &'static str,
    version: &'static str,
    /// More flags for `cargo install`.
    flags: &'static [&'static str],
}

/// Without its default features, cargo-deb compiles no liblzma, and has `xz` compress the package.
pub const CARGO_DEB: CargoTool = CargoTool { name: "cargo-deb", version: "3.8.0", flags: &["--no-default-features"] };

pub const CARGO_FUZZ: CargoTool = CargoTool { name: "cargo-fuzz", version: "0.13.2", flags: &[] };

impl CargoTool {
    /// Returns the path of the program, and installs it if the cache does not have it.
    pub fn install(&self, sh: &Shell) -> Result<PathBuf> {
        let Self { name, version, flags } = *self;
        let root = cache_dir()?.join(format!("{name}-{version}"));
        let program = root.join("bin").join(name);
        if !program.exists() {
            // These tools mostly wait for other programs, so optimising them would take longer than it saves.
            cmd!(sh, "cargo install --locked --debug --root {root} {name}@{version} {flags...}")
                .env("CARGO_PROFILE_DEV_DEBUG", "false")
                .env_remove("CARGO_TARGET_DIR")
                .run()?;
        }
        Ok(program)
    }
}
