//! The memory that the engine's tables, its rings and the XDP program's guard take, as the kernel counts it. The frames are left out.

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use crate::stand_ins::{Clients, Family, Host, MAX_SESSIONS, Router};

/// Prints and judges the memory in use. It must run first, while the allocator has no freed memory to use again.
pub fn report(targets: &mut Targets) -> Result<()> {
    let clients = Clients::new(MAX_SESSIONS as usize, Family::V4, 64)?;
    let before = resident_bytes()?;
    let host = Host::new()?;
    let (mut router, mut node) = Router::with_node(&host, clients)?;
    let idle = resident_bytes()? - before;
    router.connect_all(|_| node.accept())?;
    let full = resident_bytes()? - before;

    let idle_megabytes = Summary::of([idle / 1e6]);
    let full_megabytes = Summary::of([full / 1e6]);
    let session_bytes = Summary::of([full / f64::from(MAX_SESSIONS)]);
    let rows = [
        vec!["no session".to_owned(), idle_megabytes.to_string()],
        vec![format!("{MAX_SESSIONS} sessions"), full_megabytes.to_string()],
    ];
    print_table(&["one loop and one node", "MB"], &rows);
    targets.judge("MB of tables and rings at the start", &idle_megabytes, Bound::AtMost(14.0));
    targets.judge("bytes a session, all told, with the table full", &session_bytes, Bound::AtMost(256.0));
    Ok(())
}

/// The resident bytes of all that this process has mapped, but for frames and the files that it runs from.
fn resident_bytes() -> Result<f64> {
    let maps = std::fs::read_to_string("/proc/self/smaps").context("cannot read /proc/self/smaps")?;
    let mut is_counted = false;
    let mut kibibytes = 0.0;
    for line in maps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", size, _] if is_counted => kibibytes += size.parse::<f64>()?,
            [name, ..] if name.ends_with(':') => {}
            [_, _, _, _, _, path, ..] if path.starts_with('/') => {
                is_counted = path.starts_with("/memfd:") && !path.ends_with("-receive") && !path.ends_with("-send");
            }
            _ => is_counted = true,
        }
    }
    Ok(kibibytes * 1024.0)
}
