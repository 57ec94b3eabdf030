//! `cargo xtask ebpf`: builds the eBPF objects that are committed, so that users need no eBPF toolchain.
//!
//! The same source and compiler give the same bytes, wherever the checkout and the tools lie. That is what lets CI
//! prove that a committed object is what its source says.

mod strip;
mod toolchain;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use self::toolchain::Toolchain;
pub use self::toolchain::{compiler_mismatch, library_source};
use crate::{announce, in_ci, target_dir};

/// An eBPF crate, which is a workspace of its own. Paths start at the top of the checkout.
struct Program {
    folder: &'static str,
    binary: &'static str,
    object: &'static str,
}

const PROGRAMS: &[Program] = &[
    Program { folder: "ebpf", binary: "net64-ebpf", object: "userspace/src/xdp/program.o" },
    Program { folder: "bench/reflector", binary: "net64-reflector", object: "bench/reflector/reflector.o" },
];

const TARGET: &str = "bpfel-unknown-none";

const CODEGEN_FLAGS: &[&str] = &[
    // Maps are described in BTF, the only form that libbpf reads.
    "-Clink-arg=--btf",
    // 32-bit arithmetic and jumps, which Linux has had since 5.1.
    "-Ctarget-cpu=v3",
    // Header fields are then read whole, not byte by byte. The verifier allows that on x86-64 and AArch64.
    "-Clink-arg=--cpu-features=+allows-misaligned-mem-access",
];

/// Builds each object and puts it in its place.
pub fn rebuild() -> Result<()> {
    let sh = crate::shell()?;
    if let Some(mismatch) = compiler_mismatch(&sh)? {
        bail!(mismatch);
    }
    let toolchain = Toolchain::set_up(&sh)?;

    for program in PROGRAMS {
        let built = build(&sh, &toolchain, program)?;
        if is_committed(&sh, program, &built) {
            eprintln!("{} is up to date", program.object);
        } else {
            sh.write_file(program.object, &built)?;
            eprintln!("wrote {} ({} bytes): commit it with its source", program.object, built.len());
        }
    }
    Ok(())
}

/// Fails if an object differs from what its source builds.
pub fn check() -> Result<()> {
    let sh = crate::shell()?;
    if let Some(mismatch) = compiler_mismatch(&sh)? {
        ensure!(!in_ci(), mismatch);
        announce(&format!("SKIPPED the check of the eBPF objects: {mismatch}"));
        return Ok(());
    }

    let toolchain = Toolchain::set_up(&sh)?;
    for program @ Program { folder, object, .. } in PROGRAMS {
        ensure!(
            is_committed(&sh, program, &build(&sh, &toolchain, program)?),
            "{object} does not match its source in {folder}/: run `cargo xtask ebpf` and commit the result"
        );
        eprintln!("{object} matches its source");
    }
    Ok(())
}

/// Runs rustfmt, clippy and rustdoc on each program, for the BPF target. None of them needs the linker.
pub fn lint() -> Result<()> {
    let sh = crate::shell()?;
    let library = toolchain::library_source(&sh)?;
    for program in PROGRAMS {
        let _folder = sh.push_dir(program.folder);
        cmd!(sh, "cargo fmt --all --check").run()?;
        cargo(&sh, &library, "clippy").args(["--", "-D", "warnings"]).run()?;
        cargo(&sh, &library, "doc").arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings").run()?;
    }
    Ok(())
}

fn is_committed(sh: &Shell, program: &Program, built: &[u8]) -> bool {
    sh.read_binary_file(program.object).is_ok_and(|committed| committed == built)
}

fn build(sh: &Shell, toolchain: &Toolchain, program: &Program) -> Result<Vec<u8>> {
    let _folder = sh.push_dir(program.folder);
    let mut flags: Vec<String> = CODEGEN_FLAGS.iter().map(ToString::to_string).collect();
    for (folder, alias) in path_aliases(sh, &toolchain.library)? {
        flags.push(format!("--remap-path-prefix={}={alias}", folder.display()));
    }
    cargo(sh, &toolchain.library, "build")
        .args(["--bin", program.binary])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_TARGET_BPFEL_UNKNOWN_NONE_LINKER", &toolchain.linker)
        .run()?;
    let linked = sh.read_binary_file(target_dir().join("ebpf").join(TARGET).join("release").join(program.binary))?;
    strip::without_mangled_names(&linked).with_context(|| format!("cannot strip {}", program.binary))
}

/// Returns a fixed name for each folder that source comes from, because BTF records the file of every instruction.
///
/// The program's own name is relative, so that the linker finds its lines and the verifier's log can quote them.
fn path_aliases(sh: &Shell, library: &Path) -> Result<Vec<(PathBuf, &'static str)>> {
    let metadata: Value = serde_json::from_str(&cmd!(sh, "cargo metadata --locked --format-version=1").read()?)?;
    let packages = metadata["packages"].as_array().context("`cargo metadata` listed no packages")?;
    let downloads: BTreeSet<&Path> = packages
        .iter()
        .filter(|package| !package["source"].is_null())
        .filter_map(|package| Path::new(package["manifest_path"].as_str()?).ancestors().nth(2))
        .collect();

    let mut aliases = vec![(sh.current_dir().canonicalize()?, "."), (library.to_owned(), "/rust/library")];
    aliases.extend(downloads.into_iter().map(|folder| (folder.to_owned(), "/crates")));
    Ok(aliases)
}

/// Prepares a cargo command for the BPF target, with `core` built from `library`.
fn cargo<'a>(sh: &'a Shell, library: &Path, subcommand: &str) -> Cmd<'a> {
    cmd!(sh, "cargo {subcommand} --release --locked --target {TARGET} -Zbuild-std=core")
        // The target has no prebuilt `core`, and building it is unstable.
        .env("RUSTC_BOOTSTRAP", "1")
        // Cargo's only setting for a library source outside the sysroot.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_INCREMENTAL", "0")
        .env("CARGO_TARGET_DIR", target_dir().join("ebpf"))
        // aya-ebpf would follow the host. The choice affects only tracing programs' registers.
        .env("AYA_BPF_TARGET_ARCH", "x86_64")
}
