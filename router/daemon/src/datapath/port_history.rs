//! What the router remembers of ports that it has given back.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

/// For how long the status shows a port that has lost its last node.
const SHOWN_FOR: Duration = Duration::from_secs(600);

/// The most such ports that are shown. A host that gives each match a new port thus has a bounded number of metrics.
const MOST_SHOWN: usize = 256;

#[derive(Default)]
pub(crate) struct PortHistory {
    /// By port: the drops that were counted in sockets and in the XDP program's map, which have gone with the port.
    earlier_drops: BTreeMap<u16, u64>,
    /// Oldest first.
    vacancies: VecDeque<Vacancy>,
}

/// A port that a node has given up.
pub(crate) struct Vacancy {
    pub(crate) port: u16,
    /// The name of that node.
    pub(crate) name: String,
    since: Instant,
}

impl PortHistory {
    pub(super) fn add_drops(&mut self, port: u16, packets: u64) {
        *self.earlier_drops.entry(port).or_default() += packets;
    }

    pub(super) fn drops_at(&self, port: u16) -> u64 {
        self.earlier_drops.get(&port).copied().unwrap_or(0)
    }

    /// Notes that a node has given a port up. Other nodes may still have it.
    pub(crate) fn note_vacancy(&mut self, port: u16, name: &str) {
        self.vacancies.retain(|vacancy| vacancy.port != port);
        if self.vacancies.len() == MOST_SHOWN {
            self.vacancies.pop_front();
        }
        self.vacancies.push_back(Vacancy { port, name: name.to_owned(), since: Instant::now() });
    }

    /// Returns the ports that nodes have given up lately.
    pub(crate) fn vacancies(&self) -> impl Iterator<Item = &Vacancy> {
        self.vacancies.iter().filter(|vacancy| vacancy.since.elapsed() < SHOWN_FOR)
    }
}
