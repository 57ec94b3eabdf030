//! How much memory this process can still have.

use std::fs;
use std::path::Path;

/// Where one version of cgroups keeps a group's memory figures.
struct CgroupVersion {
    /// The controllers that `/proc/self/cgroup` lists for this hierarchy.
    controllers: &'static str,
    root: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for the cached files, which the kernel frees when it must.
    cached: [&'static str; 2],
}

const CGROUP_VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controllers: "",
        root: "/sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        cached: ["active_file", "inactive_file"],
    },
    CgroupVersion {
        controllers: "memory",
        root: "/sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cached: ["total_active_file", "total_inactive_file"],
    },
];

/// Returns the least of what the host has available, and of what each of this process's cgroups has left. Returns `None`
/// if none of that can be read.
pub fn available_memory() -> Option<u64> {
    let of_host = number_after(Path::new("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let of_groups = CGROUP_VERSIONS.iter().flat_map(|version| {
        let own = groups
            .lines()
            .find_map(|line| line.split_once(':')?.1.strip_prefix(version.controllers)?.strip_prefix(":/"));
        // In a container only the last of these may exist, and is then the container's own group.
        let lineage = own.into_iter().flat_map(|own| Path::new(own).ancestors());
        lineage.filter_map(|group| left_in(version, &Path::new(version.root).join(group)))
    });
    of_groups.chain(of_host).min()
}

fn left_in(version: &CgroupVersion, group: &Path) -> Option<u64> {
    let number_in = |file| fs::read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
    let cached: u64 = version.cached.iter().filter_map(|name| number_after(&group.join("memory.stat"), name)).sum();
    Some(number_in(version.limit)?.saturating_sub(number_in(version.usage)?.saturating_sub(cached)))
}

/// Reads the number on the line of a file that starts with this name.
fn number_after(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
