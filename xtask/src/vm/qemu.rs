//! Booting a guest, and reading the verdict off its console.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::Nic;
use super::debian::Bundle;

/// QEMU with every library that it loads, so that the host's release does not matter, and the guests' shell.
pub const TOOLS: Bundle = Bundle {
    name: "qemu-trixie",
    suite: "trixie",
    architecture: "amd64",
    packages: &["qemu-system-x86", "busybox-static"],
    prefix: "",
};

/// Only a hung guest takes this long: each wait in a test has a shorter limit of its own.
const GUEST_TIMEOUT_SECONDS: &str = "900";
/// The exit code of `timeout` at the limit.
const TIMED_OUT: i32 = 124;

/// The timer check fails when the host is too busy to run the guest for a moment. The costly defences against
/// speculation are off, but not by `mitigations=off`, which would make the verifier more lenient than users' are.
const KERNEL_FLAGS: &str = "console=ttyS0 loglevel=3 oops=panic panic=-1 no_timer_check nopti nospectre_v2 nokaslr";

/// What a guest boots.
pub struct Image<'a> {
    pub kernel: &'a Path,
    pub initramfs: &'a Path,
    /// The kernel's flags, besides those that every guest has.
    pub flags: &'a str,
    /// The guest's disks. What it writes to them is thrown away.
    pub disks: &'a [PathBuf],
}

/// Runs a guest until it ends, showing its console. Returns how many tests passed, unless any did not.
pub fn boot(tools: &Path, image: &Image, nic: &Nic) -> Result<u32> {
    verdict(&run(x86_guest(tools, image, nic))?)
}

/// Runs a guest in which each instruction takes a nanosecond, and the devices take no time. Fails if its program does.
pub fn boot_counting(tools: &Path, image: &Image, nic: &Nic) -> Result<()> {
    let mut command = x86_guest(tools, image, nic);
    // With fast string instructions, a copy would count once for each byte.
    command.args("-smp 1 -m 2G -icount shift=0,sleep=off -cpu max,-erms,-fsrm,-fzrm,-fsrs,-fsrc".split(' '));
    let console = run(command)?;
    ensure!(!console.contains("Kernel panic") && !console.contains("test result: FAILED"), "its program failed");
    Ok(())
}

fn x86_guest(tools: &Path, image: &Image, nic: &Nic) -> Command {
    let mut command = emulator(tools, "qemu-system-x86_64");
    command.args(["-machine", "q35", "-append", &format!("{KERNEL_FLAGS} {}", image.flags)]);
    command.arg("-kernel").arg(image.kernel).arg("-initrd").arg(image.initramfs);

    for disk in image.disks {
        let file = disk.to_string_lossy().replace(',', ",,");
        command.arg("-drive").arg(format!("file={file},format=raw,if=virtio,snapshot=on"));
    }

    // Each of two hubs joins two NICs to each other and to nothing else. The tests know them by these addresses.
    for n in 1..=4 {
        command.arg("-netdev").arg(format!("hubport,id=net{n},hubid={}", (n - 1) / 2));
        command.arg("-device").arg(format!("pcie-root-port,id=slot{n},chassis={n}"));
        let device = format!("{},bus=slot{n},netdev=net{n},mac=02:00:00:00:64:0{n},romfile=", nic.device);
        command.arg("-device").arg(device);
    }
    command
}

/// Runs a 64-bit Arm guest, which has no NIC, as [`boot`] runs others.
pub fn boot_arm(tools: &Path, kernel: &Path, initramfs: &Path) -> Result<u32> {
    let mut command = emulator(tools, "qemu-system-aarch64");
    command.args(["-machine", "virt", "-cpu", "neoverse-n1", "-append", &KERNEL_FLAGS.replace("ttyS0", "ttyAMA0")]);
    command.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
    verdict(&run(command)?)
}

/// Runs QEMU until it ends, and returns its console.
fn run(mut command: Command) -> Result<String> {
    let mut qemu = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let console = show(qemu.stdout.take().expect("it is piped"));
    let status = qemu.wait()?;
    ensure!(status.code() != Some(TIMED_OUT), "it was still running after {GUEST_TIMEOUT_SECONDS} s");
    ensure!(status.success(), "QEMU ended with {status}");
    Ok(console?)
}

/// Prepares QEMU to run on its own libraries and firmware. It ends at the time limit, or when this process does.
fn emulator(tools: &Path, program: &str) -> Command {
    let libraries = tools.join("usr/lib/x86_64-linux-gnu");
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "TERM", "timeout", "--foreground", "--kill-after=10", GUEST_TIMEOUT_SECONDS]);
    command.arg(libraries.join("ld-linux-x86-64.so.2")).arg("--library-path").arg(&libraries);
    command.arg(tools.join("usr/bin").join(program)).env("QEMU_MODULE_DIR", libraries.join("qemu"));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(tools.join(firmware));
    }
    command
        .args("-accel tcg -smp 2 -m 1G -nodefaults -no-user-config -no-reboot -display none -serial stdio".split(' '));
    command
}

/// Copies the console to standard output as it comes, and returns all of it.
fn show(mut console: impl Read) -> io::Result<String> {
    let mut all = Vec::new();
    let mut chunk = [0; 4096];
    let mut out = io::stdout();
    while let length @ 1.. = console.read(&mut chunk)? {
        let start = all.len();
        all.extend(chunk[..length].iter().filter(|&&byte| byte != b'\r'));
        out.write_all(&all[start..])?;
        out.flush()?;
    }
    Ok(String::from_utf8_lossy(&all).into_owned())
}

fn verdict(console: &str) -> Result<u32> {
    ensure!(!console.contains("Kernel panic"), "its kernel panicked");
    let (_, results) = console.split_once("test result: ").context("it ended before its tests did")?;
    let mut total = 0;
    for result in results.split("test result: ") {
        let Some((passed, _)) = result.strip_prefix("ok. ").and_then(|counts| counts.split_once(" passed")) else {
            bail!("{}", result.lines().next().unwrap_or_default().trim_start_matches("FAILED. "));
        };
        total += passed.parse::<u32>()?;
    }
    let last = results.rsplit("test result: ").next().unwrap_or_default();
    ensure!(!last.contains("\nrunning "), "it ended before its last tests did");
    Ok(total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_passes_only_if_its_tests_say_so_and_its_kernel_survives() {
        let passed = "test a ... ok\n\ntest result: ok. 12 passed; 0 failed\n";
        assert_eq!(verdict(passed).unwrap(), 12);
        assert!(verdict("test result: FAILED. 11 passed; 1 failed\n").is_err());
        assert_eq!(verdict(&passed.repeat(2)).unwrap(), 24);
        assert!(verdict(&format!("test result: FAILED. 11 passed; 1 failed\n{passed}")).is_err());
        assert!(verdict(&format!("{passed}\nrunning 3 tests\n")).is_err());
        assert!(verdict("test a ... ok\ntest b ... ").is_err());
        assert!(verdict(&format!("{passed}[ 9.1] Kernel panic - not syncing\n")).is_err());
    }
}
