//! Whether this process can run XDP on a private network, and what tests do if not.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::{env, thread};

use aya::util::KernelVersion;
use net64_userspace::query::probe;

use crate::namespace::Namespace;

/// Tries, once, to make a namespace, open an AF_XDP socket and load an XDP program; the error says which failed.
///
/// The user id would not tell: root in a container can often do none of these.
pub fn check_privileges() -> Result<(), &'static str> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    OUTCOME.get_or_init(try_xdp).as_ref().copied().map_err(String::as_str)
}

/// Whether this process can really make namespaces and use XDP in them.
pub fn has_privileges() -> bool {
    check_privileges().is_ok()
}

/// Returns whether a test has the privileges that it needs in order to do `what`.
///
/// If not, it announces the skip on the real standard error, and appends the same line to the file that
/// `NET64_SKIP_LOG` names.
///
/// # Panics
///
/// Instead of skipping, when `NET64_REQUIRE_PRIVILEGES` is `1`.
pub fn privileged(what: &str) -> bool {
    let Err(reason) = check_privileges() else { return true };
    let test = thread::current().name().unwrap_or("a test").to_owned();
    if env::var_os("NET64_REQUIRE_PRIVILEGES").is_some_and(|value| value == "1") {
        panic!("{test} ({what}) needs privileges, and NET64_REQUIRE_PRIVILEGES=1 forbids skipping it: {reason}");
    }

    let line = format!("SKIPPED {test} ({what}): {reason}\n");
    // libtest captures `eprint!`, but not writes to the handle.
    let _ = io::stderr().write_all(line.as_bytes());
    if let Some(path) = env::var_os("NET64_SKIP_LOG") {
        let log = OpenOptions::new().create(true).append(true).open(&path);
        if let Err(error) = log.and_then(|mut log| log.write_all(line.as_bytes())) {
            panic!("cannot record the skip in {}, which NET64_SKIP_LOG names: {error}", path.display());
        }
    }
    false
}

/// Whether this kernel may be too old to load Net64's program for a process without CAP_PERFMON.
pub fn kernel_needs_perfmon() -> bool {
    KernelVersion::current().is_ok_and(|version| version < KernelVersion::new(6, 12, 5))
}

fn try_xdp() -> Result<(), String> {
    Namespace::new().map_err(|error| error.to_string())?.run(|| {
        probe::xdp_socket().map_err(|error| {
            format!("cannot open an AF_XDP socket, which takes CAP_NET_RAW and CONFIG_XDP_SOCKETS: {error}")
        })?;
        probe::xdp_program().map_err(|error| match error.kind() {
            io::ErrorKind::Unsupported => "this kernel was built without XDP".to_owned(),
            _ => format!("cannot load an XDP program, which takes CAP_BPF and CAP_NET_ADMIN: {error}"),
        })
    })
}
