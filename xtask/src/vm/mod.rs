//! `cargo xtask vm`: the router on the drivers and kernels that only a guest has.

pub mod arm;
pub mod counting;
pub mod debian;
mod initramfs;
mod kernel;
pub mod qemu;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::PossibleValuesParser;
use serde_json::Value;
use xshell::{Shell, cmd};

use self::debian::Bundle;
use self::initramfs::Initramfs;
use self::kernel::Kernel;
use crate::{announce, in_ci, packages};

/// A kind of network card.
pub struct Nic {
    /// The value of QEMU's `-device`.
    device: &'static str,
    modules: &'static [&'static str],
}

/// A virtio NIC. Its driver offers zero-copy only if it uses the DMA API, hence `iommu_platform`. On a hub it has one
/// queue.
pub const VIRTIO: Nic =
    Nic { device: "virtio-net-pci,disable-legacy=on,iommu_platform=on", modules: &["virtio_pci", "virtio_net"] };
const IGB: Nic = Nic { device: "igb", modules: &["igb"] };

struct Guest {
    name: &'static str,
    kernel: &'static Bundle,
    nic: Nic,
    /// The backend that the router must pick on the bare NIC.
    backend: &'static str,
    /// The tests that this guest leaves out.
    skip: &'static [&'static str],
}

/// Each reset of an igb takes seconds, and a bond's tests make many, so those run on virtio.
const GUESTS: [Guest; 5] = [
    Guest { name: "virtio", kernel: &kernel::NEWEST, nic: VIRTIO, backend: "xdp-zerocopy", skip: &["queues::"] },
    Guest {
        name: "igb",
        kernel: &kernel::NEWEST,
        nic: IGB,
        backend: "xdp-zerocopy",
        skip: &["guests::", "memory::", "_bond_", "double_tagged"],
    },
    Guest {
        name: "virtio-6.12",
        kernel: &kernel::STABLE,
        nic: VIRTIO,
        backend: "xdp-copy",
        skip: &["guests::", "memory::", "queues::", "tuning::"],
    },
    Guest { name: "virtio-6.1", kernel: &kernel::OLDEST, nic: VIRTIO, backend: "xdp-copy", skip: &["queues::"] },
    // This guest runs only what the one above cannot.
    Guest {
        name: "igb-6.1",
        kernel: &kernel::OLDEST,
        nic: IGB,
        backend: "xdp-copy",
        skip: &["guests::", "memory::", "packets::", "privileges::", "recovery::", "stacked::", "tuning::"],
    },
];

/// The modules of the virtual interfaces that tests make.
const VIRTUAL_MODULES: &[&str] = &["8021q", "bonding", "veth"];

/// The modules of the firewall, the tunnels and the cipher that the differential suite uses.
const SCENARIO_MODULES: &[&str] = &["nf_tables", "ip_gre", "xfrm_user", "esp4", "esp6", "ctr", "gcm", "seqiv"];

/// The algorithms that those modules ask for by name, which newer kernels have made part of other modules.
const ALGORITHM_MODULES: &[&str] = &["crc32c_generic", "ghash_generic", "sha512_generic", "drbg"];

/// The programs that the tests run besides `net64`. The guests get the host's own. BusyBox's shell would prefer its own
/// `ip` to the real one.
const HOST_PROGRAMS: &[&str] = &["sh", "ip", "ping", "ethtool", "nft"];

/// The test targets that the guests run.
const TEST_TARGETS: [&str; 2] = ["vm", "differential"];

#[derive(clap::Args, Default)]
pub struct Options {
    /// Boot only this guest; may be repeated
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(GUESTS.map(|guest| guest.name)))]
    guest: Vec<String>,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

/// Runs every guest, or says that this host cannot.
pub fn check() -> Result<()> {
    match unsuitable_host() {
        Some(reason) if !in_ci() => {
            announce(&format!("SKIPPED the tests in guests: {reason}"));
            Ok(())
        }
        _ => run(&Options::default()),
    }
}

