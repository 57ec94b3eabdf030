//! The memory that the engine's tables and rings take, as the kernel counts it. The frames are left out.

use anyhow::{Context, Result};
use net64_bench_kit::{Bound, Summary, Targets, print_table};

use crate::stage::{Clients, Family, Host, MAX_SESSIONS, Router};

/// Must run first, while the allocator has no freed memory to use again.
pub fn report(targets: &mut Targets) -> Result<()> {
    let clients = Clients::new(MAX_SESSIONS as usize, Family::V4, 64)?;
    let before = resident_bytes()?;
    let host = Host::new()?;
    let (mut router, mut node) = Router::with_node(&host, clients)?;
    let idle = resident_bytes()? - before;
    router.connect_all(|_| node.accept())?;
    let full = resident_bytes()? - before;

    let (megabytes, each) = ([idle, full].map(|bytes| Summary::of([bytes / 1e6])), full / f64::from(MAX_SESSIONS));
    let rows = ["no session".to_owned(), format!("{MAX_SESSIONS} sessions")].into_iter().zip(megabytes);
    print_table(
        &["one loop and one node", "MB"],
        &rows.map(|(name, it)| vec![name, it.to_string()]).collect::<Vec<_>>(),
    );
    targets.judge("MB of tables and rings at the start", &megabytes[0], Bound::AtMost(14.0));
    targets.judge("bytes a session, all told, with the table full", &Summary::of([each]), Bound::AtMost(256.0));
    Ok(())
}

/// Of all that this process has mapped, but for frames and the files that it runs from.
fn resident_bytes() -> Result<f64> {
    let maps = std::fs::read_to_string("/proc/self/smaps").context("cannot read /proc/self/smaps")?;
    let (mut counts, mut kibibytes) = (false, 0.0);
    for line in maps.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Rss:", size, _] if counts => kibibytes += size.parse::<f64>()?,
            [name, ..] if name.ends_with(':') => {}
            [_, _, _, _, _, path, ..] if path.starts_with('/') => {
                counts = path.starts_with("/memfd:") && !path.ends_with("-receive") && !path.ends_with("-send");
            }
            _ => counts = true,
        }
    }
    Ok(kibibytes * 1024.0)
}
