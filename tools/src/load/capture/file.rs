//! The pcap and pcapng containers.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use pcap_parser::nom;
use pcap_parser::{Block, EPB_MAGIC, IDB_MAGIC, InterfaceDescriptionBlock, SHB_MAGIC, SPB_MAGIC};

/// How much of a file is read, since it is held in memory.
const MAX_BYTES: usize = 1 << 30;
/// Capture programs keep far less of a packet, so a greater length is damage, not a packet that the file's end cut.
const MAX_PACKET_BYTES: usize = 16 << 20;
/// The type of the packet block that early pcapng writers use.
const OLD_PACKET_MAGIC: u32 = 2;
/// The link type that is given to a packet whose interface the file does not describe.
const NO_LINK: u16 = u16::MAX;

/// One captured packet.
pub struct Packet<'a> {
    pub time: Duration,
    /// The `LINKTYPE_` number of the packet's first header.
    pub link: u16,
    pub bytes: &'a [u8],
    /// Whether the packet was longer on the wire.
    pub snapped: bool,
}

/// How a file ended.
#[derive(Debug, PartialEq, Eq)]
pub enum End {
    Clean,
    /// The file ends in the middle of the record at this offset.
    CutOff(usize),
    /// The record at this offset makes no sense, so the next cannot be found.
    Damaged(usize),
    /// The file has more than [`MAX_BYTES`].
    TooLong,
}

impl End {
    pub fn warning(&self) -> Option<String> {
        match self {
            Self::Clean => None,
            Self::CutOff(at) => {
                Some(format!("the file is cut off in the record at byte {at}; using what comes before"))
            }
            Self::Damaged(at) => Some(format!("the file is damaged at byte {at}; using what comes before")),
            Self::TooLong => Some("only the file's first GiB is used; split it with `editcap -c`".to_owned()),
        }
    }
}

/// Reads a file or a pipe, and unpacks it if it is gzip, provided that it starts as a capture does.
pub fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let name = path.display();
    let unreadable = || format!("cannot read the capture {name}");
    let mut file = File::open(path).and_then(crate::gzip::unpacked).with_context(unreadable)?;
    let mut bytes = Vec::new();
    file.by_ref().take(4).read_to_end(&mut bytes).with_context(unreadable)?;
    match bytes[..] {
        [0x0a, 0x0d, 0x0d, 0x0a]
        | [0xa1, 0xb2, 0xc3, 0xd4]
        | [0xa1, 0xb2, 0x3c, 0x4d]
        | [0xd4, 0xc3, 0xb2, 0xa1]
        | [0x4d, 0x3c, 0xb2, 0xa1]
        | [0x34, 0xcd, 0xb2, 0xa1] => {}
        [] => bail!("{name} is empty; record a capture with `tcpdump -w FILE udp`"),
        [0x28, 0xb5, 0x2f, 0xfd] => bail!("{name} is compressed; unpack it with `unzstd`"),
        _ => bail!("{name} is neither pcap nor pcapng; `editcap -F pcapng` converts other kinds of capture"),
    }

    match file.take((MAX_BYTES - bytes.len()) as u64).read_to_end(&mut bytes) {
        // Like a plain file that is cut off, it is still of use. It may end between two records, so this says so itself.
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            eprintln!("warning   the compressed file is cut off; using what comes before");
        }
        outcome => _ = outcome.with_context(unreadable)?,
    }
    Ok(bytes)
}

/// Visits every packet, up to the first record that is not whole.
pub fn for_each_packet<'a>(bytes: &'a [u8], visit: impl FnMut(Packet<'a>)) -> End {
    let end = if bytes.starts_with(&SHB_MAGIC.to_le_bytes()) { pcapng(bytes, visit) } else { pcap(bytes, visit) };
    match end {
        End::Clean | End::CutOff(_) if bytes.len() >= MAX_BYTES => End::TooLong,
        end => end,
    }
}

fn pcap<'a>(bytes: &'a [u8], mut visit: impl FnMut(Packet<'a>)) -> End {
    let Ok((mut rest, header)) = pcap_parser::parse_pcap_header(bytes) else { return End::CutOff(0) };
    let parse = match (header.is_modified_format(), header.is_bigendian()) {
        (true, _) => pcap_parser::parse_pcap_frame_modified,
        (_, true) => pcap_parser::parse_pcap_frame_be,
        _ => pcap_parser::parse_pcap_frame,
    };
    let tick_nanos = if header.is_nanosecond_precision() { 1 } else { 1000 };
    // The upper half tells of frame check sequences, which are left behind like any padding.
    let link = header.network.0 as u16;

    while !rest.is_empty() {
        let at = bytes.len() - rest.len();
        let (after, record) = match parse(rest) {
            Ok(parsed) => parsed,
            Err(nom::Err::Incomplete(nom::Needed::Size(more))) if more.get() <= MAX_PACKET_BYTES => {
                return End::CutOff(at);
            }
            Err(_) => return End::Damaged(at),
        };
        let time = Duration::from_secs(record.ts_sec.into()) + Duration::from_nanos(record.ts_usec.into()) * tick_nanos;
        visit(Packet { time, link, bytes: record.data, snapped: record.caplen < record.origlen });
        rest = after;
    }
    End::Clean
}

