//! The loopback address from which the server hears each client, so that its bans and limits by address still work.
//!
//! A client's *source* is the first in a sequence of hashes of its address that no other client has. It thus needs no
//! record, unless two clients' hashes meet. So a file records the sources of such clients, and of all that have played. Each
//! of its lines has a client's address, a space and its source. A bridge only appends to it.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, OFlags};

/// The most clients that are recorded. A later one keeps its source unless another client's hash meets it.
const MOST_RECORDED: usize = 500_000;

/// The most bytes of a line.
const LINE_BYTES: usize = 64;

/// The end of a file's name, by which `net64 sessions` finds it among a bridge's descriptors.
const EXTENSION: &str = ".sources";

/// The sources that are taken for good.
#[derive(Default)]
pub struct Records {
    by_client: HashMap<IpAddr, Ipv4Addr>,
    by_source: HashMap<Ipv4Addr, IpAddr>,
}

impl Records {
    /// Returns the records of the bridge with this pid, if it is one and this user may see its files.
    pub fn of_process(pid: u32) -> Option<Self> {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|entry| entry.path());
        let is_it = |path: &Path| fs::read_link(path).is_ok_and(|name| name.to_string_lossy().contains(EXTENSION));
        // The bridge opens the file before any client's socket.
        let path = descriptors.take(32).find(|path| is_it(path) && path.is_file())?;
        let file = OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed()).open(path).ok()?;
        Self::read(&file).ok().map(|(records, _)| records)
    }

    /// Skips lines that make no sense, as one that a crash has cut short does. Also returns whether the last line is whole.
    fn read(file: &File) -> io::Result<(Self, bool)> {
        let mut bytes = Vec::new();
        file.take((MOST_RECORDED * LINE_BYTES) as u64).read_to_end(&mut bytes)?;
        let mut records = Self::default();
        for line in String::from_utf8_lossy(&bytes).split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            if let Some((Ok(client), Ok(source))) =
                line.trim().split_once(' ').map(|(client, source)| (client.parse(), source.parse::<Ipv4Addr>()))
                && source.is_loopback()
            {
                records.insert(client, source);
            }
        }
        Ok((records, bytes.last().is_none_or(|&last| last == b'\n')))
    }

    /// Returns whether that was a new record.
    fn insert(&mut self, client: IpAddr, source: Ipv4Addr) -> bool {
        let is_new = self.by_client.len() < MOST_RECORDED
            && !self.by_client.contains_key(&client)
            && !self.by_source.contains_key(&source);
        if is_new {
            self.by_client.insert(client, source);
            self.by_source.insert(source, client);
        }
        is_new
    }

    /// Returns a client's source, by the records alone.
    pub fn source_of(&self, client: IpAddr) -> Ipv4Addr {
        self.candidates(client).next().unwrap_or(Ipv4Addr::LOCALHOST)
    }

    /// Returns the sources that a client could have, best first.
    fn candidates(&self, client: IpAddr) -> impl Iterator<Item = Ipv4Addr> {
        let hashed = (0..).map(move |attempt| hashed_source(client, attempt));
        self.by_client
            .get(&client)
            .copied()
            .into_iter()
            .chain(hashed.filter(|source| !self.by_source.contains_key(source)))
    }
}

/// Returns an address from 127.1.0.1 to 127.254.255.254. Bans depend on it, so it must never change.
fn hashed_source(client: IpAddr, attempt: u64) -> Ipv4Addr {
    let [.., second, third, fourth] = hash(client, attempt).to_be_bytes();
    Ipv4Addr::new(127, 1 + second % 254, third, 1 + fourth % 254)
}

/// Mixes an address and a number, with steps of SplitMix64.
pub(super) fn hash(client: IpAddr, number: u64) -> u64 {
    let bits = net64_abi::packet::Ip::from(client).to_bits();
    [(bits >> 64) as u64, bits as u64, number].into_iter().fold(0, |state, word| {
        let z = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    })
}

/// The sources of one bridge's clients.
pub(super) struct Sources {
    records: Records,
    file: File,
    /// The client that has each source now, and how many flows it has.
    in_use: HashMap<Ipv4Addr, (IpAddr, usize)>,
}

