//! What sysfs and procfs show of the hardware behind an interface.

use std::fs;
use std::path::{Path, PathBuf};

use super::facts::{Cpus, Irq, NumaNode, Placement, Seen};

/// Parts of the names that drivers give to interrupts which serve no receive queue.
const OTHER_IRQS: [&str; 9] = ["config", "async", "mgmnt", "mgmt", "misc", "ctrl", "output", "-tx-", "mbx"];

pub struct Sysfs {
    root: PathBuf,
    device: PathBuf,
}

impl Sysfs {
    /// Finds an interface's folder below `root`, and checks that it is this very interface's. Sysfs shows the network
    /// namespace in which it was mounted, where the same name may be another interface's.
    pub fn of(root: &Path, name: &str, index: u32, mac: Option<[u8; 6]>) -> Seen<Self> {
        let folder = root.join("sys/class/net").join(name);
        let address = mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        if line(folder.join("ifindex")) == Some(index.to_string())
            && (address.is_none() || line(folder.join("address")) == address)
        {
            Ok(Self { root: root.to_owned(), device: folder.join("device") })
        } else {
            Err("/sys does not show this network namespace".to_owned())
        }
    }

    /// Reads a virtio device's feature bits, which sysfs lists from the lowest.
    pub fn virtio_features(&self) -> Option<u64> {
        let bits = line(self.device.join("features"))?;
        u64::from_str_radix(&String::from_iter(bits.get(..64)?.chars().rev()), 2).ok()
    }

    /// Reads where the NIC sits. `None` unless it is a PCI device, or the child of one as a virtio device is.
    pub fn placement(&self) -> Option<Placement> {
        let pci = [self.device.clone(), self.device.join("..")].into_iter().find(|pci| pci.join("irq").exists())?;
        let node_number = line(pci.join("numa_node")).and_then(|number| number.parse().ok());
        let node = node_number.zip(cpus(pci.join("local_cpulist"))).map(|(number, cpus)| NumaNode { number, cpus });

        let mut numbers = Vec::from_iter(names(&pci.join("msi_irqs")).filter_map(|name| name.parse::<u32>().ok()));
        numbers.sort();
        let irqs = numbers.into_iter().filter_map(|number| Some(Irq { number, cpus: self.queue_irq_cpus(number)? }));
        Some(Placement { node, irqs: irqs.collect() })
    }

    /// Returns the CPUs that take an interrupt, if it serves a receive queue.
    fn queue_irq_cpus(&self, irq: u32) -> Option<Cpus> {
        let folder = self.root.join(format!("proc/irq/{irq}"));
        // An interrupt that is in use has a folder named after its handler.
        let handler = names(&folder).find(|name| folder.join(name).is_dir())?;
        if OTHER_IRQS.iter().any(|part| handler.contains(part)) {
            return None;
        }
        cpus(folder.join("effective_affinity_list")).or_else(|| cpus(folder.join("smp_affinity_list")))
    }
}

fn line(path: PathBuf) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

fn cpus(path: PathBuf) -> Option<Cpus> {
    parse_cpus(&line(path)?)
}

/// Parses a list such as `0-3,8`.
pub fn parse_cpus(list: &str) -> Option<Cpus> {
    let mut cpus = Cpus::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: u16 = first.parse().ok()?;
        let last: u16 = last.parse().ok()?;
        cpus.extend(u32::from(first)..=last.into());
    }
    Some(cpus)
}

/// Writes a list such as `0-3,8`.
pub fn format_cpus(cpus: &Cpus) -> String {
    let cpus = Vec::from_iter(cpus.iter().copied());
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_set_of_cpus_survives_being_written_and_read() {
        assert_eq!(format_cpus(&[0, 1, 2, 8].into()), "0-2,8");
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let cpus = Cpus::from_iter((0..rng.u8(1..40)).map(|_| rng.u32(..48)));
            assert_eq!(parse_cpus(&format_cpus(&cpus)), Some(cpus));
        }
    }

    #[test]
    fn only_the_receive_interrupts_of_the_very_interface_are_read() {
        let root = tempfile::TempDir::new().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        let files = [("ifindex", "2"), ("address", "02:02:02:02:02:02"), ("device/irq", "16")];
        for (file, text) in files.into_iter().chain([("device/numa_node", "1"), ("device/local_cpulist", "4-5")]) {
            write(&format!("sys/class/net/eth0/{file}"), text);
        }
        for (irq, handler) in [(40, "mlx5_async0"), (41, "mlx5_comp0")] {
            write(&format!("sys/class/net/eth0/device/msi_irqs/{irq}"), "msix");
            write(&format!("proc/irq/{irq}/{handler}/entry"), "");
            write(&format!("proc/irq/{irq}/effective_affinity_list"), "");
            write(&format!("proc/irq/{irq}/smp_affinity_list"), "5");
        }

        let placement = Sysfs::of(root.path(), "eth0", 2, Some([2; 6])).unwrap().placement().unwrap();
        assert_eq!(placement.node, Some(NumaNode { number: 1, cpus: [4, 5].into() }));
        assert_eq!(placement.irqs, [Irq { number: 41, cpus: [5].into() }]);
        assert!(Sysfs::of(root.path(), "eth0", 2, Some([4; 6])).is_err());
    }
}
