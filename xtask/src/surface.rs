//! `cargo xtask surface`: compares the public crates' Rust items with their snapshots.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::{announce, ebpf, in_ci, packages, target_dir};

const PUBLIC_CRATES: [&str; 7] =
    ["shm-ring", "net64-node", "net64-tokio", "net64-testkit", "net64-quinn", "net64-renet", "net64-enet"];

/// A wrapper that lets rustdoc write JSON, which is unstable. Allowing that for cargo as a whole would rebuild every
/// crate whose build script looks.
const RUSTDOC: &str = "#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc \"$@\"\n";

/// The auto traits that come and go with the compiler, and that no program on stable Rust can name.
const UNSTABLE_TRAITS: [&str; 3] = ["::Freeze for", "::UnsafeUnpin for", "::StructuralPartialEq for"];

pub fn run() -> Result<()> {
    let sh = crate::shell()?;
    if let Some(mismatch) = ebpf::compiler_mismatch(&sh)? {
        ensure!(!in_ci(), mismatch);
        announce(&format!("SKIPPED the check of the public Rust items: {mismatch}"));
        return Ok(());
    }

    // Without cargo's variables, that crate looks for the snapshots in the checkout that it was compiled from.
    ensure!(
        net64_surface::checkout() == crate::root(),
        "another checkout shares this target folder: run `cargo clean --package net64-surface`, and try again"
    );
    packages::ensure(&sh, &[packages::BUILD, packages::CPP, packages::PROTOC])?;
    let rustdoc = target_dir().join("rustdoc-json");
    sh.write_file(&rustdoc, RUSTDOC)?;
    fs::set_permissions(&rustdoc, fs::Permissions::from_mode(0o755))?;

    // With fewer packages their dependencies would have other features, and be checked all over again.
    cmd!(sh, "cargo doc --locked --workspace --no-deps --lib")
        .env("RUSTDOC", rustdoc)
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .run()?;

    for name in PUBLIC_CRATES {
        let json = target_dir().join(format!("doc/{}.json", name.replace('-', "_")));
        let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
        let items = api.items().map(|item| without_modules(&item.to_string()));
        // That a type lacks an auto trait is no promise.
        let promised = |item: &String| !item.contains(" !") && !UNSTABLE_TRAITS.iter().any(|it| item.contains(it));
        net64_surface::compare(name, items.filter(promised))?;
    }
    Ok(())
}

/// Turns `net64_node::builder::Builder` into `net64_node::Builder`. Those modules are private, or the standard
/// library's to move.
fn without_modules(item: &str) -> String {
    let shorten = |word: &str| {
        let (Some((krate, _)), Some(name)) = (word.split_once("::"), word.find(char::is_uppercase)) else {
            return word.to_owned();
        };
        match krate {
            _ if name <= krate.len() || krate.is_empty() => word.to_owned(),
            "core" | "alloc" | "std" if word.contains("::io::") => format!("std::io::{}", &word[name..]),
            "core" | "alloc" => format!("std::{}", &word[name..]),
            _ => format!("{krate}::{}", &word[name..]),
        }
    };
    item.split_inclusive(|it: char| !it.is_alphanumeric() && it != '_' && it != ':').map(shorten).collect()
}
