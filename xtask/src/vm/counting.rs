//! `cargo xtask bench guest`: the benchmark of the full path, in a guest that has true zero-copy and counts instructions.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};
use xshell::Shell;

use super::initramfs::{self, Initramfs};
use super::kernel::{self, Kernel};
use super::{IGB, debian, qemu, unsuitable_host};
use crate::packages;

/// A count repeats, so one round is enough. The user's flags come later, and override these.
const COMMAND: &str = "env NET64_BIN=/bin/net64 /bin/net64-bench-path --in-guest --one-core --rounds=1 --round-ms=100";

/// Runs the benchmark that is built in `programs`.
pub fn run(sh: &Shell, programs: &Path, flags: &[OsString]) -> Result<()> {
    if let Some(reason) = unsuitable_host() {
        bail!(reason);
    }
    packages::ensure(sh, &[packages::VM, packages::PERF])?;
    let tools = debian::unpacked(sh, &qemu::TOOLS)?;
    let kernel = Kernel::find(&debian::unpacked(sh, &kernel::NEWEST)?)?;

    let mut initramfs = Initramfs::new(&tools.join("usr/bin/busybox"))?;
    initramfs.add_modules(kernel.modules(sh, IGB.modules)?)?;
    for name in ["net64", "net64-bench-path"] {
        initramfs.add_program(sh, &programs.join(name), &Path::new("/bin").join(name))?;
    }
    for name in ["sh", "ip", "ethtool", "perf"] {
        let program = packages::find_program(name).with_context(|| format!("cannot find `{name}`"))?;
        initramfs.add_program(sh, &program, &Path::new("/bin").join(name))?;
    }
    // Such a flag names a baseline.
    for program in flags.iter().map(Path::new).filter(|path| path.is_absolute() && path.is_file()) {
        initramfs.add_program(sh, program, program)?;
    }

    let flags = flags.iter().map(|flag| flag.to_string_lossy().into_owned());
    let archive = initramfs.finish(&[COMMAND.split(' ').map(String::from).chain(flags).collect()])?;
    let image = qemu::Image { kernel: &kernel.image, initramfs: &initramfs::path_of(&archive), flags: "", disks: &[] };
    qemu::boot_counting(&tools, &image, &IGB)
}
