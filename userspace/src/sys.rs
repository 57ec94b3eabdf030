//! The calls that rustix lacks, and small helpers for talking to the kernel.

#![allow(unsafe_code)]

pub use net64_sockets::sys::{attach_filter, enlarge_buffers, set_option};

/// Gives freed memory back to the kernel, where the allocator would keep it.
pub fn return_free_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` may be called at any time from any thread, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Converts a string from the kernel, which ends at its first NUL or else with `bytes`.
pub fn text_up_to_nul(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}
