//! Builds the preload library, which `net64` carries inside it.
//!
//! Stable cargo cannot depend on another crate's shared library, so this runs a second cargo. The library is always
//! optimised, and has a target folder of its own that all of the first cargo's profiles share.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The library's crate and those of ours that it needs, each with its folder in a checkout.
const CRATES: [(&str, &str); 8] = [
    ("net64-abi", "abi"),
    ("net64-attach", "router/attach"),
    ("net64-engine", "router/engine"),
    ("net64-local", "router/local"),
    ("net64-node", "node"),
    ("net64-preload", "preload"),
    ("net64-sockets", "sockets"),
    ("shm-ring", "shm-ring"),
];

/// A panic must not unwind into a C program.
const PROFILE: [&str; 4] = ["lto=true", "codegen-units=1", "panic='abort'", "debug=false"];

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    let target = variable("TARGET");
    let around = Path::new(&variable("CARGO_MANIFEST_DIR")).with_file_name("");
    // OUT_DIR is PROFILE/build/PACKAGE/out.
    let target_folder = out.ancestors().nth(4).unwrap_or(&out).join("preload");

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--release", "--package=net64-preload", "--target", &target]);
    cargo.arg("--target-dir").arg(&target_folder);
    cargo.args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")));
    // These would have clippy check the library, or give it the flags of `net64`.
    for name in ["RUSTC_WORKSPACE_WRAPPER", "CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS"] {
        cargo.env_remove(name);
    }

    if around.join("preload/Cargo.toml").exists() {
        cargo.arg("--locked").arg("--manifest-path").arg(around.join("Cargo.toml"));
        println!("cargo::rerun-if-changed={}", around.join("Cargo.lock").display());
        for (_, folder) in CRATES {
            println!("cargo::rerun-if-changed={}", around.join(folder).join("src").display());
        }
    } else {
        cargo.arg("--manifest-path").arg(write_manifest(&out, &around));
        println!("cargo::rerun-if-changed=build.rs");
    }

    assert!(cargo.status().expect("cannot run cargo").success(), "cannot build the preload library");
    let built = target_folder.join(target).join("release/libnet64_preload.so");
    fs::copy(built, out.join("preload.so")).expect("cargo has not built the preload library where it should");
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// Writes a workspace that depends on the published library, and returns its manifest. Where the library's crates have been
/// unpacked `around` this one, as they are before any is published, it takes those.
fn write_manifest(out: &Path, around: &Path) -> PathBuf {
    let version = variable("CARGO_PKG_VERSION");
    let mut manifest = format!(
        "[workspace]\n[package]\nname = 'carrier'\nedition = '2024'\n[lib]\npath = 'empty.rs'\n\
         [dependencies]\nnet64-preload = '={version}'\n[patch.crates-io]\n"
    );
    for (name, _) in CRATES {
        let unpacked = around.join(format!("{name}-{version}"));
        if unpacked.exists() {
            manifest += &format!("{name}.path = {unpacked:?}\n");
        }
    }
    fs::write(out.join("Cargo.toml"), manifest).expect("cannot write to OUT_DIR");
    out.join("Cargo.toml")
}
