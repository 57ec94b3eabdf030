//! The machine that the figures belong to.

use std::fs;

/// Describes the machine in one line: its processor, its cores, whether they are virtual, and its kernel.
pub fn describe() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let values = |key: &'static str| {
        let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    };

    let uname = rustix::system::uname();
    let architecture = uname.machine().to_string_lossy();
    let model = values("model name").next().unwrap_or(&architecture);
    let cores = values("processor").count();
    let is_virtual = values("flags").any(|flags| flags.split(' ').any(|flag| flag == "hypervisor"));
    let kind = if is_virtual { "virtual" } else { "logical" };
    format!("{model}, {cores} {kind} cores, Linux {}", uname.release().to_string_lossy())
}
