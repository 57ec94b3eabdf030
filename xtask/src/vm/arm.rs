//! `cargo xtask arm`: builds for 64-bit Arm, and runs the ring's tests, the engine's and `net64 demo` in an Arm guest.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail};
use xshell::{Cmd, Shell};

use super::debian::{self, Bundle};
use super::initramfs::{self, Initramfs};
use super::kernel::{self, Kernel};
use super::{qemu, unsuitable_host};
use crate::{announce, cross, packages};

const TARGET: &str = "aarch64-unknown-linux-gnu";

/// Static programs need no Arm libraries in the guest. Every Arm server has the atomic instructions of LSE.
const CODEGEN_FLAGS: &str = "-Ctarget-feature=+crt-static,+lse";

const EMULATOR: Bundle = Bundle { name: "qemu-arm-trixie", packages: &["qemu-system-arm"], ..qemu::TOOLS };
const KERNEL: Bundle =
    Bundle { name: "linux-arm-trixie", architecture: "arm64", packages: &["linux-image-arm64"], ..kernel::STABLE };
const SHELL: Bundle =
    Bundle { name: "busybox-arm-trixie", architecture: "arm64", packages: &["busybox-static"], ..qemu::TOOLS };

/// Each program: its name in the guest, the arguments of the cargo command that builds it, and its own.
const PROGRAMS: [(&str, &str, &str); 3] = [
    ("net64", "build --package net64 --bin net64", "demo --duration 1s"),
    ("engine", "test --no-run --package net64-engine --lib", ""),
    // Stepping through a process instruction by instruction takes far too long under emulation.
    ("ring", "test --no-run --package shm-ring --test ring", "--skip every_instruction"),
];

/// Runs clippy on the crates that have code for Arm alone. That needs no linker.
pub fn lint(sh: &Shell) -> Result<()> {
    Ok(cargo(sh, "clippy --package shm-ring --package net64-engine")?.args(["--", "-D", "warnings"]).run()?)
}

pub fn run() -> Result<()> {
    if let Some(reason) = unsuitable_host() {
        bail!(reason);
    }
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::BUILD, packages::VM, packages::ARM])?;
    let kernel = Kernel::find(&debian::unpacked(&sh, &KERNEL)?)?;
    let archive = initramfs(&sh, &kernel)?;

    announce(&format!("Guest arm: Linux {}", kernel.release));
    let initramfs = initramfs::path_of(&archive);
    let passed = qemu::boot_arm(&debian::unpacked(&sh, &EMULATOR)?, &kernel.image, &initramfs)?;
    announce(&format!("ok      arm: the demo ran, and {passed} tests passed"));
    Ok(())
}

fn initramfs(sh: &Shell, kernel: &Kernel) -> Result<File> {
    let mut initramfs = Initramfs::new(&debian::unpacked(sh, &SHELL)?.join("usr/bin/busybox"))?;
    initramfs.add_modules(kernel.modules(sh, &["veth"])?)?;
    let mut commands = Vec::new();
    for (name, build_arguments, arguments) in PROGRAMS {
        let in_guest = format!("/bin/{name}");
        initramfs.add_static_program(&cross::build(cargo(sh, build_arguments)?)?, Path::new(&in_guest))?;
        commands.push([in_guest].into_iter().chain(arguments.split_whitespace().map(String::from)).collect());
    }
    initramfs.finish(&commands)
}

/// Prepares a cargo command for Arm.
///
/// The profile is a quick kind of release, because an unoptimised standard library is too slow under emulation.
fn cargo<'a>(sh: &'a Shell, arguments: &str) -> Result<Cmd<'a>> {
    Ok(cross::cargo(sh, TARGET, arguments)?
        .arg("--release")
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", CODEGEN_FLAGS)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc"))
}
