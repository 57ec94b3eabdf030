//! The Debian package that `NET64_DEB` names. Nothing here installs it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use net64_e2e::succeed;
use tempfile::TempDir;

use crate::outside::assert_runs_the_demo;

fn deb() -> PathBuf {
    env::var_os("NET64_DEB").expect("run this through `cargo xtask dist --check deb`").into()
}

/// Unpacks the package into a new folder, with the control files in `DEBIAN`.
fn unpacked() -> TempDir {
    let root = TempDir::new().unwrap();
    succeed(Command::new("dpkg-deb").arg("--raw-extract").arg(deb()).arg(root.path()));
    root
}

#[test]
#[ignore = "it needs the package: cargo xtask dist --check deb"]
fn its_program_runs_the_demo() {
    assert_runs_the_demo(&unpacked().path().join("usr/bin/net64"));
}

#[test]
#[ignore = "it needs the package: cargo xtask dist --check deb"]
fn its_settings_are_valid_and_are_kept_by_an_upgrade() {
    let root = unpacked();
    let mut check = Command::new(root.path().join("usr/bin/net64"));
    succeed(check.args(["config", "--check", "etc/net64/net64.toml"]).current_dir(&root));
    let conffiles = fs::read_to_string(root.path().join("DEBIAN/conffiles")).unwrap();
    assert_eq!(conffiles, "/etc/net64/net64.toml\n/etc/net64/nodes/echo.env\n");
}

#[test]
#[ignore = "it needs the package: cargo xtask dist --check deb"]
fn it_has_manual_pages_completions_and_the_licences_of_what_is_linked() {
    let root = unpacked();
    let run =
        |script: &str| succeed(Command::new("bash").args(["-ec", script]).current_dir(root.path().join("usr/share")));
    assert!(run("man --manpath man net64-router").contains("--iface"));
    assert!(run(". bash-completion/completions/net64; complete -p net64").contains("-F _net64"));
    assert!(run("cat zsh/vendor-completions/_net64").starts_with("#compdef net64"));
    assert!(run("cat fish/vendor_completions.d/net64.fish").contains("complete -c net64"));
    let notices = run("zcat doc/net64/third-party-notices.gz");
    assert!(notices.contains("\naya v"));
    assert!(notices.contains("Permission is hereby granted"));
    assert!(!notices.contains("\ncriterion v"));
}

#[test]
#[ignore = "it needs the package: cargo xtask dist --check deb"]
fn lintian_has_no_error_or_warning() {
    succeed(Command::new("lintian").args(["--allow-root", "--fail-on", "error,warning"]).arg(deb()));
}
