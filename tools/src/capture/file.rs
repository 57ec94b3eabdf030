//! Writing pcapng. Every packet is an Ethernet frame with its direction, whichever backend carried it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etherparse::PacketBuilder;
use net64_router::capture::{Direction, Head};
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption};

use super::Sink;

/// The values of a packet's `epb_flags`.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

/// The names of the file's two interfaces. The frames of the first are as they were on the wire, and the headers of the
/// second are made up.
const INTERFACES: [&str; 2] = ["xdp", "socket"];

pub(super) struct Pcapng {
    writer: PcapNgWriter<BufWriter<File>>,
    /// How many bytes of each packet are kept.
    snap: u32,
    /// How many more bytes the file may have.
    room: u64,
}

impl Pcapng {
    pub(super) fn create(path: &Path, snap: u32, room: u64) -> Result<Self> {
        let file = if path == "-" {
            ensure!(!io::stdout().is_terminal(), "pcapng is not for a terminal: name a file, or leave --write out");
            io::stdout().as_fd().try_clone_to_owned().map(File::from)
        } else {
            // Only its owner may read the file, since it will hold what players sent.
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
        };
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;

        let mut writer = PcapNgWriter::new(BufWriter::with_capacity(1 << 16, file))?;
        for name in INTERFACES {
            let options = vec![InterfaceDescriptionOption::IfName(name.into())];
            writer.write_pcapng_block(InterfaceDescriptionBlock {
                linktype: DataLink::ETHERNET,
                snaplen: 0,
                options,
            })?;
        }
        Ok(Self { writer, snap, room })
    }
}

/// Builds the Ethernet frame that would have carried a datagram, with zeros for its hardware addresses.
fn frame_of(head: &Head, payload: &[u8]) -> io::Result<Vec<u8>> {
    let [from, to] = head.ends();
    let ethernet = PacketBuilder::ethernet2([0; 6], [0; 6]);
    let as_v6 = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (from, to) => ethernet.ipv6(as_v6(from), as_v6(to), 64),
    };

    // The headers have the whole length, even if `--snap` has cut the payload.
    let mut whole = Cow::Borrowed(payload);
    let mut frame = Vec::new();
    if payload.len() < head.len as usize {
        whole.to_mut().resize(head.len as usize, 0);
    }
    ip.udp(from.port(), to.port()).write(&mut frame, &whole).map_err(io::Error::other)?;
    Ok(frame)
}

impl Sink for Pcapng {
    fn write_packet(&mut self, head: &Head, bytes: &[u8]) -> io::Result<bool> {
        let frame = if head.is_frame() { Cow::Borrowed(bytes) } else { frame_of(head, bytes)?.into() };
        let flags = if head.direction() == Direction::Inbound { INBOUND } else { OUTBOUND };
        let block = EnhancedPacketBlock {
            interface_id: u32::from(!head.is_frame()),
            timestamp: Duration::from_nanos(head.time),
            original_len: head.wire_len(),
            data: frame[..frame.len().min(self.snap as usize)].into(),
            options: vec![EnhancedPacketOption::Flags(flags)],
        };
        let written = self.writer.write_pcapng_block(block).map_err(io_error)?;
        self.room = self.room.saturating_sub(written as u64);
        Ok(self.room > 0)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.get_mut().flush()
    }
}

/// Converts an error and keeps its kind, which tells a reader that has gone from a disk that is full.
fn io_error(error: impl Into<anyhow::Error>) -> io::Error {
    let error = error.into();
    let kind = error.chain().find_map(|cause| cause.downcast_ref()).map_or(io::ErrorKind::Other, io::Error::kind);
    io::Error::new(kind, format!("cannot write the capture: {error:#}"))
}