impl Sources {
    /// Goes on from what earlier bridges to this server have recorded. If there is no place for the file, it says so.
    pub(super) fn open(server: SocketAddr) -> Result<Self> {
        let name = format!("bridge-{}-{}{EXTENSION}", server.ip(), server.port());
        let mut file = match open_in_state_folder(&name) {
            Ok(file) => file,
            Err(error) => {
                eprintln!("a few clients' sources may change when the bridge restarts: {error:#}");
                rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?.into()
            }
        };
        let (records, is_whole) = Records::read(&file).context("cannot read the clients' sources")?;
        if !is_whole {
            _ = file.write_all(b" cut short\n");
        }
        Ok(Self { records, file, in_use: HashMap::new() })
    }

    /// Returns a client's source, for one more of its flows.
    pub(super) fn take(&mut self, client: IpAddr) -> Ipv4Addr {
        let first = self.records.source_of(client);
        let holder_of = |source| self.in_use.get(&source).map(|&(holder, _)| holder).filter(|&holder| holder != client);
        let source = self.records.candidates(client).find(|&source| holder_of(source).is_none()).unwrap_or(first);
        if let Some(holder) = holder_of(first) {
            self.record(holder, first);
            self.record(client, source);
        }
        self.in_use.entry(source).or_insert((client, 0)).1 += 1;
        source
    }

    /// Notes that a flow with this source has ended.
    pub(super) fn give_back(&mut self, source: Ipv4Addr) {
        if let Some((_, flows)) = self.in_use.get_mut(&source) {
            *flows -= 1;
            if *flows == 0 {
                self.in_use.remove(&source);
            }
        }
    }

    /// Keeps a source that is in use for its client for good, because that client is more than a query.
    pub(super) fn keep(&mut self, source: Ipv4Addr) {
        if let Some(&(client, _)) = self.in_use.get(&source) {
            self.record(client, source);
        }
    }

    fn record(&mut self, client: IpAddr, source: Ipv4Addr) {
        if self.records.insert(client, source) {
            // Without the line, the client still has this source after a restart unless its hash has met another's.
            _ = self.file.write_all(format!("{client} {source}\n").as_bytes());
        }
    }
}

fn open_in_state_folder(name: &str) -> Result<File> {
    let folder = net64_router::default_state_dir().context("this user has no home, so set STATE_DIRECTORY")?;
    let path = folder.join(name);
    let mut options = OpenOptions::new();
    options.read(true).append(true).create(true).mode(0o600).custom_flags(OFlags::NOFOLLOW.bits().cast_signed());
    fs::create_dir_all(&folder)
        .and_then(|()| options.open(&path))
        .with_context(|| format!("cannot open {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::io::Seek;

    use super::*;

    fn reopened(mut file: File) -> Sources {
        file.rewind().unwrap();
        Sources { records: Records::read(&file).unwrap().0, file, in_use: HashMap::new() }
    }

    #[test]
    fn the_hash_never_changes() {
        let source = |client: &str| hashed_source(client.parse().unwrap(), 0).to_string();
        assert_eq!([source("203.0.113.9"), source("2001:db8::9")], ["127.242.107.187", "127.52.102.135"]);
    }

    #[test]
    fn clients_whose_hashes_meet_have_sources_of_their_own_in_whichever_order_they_come_back() {
        let clients: Vec<IpAddr> = (0..20_000).map(|number| Ipv4Addr::from_bits(0x0a00_0000 + number).into()).collect();
        let mut sources = reopened(tempfile::tempfile().unwrap());
        let before: Vec<_> = clients.iter().map(|&client| sources.take(client)).collect();
        assert_eq!(HashSet::<_>::from_iter(&before).len(), clients.len());
        assert!((2..100).contains(&sources.records.by_client.len()));

        let mut sources = reopened(sources.file);
        for (&client, source) in clients.iter().zip(before).rev() {
            assert_eq!((sources.records.source_of(client), sources.take(client)), (source, source));
        }
    }

    #[test]
    fn a_stored_file_is_read_whole() {
        let file = File::open(net64_surface::fixture("sources-1/bridge-127.0.0.1-27016.sources")).unwrap();
        let records = reopened(file).records;
        assert_eq!(records.by_client.len(), 3);
        assert_eq!(records.source_of([198, 51, 100, 7].into()), Ipv4Addr::new(127, 9, 8, 7));
    }

    #[test]
    fn lines_that_make_no_sense_are_skipped() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(b"10.0.0.1 127.1.1.1\r\n\xff\n10.0.0.2 192.0.2.1\n10.0.0.3 127.1.1.1\n10.0.0.4 127.1.1.2")
            .unwrap();
        let expected = (IpAddr::from([10, 0, 0, 1]), Ipv4Addr::new(127, 1, 1, 1));
        assert_eq!(reopened(file).records.by_client, [expected].into());
    }
}
