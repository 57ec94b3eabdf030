//! The system packages that the checks need, and their installation.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// A Debian package, and how to tell that its contents are present on any distribution.
pub struct Package {
    name: &'static str,
    evidence: Evidence,
}

enum Evidence {
    Program(&'static str),
    Library(&'static str),
}

/// Describes a package that is present if this program is.
const fn program(name: &'static str, program: &'static str) -> Package {
    Package { name, evidence: Evidence::Program(program) }
}

/// Describes a package that is present if pkg-config knows this library.
const fn library(name: &'static str, library: &'static str) -> Package {
    Package { name, evidence: Evidence::Library(library) }
}

/// The packages needed to compile libbpf, which the XDP tests use as a second loader.
pub const BUILD: &[Package] = &[
    program("gcc", "cc"),
    program("make", "make"),
    program("pkg-config", "pkg-config"),
    library("libelf-dev", "libelf"),
    library("zlib1g-dev", "zlib"),
];

/// The packages that tests and benchmarks run to build their networks and to watch them.
pub const NETWORK: &[Package] = &[
    program("iproute2", "ip"),
    program("iptables", "iptables-legacy"),
    program("iputils-ping", "ping"),
    program("ethtool", "ethtool"),
    program("nftables", "nft"),
    program("iptables", "iptables-nft"),
    program("strace", "strace"),
];

/// The packages of an XDP program that an operator would run with the router's.
pub const XDP_FILTER: &[Package] = &[program("bpftool", "bpftool"), program("xdp-tools", "xdp-filter")];

/// The stock clients that the adapters are tested with.
pub const CLIENTS: &[Package] = &[library("libenet-dev", "libenet"), program("ngtcp2-client", "gtlsclient")];

/// The unmodified servers that run under `net64 exec`, their clients, and the runtimes of some more.
pub const UNMODIFIED: &[Package] = &[
    program("ddnet-server", "DDNet-Server"),
    program("default-jdk-headless", "javac"),
    program("iperf3", "iperf3"),
    program("mono-mcs", "mcs"),
    program("mono-runtime", "mono"),
    program("musl-tools", "musl-gcc"),
    program("openarena", "openarena"),
    program("openarena-server", "openarena-server"),
    program("python3", "python3"),
    program("sockperf", "sockperf"),
    program("teeworlds", "teeworlds"),
    program("teeworlds-server", "teeworlds-server"),
    program("xvfb", "Xvfb"),
];

/// The packages that the reference world's coordinates are checked against.
pub const GEODESY: &[Package] = &[program("geographiclib-tools", "CartConvert")];

/// The packages needed to compile etcd's client.
pub const PROTOC: &[Package] = &[program("protobuf-compiler", "protoc"), library("libprotobuf-dev", "protobuf")];

/// The packages that a cluster runs on.
pub const CLUSTER: &[Package] =
    &[program("etcd-client", "etcdctl"), program("etcd-server", "etcd"), program("postgresql", "initdb")];

/// The packages that the benchmarks' rivals link with.
pub const RIVALS: &[Package] = &[library("libxdp-dev", "libxdp")];

/// The profiler that attributes a guest's instructions to functions.
pub const PERF: &[Package] = &[program("linux-perf", "perf")];

/// The packages needed to unpack the guests' kernel modules.
pub const VM: &[Package] = &[program("xz-utils", "xz")];

/// The packages needed to link programs for 64-bit Arm.
pub const ARM: &[Package] = &[
    program("gcc-aarch64-linux-gnu", "aarch64-linux-gnu-gcc"),
    program("libc6-dev-arm64-cross", "aarch64-linux-gnu-gcc"),
];

/// The packages needed to link programs for Windows, and to run them.
pub const WINDOWS: &[Package] = &[
    program("gcc-mingw-w64-x86-64-win32", "x86_64-w64-mingw32-gcc"),
    program("wine", "wine"),
    program("wine64", "wine"),
];

/// The packages needed to compile libFuzzer, and the C++ example.
pub const CPP: &[Package] = &[program("g++", "c++")];

/// The packages that the tests watch the router with, as an operator would.
pub const OBSERVERS: &[Package] =
    &[program("prometheus", "prometheus"), program("tmux", "tmux"), program("tshark", "tshark")];

/// The packages that read the units and the manual pages. Debian's `systemd` does not make itself the host's init.
pub const SERVICES: &[Package] = &[program("man-db", "man"), program("systemd", "systemd-analyze")];

/// The packages that the tests make a repository with, for cargo to fetch from.
pub const GIT: &[Package] = &[program("git", "git")];

/// The packages needed to build the Debian package.
pub const DEB: &[Package] =
    &[program("binutils", "strip"), program("dpkg-dev", "dpkg-shlibdeps"), program("xz-utils", "xz")];

/// Debian's checker of packages.
pub const LINTIAN: &[Package] = &[program("lintian", "lintian")];

/// The packages needed to make the disk of a guest that runs Debian.
pub const SYSTEM: &[Package] = &[program("e2fsprogs", "mke2fs"), program("mmdebstrap", "mmdebstrap")];

/// Debian starts a service with each of these packages, at once and at every boot. Tests start their own.
const DAEMONS: &[(&str, &str)] = &[
    ("etcd-server", "etcd"),
    ("openarena-server", "openarena-server"),
    ("postgresql", "postgresql"),
    ("prometheus", "prometheus"),
];

/// The script that Debian asks whether a package may start its service.
const SERVICE_POLICY: &str = "/usr/sbin/policy-rc.d";

/// The linters that do not come with Rust.
pub const LINT: &[Package] = &[program("shellcheck", "shellcheck")];

/// Installs those packages of `groups` that are missing, or says which to install where it cannot.
pub fn ensure(sh: &Shell, groups: &[&[Package]]) -> Result<()> {
    let missing: Vec<&str> = groups
        .iter()
        .flat_map(|group| group.iter())
        .filter(|package| !is_present(sh, &package.evidence))
        .map(|package| package.name)
        .collect();

    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    ensure!(has_program("apt-get"), "install your distribution's equivalents of these Debian packages: {list}");

    let advice = || format!("cannot install packages; as root, run `apt-get install {list}`");
    let sudo = sudo(sh)?;
    let daemons = DAEMONS.iter().filter(|(package, _)| missing.contains(package)).collect::<Vec<_>>();
    // One unreachable source fails the update, yet the others may well have the packages.
    if let Err(error) = cmd!(sh, "env {sudo...} apt-get update -qq").run() {
        eprintln!("warning: {error}");
    }

    // No service may start even for a moment: a game server's would register with public master servers.
    let needs_policy = !Path::new(SERVICE_POLICY).exists();
    if needs_policy {
        cmd!(sh, "env {sudo...} install /dev/stdin {SERVICE_POLICY}").stdin("#!/bin/sh\nexit 101\n").run()?;
    }
    let install = "env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends".split(' ');
    let outcome = cmd!(sh, "env {sudo...} {install...} {missing...}").run();
    if needs_policy {
        cmd!(sh, "env {sudo...} rm {SERVICE_POLICY}").run()?;
    }
    outcome.with_context(advice)?;
    for (_, daemon) in daemons {
        cmd!(sh, "env {sudo...} update-rc.d {daemon} disable").run()?;
    }
    Ok(())
}

/// Returns the word that goes before a command that needs root, if any.
pub fn sudo(sh: &Shell) -> Result<Option<&'static str>> {
    Ok((cmd!(sh, "id -u").read()? != "0").then_some("sudo"))
}

fn is_present(sh: &Shell, evidence: &Evidence) -> bool {
    match evidence {
        Evidence::Program(name) => has_program(name),
        Evidence::Library(name) => cmd!(sh, "pkg-config --exists {name}").quiet().run().is_ok(),
    }
}

pub fn has_program(name: &str) -> bool {
    find_program(name).is_some()
}

/// Looks for a program in `PATH`, and in the folders that Debian leaves out of it: `sbin`, `games`, and PostgreSQL's.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin", "/sbin", "/usr/games"].map(PathBuf::from));
    let postgres =
        std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|it| it.path().join("bin"));
    folders.chain(postgres).map(|folder| folder.join(name)).find(|program| program.is_file())
}
