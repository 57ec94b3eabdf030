//! Finds or installs the tools that build eBPF, in a cache folder that all checkouts share.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::cache_dir;
use crate::packages::has_program;

/// The compiler of the committed objects. The linker's version and feature must suit its LLVM.
const RUST_VERSION: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
const LINKER_FEATURE: &str = "llvm-22";

/// Without a route to its server, rustup waits instead of failing.
const RUSTUP_TIMEOUT_SECONDS: &str = "180";

/// Where the standard library's source lies beneath a sysroot or a conda prefix.
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub struct Toolchain {
    pub library: PathBuf,
    pub linker: PathBuf,
}

impl Toolchain {
    pub fn set_up(sh: &Shell) -> Result<Self> {
        Ok(Self { library: library_source(sh)?, linker: linker(sh)? })
    }
}

/// Says what is wrong, if the local compiler would not reproduce the committed objects.
pub fn compiler_mismatch(sh: &Shell) -> Result<Option<String>> {
    let local = rust_version(sh)?;
    Ok((local != RUST_VERSION).then(|| {
        format!(
            "the eBPF objects and the snapshots are pinned to Rust {RUST_VERSION} and this is {local}: run \
             `rustup toolchain install {RUST_VERSION}`, then `cargo +{RUST_VERSION} xtask ...`"
        )
    }))
}

/// Finds or installs the source of the local compiler's standard library.
pub fn library_source(sh: &Shell) -> Result<PathBuf> {
    let in_sysroot = sysroot(sh)?.join(LIBRARY);
    if in_sysroot.join("Cargo.lock").is_file() {
        return Ok(in_sysroot);
    }

    let version = rust_version(sh)?;
    let prefix = cache_dir()?.join("rust-src");
    if find_file(sh, &prefix.join("conda-meta"), &format!("rust-src-{version}-")).is_some() {
        return Ok(prefix.join(LIBRARY));
    }

    if has_program("micromamba") {
        sh.remove_path(&prefix)?;
        match cmd!(sh, "micromamba create -y -q -p {prefix} -c conda-forge --no-deps rust-src={version}").run() {
            Ok(()) => return Ok(prefix.join(LIBRARY)),
            Err(error) => eprintln!("warning: {error}"),
        }
    }

    cmd!(sh, "timeout --foreground {RUSTUP_TIMEOUT_SECONDS} rustup component add rust-src").run().with_context(
        || {
            format!(
                "cannot get the source of Rust's library, which eBPF builds need: install the rust-src component for \
             Rust {version}, or put micromamba on PATH"
            )
        },
    )?;
    Ok(in_sysroot)
}

/// Finds or installs bpf-linker, built against the compiler's own LLVM so that it can read the compiler's bitcode.
fn linker(sh: &Shell) -> Result<PathBuf> {
    let root = cache_dir()?.join("bpf-linker");
    let linker = root.join("bin/bpf-linker");
    let works = || {
        let version = cmd!(sh, "{linker} --version").ignore_stderr().read();
        version.is_ok_and(|text| text.split_whitespace().any(|word| word == LINKER_VERSION))
    };

    if !works() {
        eprintln!("building bpf-linker into {}; this happens once", root.display());
        cmd!(sh, "cargo install --locked --force bpf-linker@{LINKER_VERSION} --root {root}")
            .args(["--no-default-features", "--features", LINKER_FEATURE])
            .env("LLVM_PREFIX", llvm_prefix(sh)?)
            .run()?;
        ensure!(works(), "{} was built but does not run: try it with --version to see why", linker.display());
    }
    Ok(linker)
}

/// Lays out the compiler's LLVM as an installation: under the name to link with, and the name to load.
fn llvm_prefix(sh: &Shell) -> Result<PathBuf> {
    let llvm = find_file(sh, &sysroot(sh)?.join("lib"), "libLLVM.so.")
        .context("this Rust toolchain has no libLLVM of its own to build bpf-linker with: use one from rustup")?;
    let prefix = cache_dir()?.join("llvm");
    sh.remove_path(&prefix)?;
    let lib = sh.create_dir(prefix.join("lib"))?;
    for name in ["libLLVM.so".as_ref(), llvm.file_name().unwrap_or_default()] {
        symlink(&llvm, lib.join(name)).with_context(|| format!("cannot make a link in {}", lib.display()))?;
    }
    Ok(prefix)
}

fn find_file(sh: &Shell, folder: &Path, name_prefix: &str) -> Option<PathBuf> {
    let matches = |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(name_prefix));
    sh.read_dir(folder).ok()?.into_iter().find(matches)
}

fn rust_version(sh: &Shell) -> Result<String> {
    let text = cmd!(sh, "rustc --version").read()?;
    Ok(text.split_whitespace().nth(1).context("`rustc --version` printed no version")?.to_owned())
}

fn sysroot(sh: &Shell) -> Result<PathBuf> {
    Ok(cmd!(sh, "rustc --print sysroot").read()?.into())
}