pub fn run(options: &Options) -> Result<()> {
    if let Some(reason) = unsuitable_host() {
        bail!(reason);
    }
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::BUILD, packages::NETWORK, packages::VM])?;
    let programs = Programs::build(&sh)?;
    let tools = debian::unpacked(&sh, &qemu::TOOLS)?;

    let mut summary = Vec::new();
    let mut failed = Vec::new();
    let mut total = 0;
    let is_chosen = |guest: &&Guest| options.guest.is_empty() || options.guest.iter().any(|name| name == guest.name);

    for guest in GUESTS.iter().filter(is_chosen) {
        let kernel = Kernel::find(&debian::unpacked(&sh, guest.kernel)?)?;
        let title = format!("{}: Linux {}, {}", guest.name, kernel.release, guest.backend);
        announce(&format!("Guest {title}"));
        let start = Instant::now();

        let mut initramfs = Initramfs::new(&tools.join("usr/bin/busybox"))?;
        let algorithms: Vec<_> = ALGORITHM_MODULES.iter().copied().filter(|name| kernel.has_module(name)).collect();
        let modules = [&algorithms, guest.nic.modules, VIRTUAL_MODULES, SCENARIO_MODULES].concat();
        initramfs.add_modules(kernel.modules(&sh, &modules)?)?;
        programs.add_to(&sh, &mut initramfs)?;
        let archive = initramfs.finish(&test_commands(guest, &options.filters))?;
        let initramfs = initramfs::path_of(&archive);
        let image = qemu::Image { kernel: &kernel.image, initramfs: &initramfs, flags: "", disks: &[] };
        let outcome = qemu::boot(&tools, &image, &guest.nic);

        let seconds = start.elapsed().as_secs();
        match outcome {
            Ok(passed) => {
                total += passed;
                summary.push(format!("ok      {title}: {passed} passed in {seconds} s"));
            }
            Err(error) => {
                failed.push(guest.name);
                summary.push(format!("FAILED  {title}: {error:#}"));
            }
        }
    }

    announce(&summary.join("\n"));
    ensure!(failed.is_empty(), "to try again: cargo xtask vm --guest {}", failed.join(" --guest "));
    ensure!(total > 0, "no test matches {:?}", options.filters);
    Ok(())
}

/// Says why this host cannot run the guests, if it cannot.
pub fn unsuitable_host() -> Option<&'static str> {
    let suits = cfg!(target_arch = "x86_64") && std::fs::exists("/etc/debian_version").unwrap_or(false);
    (!suits).then_some("the guests are made of Debian's packages and this host's programs, so they need x86-64 Debian")
}

/// The names and paths of `net64` and of the test programs.
struct Programs(Vec<(&'static str, PathBuf)>);

impl Programs {
    fn build(sh: &Shell) -> Result<Self> {
        // With `--workspace`, dependencies have the features that `cargo xtask test` has built them with.
        let targets = TEST_TARGETS.map(|name| format!("--test={name}"));
        let messages = cmd!(
            sh,
            "cargo build --locked --workspace --bin net64 {targets...} --message-format json-render-diagnostics"
        )
        .read()?;
        let messages = messages.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
        let executable = |name: &str| {
            let mut built = messages.iter().filter(|message| message["target"]["name"] == name);
            let path = built.find_map(|message| message["executable"].as_str());
            path.map(PathBuf::from).with_context(|| format!("cargo built no program named {name}"))
        };
        let programs = ["net64"].into_iter().chain(TEST_TARGETS).map(|name| Ok((name, executable(name)?)));
        Ok(Self(programs.collect::<Result<_>>()?))
    }

    fn add_to(&self, sh: &Shell, initramfs: &mut Initramfs) -> Result<()> {
        for (name, program) in &self.0 {
            initramfs.add_program(sh, program, &PathBuf::from("/bin").join(name))?;
        }
        for name in HOST_PROGRAMS {
            let program = packages::find_program(name).with_context(|| format!("cannot find `{name}`"))?;
            initramfs.add_program(sh, &program, &PathBuf::from("/bin").join(name))?;
        }
        Ok(())
    }
}

/// Returns the words of each command that the guest runs. Tests share the NICs, so they take turns.
fn test_commands(guest: &Guest, filters: &[String]) -> Vec<Vec<String>> {
    let backend = format!("NET64_GUEST_BACKEND={}", guest.backend);
    let command = |program: &[&str]| {
        let words =
            [&["env", &backend, "NET64_PROGRAMS=/bin"], program, &["--test-threads=1", "--no-capture"]].concat();
        let skips = guest.skip.iter().map(|name| format!("--skip={name}"));
        words.into_iter().map(String::from).chain(skips).chain(filters.iter().cloned()).collect()
    };
    // The scenarios that are meant for guests are the ones that other hosts ignore.
    vec![command(&["/bin/vm"]), command(&["/bin/differential", "--ignored"])]
}
