//! The operating system, in the shape that the router and its tools want.

mod background;
mod caller;
mod cores;
mod folders;
mod memory;
mod poll_set;
mod retry;
mod service_manager;

use anyhow::{Context, Result};
pub(crate) use background::{drop_in_background, spawn_unprivileged};
pub(crate) use caller::{Caller, CallerSocket, refuse_descriptors, user_of_process};
pub use cores::{allowed_cores, on_core};
pub(crate) use folders::{make_folder, parent_of};
pub use memory::available_memory;
pub(crate) use poll_set::PollSet;
pub(crate) use retry::retry_while_taken;
use rustix::process::{Resource, Rlimit};
pub(crate) use service_manager::ServiceManager;

/// Draws a value from the kernel's random bytes, which are fit for a secret.
pub(crate) fn random<T: bytemuck::Pod>() -> Result<T> {
    let mut value = T::zeroed();
    rustix::rand::getrandom(bytemuck::bytes_of_mut(&mut value), rustix::rand::GetRandomFlags::empty())
        .context("cannot get random bytes")?;
    Ok(value)
}

/// Lets this process open as many descriptors as its hard limit allows.
pub fn raise_descriptor_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Returns the effective user of this process.
pub(crate) fn current_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Returns the user who ran `sudo` to start this process.
pub fn sudo_user() -> Option<u32> {
    std::env::var("SUDO_UID").ok()?.parse().ok()
}
