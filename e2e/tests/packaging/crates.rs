//! The archives that would go to a registry.

use std::fs;
use std::path::Path;
use std::process::Command;

use net64_e2e::{programs, succeed};
use serde_json::Value;
use tempfile::TempDir;

use crate::outside::cargo;

/// Runs `cargo package` on every crate that may be published, and returns their names.
fn package(target: &Path, flags: &[&str]) -> Vec<String> {
    let metadata = succeed(cargo(programs::checkout()).args(["metadata", "--no-deps", "--format-version", "1"]));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let published = metadata["packages"].as_array().unwrap().iter().filter(|package| package["publish"].is_null());
    let names: Vec<_> = published.map(|package| package["name"].as_str().unwrap().to_owned()).collect();
    let mut command = cargo(programs::checkout());
    command.args(["package", "--locked", "--allow-dirty", "--target-dir"]).arg(target).args(flags);
    succeed(command.args(names.iter().map(|name| format!("--package={name}"))));
    names
}

#[test]
fn every_published_crate_packages_with_both_licences() {
    let target = TempDir::new().unwrap();
    let names = package(target.path(), &["--no-verify"]);
    for name in ["net64", "net64-attach", "net64-node", "net64-testkit", "shm-ring"] {
        assert!(names.contains(&name.to_owned()), "{name} is not among {names:?}");
    }

    for name in names {
        let stem = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
            let mut tar = Command::new("tar");
            tar.current_dir(&target).args(["-xOf", &format!("package/{stem}.crate"), &format!("{stem}/{licence}")]);
            assert!(
                succeed(&mut tar) == fs::read_to_string(programs::checkout().join(licence)).unwrap(),
                "{name}: {licence}"
            );
        }
    }
}

#[test]
#[ignore = "it compiles every crate again: cargo xtask dist --check crates"]
fn every_published_crate_builds_from_its_archive() {
    // Always a new folder: cargo would take a crate that it has built before, at the same version, for unchanged.
    let target = TempDir::new().unwrap();
    package(target.path(), &[]);
    assert!(target.path().join("debug/net64").is_file());
}