fn pcapng<'a>(bytes: &'a [u8], mut visit: impl FnMut(Packet<'a>)) -> End {
    let mut at = 0;
    let mut section = Section::default();
    while at < bytes.len() {
        let rest = &bytes[at..];
        let Some(start) = rest.first_chunk::<12>() else { return End::CutOff(at) };
        if section.word(start, 0) == Some(SHB_MAGIC) {
            section = match start[8..] {
                [0x1a, 0x2b, 0x3c, 0x4d] => Section { big_endian: true, ..Section::default() },
                [0x4d, 0x3c, 0x2b, 0x1a] => Section::default(),
                _ => return End::Damaged(at),
            };
        }

        let length = section.word(start, 4).unwrap_or(0) as usize;
        if length < start.len() {
            return End::Damaged(at);
        }
        let Some(block) = rest.get(..length) else {
            return if length > MAX_PACKET_BYTES { End::Damaged(at) } else { End::CutOff(at) };
        };

        // A block ends with a copy of its length.
        if block[4..8] != block[length - 4..] || section.read_block(block, &mut visit).is_none() {
            return End::Damaged(at);
        }
        at += length;
    }
    End::Clean
}

/// What the three kinds of packet block have in common.
struct PacketBlock<'a> {
    interface: u32,
    /// The time, in the interface's units. A simple packet block has none.
    ticks: Option<u64>,
    bytes: &'a [u8],
    wire_len: u32,
}

fn ticks(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

/// One section of a pcapng file. Each has its own byte order, and numbers its interfaces afresh.
#[derive(Default)]
struct Section {
    big_endian: bool,
    interfaces: Vec<Interface>,
    /// The time of the latest packet, which is also given to packets that have none.
    time: Duration,
}

impl Section {
    fn word(&self, bytes: &[u8], at: usize) -> Option<u32> {
        let word = *bytes.get(at..)?.first_chunk()?;
        Some(if self.big_endian { u32::from_be_bytes(word) } else { u32::from_le_bytes(word) })
    }

    /// Takes in one block; `None` if it is damaged. Kinds that say nothing of packets are passed over unparsed.
    fn read_block<'a>(&mut self, block: &'a [u8], visit: &mut impl FnMut(Packet<'a>)) -> Option<()> {
        let parse = if self.big_endian { pcap_parser::parse_block_be } else { pcap_parser::parse_block_le };
        let packet = match self.word(block, 0)? {
            IDB_MAGIC | EPB_MAGIC | SPB_MAGIC => match parse(block).ok()?.1 {
                Block::InterfaceDescription(description) => {
                    self.interfaces.push(Interface::new(&description, self.big_endian));
                    return Some(());
                }
                Block::EnhancedPacket(packet) => PacketBlock {
                    interface: packet.if_id,
                    ticks: Some(ticks(packet.ts_high, packet.ts_low)),
                    bytes: packet.data.get(..packet.caplen as usize)?,
                    wire_len: packet.origlen,
                },
                Block::SimplePacket(packet) => {
                    // The block does not say where the packet ends and the padding starts.
                    let kept = packet.origlen.min(self.interfaces.first()?.snap_length) as usize;
                    let bytes = packet.data.get(..kept).unwrap_or(packet.data);
                    PacketBlock { interface: 0, ticks: None, bytes, wire_len: packet.origlen }
                }
                _ => return None,
            },
            OLD_PACKET_MAGIC => self.parse_old_packet(block)?,
            _ => return Some(()),
        };

        let interface = self.interfaces.get(packet.interface as usize);
        if let (Some(interface), Some(ticks)) = (interface, packet.ticks) {
            self.time = interface.time(ticks);
        }
        let link = interface.map_or(NO_LINK, |interface| interface.link);
        let snapped = packet.bytes.len() < packet.wire_len as usize;
        visit(Packet { time: self.time, link, bytes: packet.bytes, snapped });
        Some(())
    }

    /// Parses the obsolete packet block, which pcap-parser does not know.
    fn parse_old_packet<'a>(&self, block: &'a [u8]) -> Option<PacketBlock<'a>> {
        let field = |index: usize| self.word(block, 8 + 4 * index);
        Some(PacketBlock {
            // The interface has the first half of this word, and a count of drops the second.
            interface: if self.big_endian { field(0)? >> 16 } else { field(0)? & 0xffff },
            ticks: Some(ticks(field(1)?, field(2)?)),
            bytes: block.get(28..)?.get(..field(3)? as usize)?,
            wire_len: field(4)?,
        })
    }
}

struct Interface {
    link: u16,
    snap_length: u32,
    ticks_per_second: u128,
    offset_seconds: i64,
}

impl Interface {
    fn new(description: &InterfaceDescriptionBlock<'_>, big_endian: bool) -> Self {
        // pcap-parser refuses binary resolutions, and reads the offset as little-endian in any section.
        let base: u128 = if description.if_tsresol & 0x80 == 0 { 10 } else { 2 };
        let offset = description.if_tsoffset;
        Self {
            link: description.linktype.0 as u16,
            snap_length: if description.snaplen == 0 { u32::MAX } else { description.snaplen },
            ticks_per_second: base.saturating_pow((description.if_tsresol & 0x7f).into()),
            offset_seconds: if big_endian { offset.swap_bytes() } else { offset },
        }
    }

    fn time(&self, ticks: u64) -> Duration {
        const NANOS: u128 = 1_000_000_000;
        let nanos = u128::from(ticks) * NANOS / self.ticks_per_second;
        let seconds = ((nanos / NANOS) as u64).saturating_add_signed(self.offset_seconds);
        Duration::new(seconds, (nanos % NANOS) as u32)
    }
}
