//! What `cargo run` tells this program through its environment.

#![allow(unsafe_code)]

use std::env;
use std::path::PathBuf;
use std::sync::LazyLock;

/// The top of the checkout. Cargo's value at run time stays right when checkouts share a target folder.
pub static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut path = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into()));
    path.pop();
    path
});

/// Removes the variables that describe this package, so that the commands of a task do not inherit them.
///
/// The build script of `ring` watches them. A task and a plain cargo command would otherwise each rebuild that crate,
/// and all that depends on it, after the other had run. This must be called before any thread is started.
pub fn forget_package_variables() {
    LazyLock::force(&ROOT);
    assert_eq!(std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count), 1, "another thread is running");
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            // SAFETY: this is the only thread, so nothing else is reading the environment.
            unsafe { env::remove_var(name) };
        }
    }
}
