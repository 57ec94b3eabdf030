//! A line of text for each packet.

use std::io::{self, BufWriter, StdoutLock, Write};
use std::time::{Duration, UNIX_EPOCH};

use etherparse::{LaxSlicedPacket, TransportSlice};
use net64_router::capture::{Direction, Head};

use super::Sink;

const BYTES_SHOWN: usize = 32;

pub(super) struct Lines(BufWriter<StdoutLock<'static>>);

impl Lines {
    pub(super) fn new() -> Self {
        Self(BufWriter::new(io::stdout().lock()))
    }
}

/// Returns the length of a packet's payload, and as much of the payload as was captured.
fn payload_of<'a>(head: &Head, bytes: &'a [u8]) -> Option<(u32, &'a [u8])> {
    if !head.is_frame() {
        return Some((head.len, bytes));
    }
    let TransportSlice::Udp(udp) = LaxSlicedPacket::from_ethernet(bytes).ok()?.transport? else { return None };
    Some((u32::from(udp.length()).checked_sub(8)?, udp.payload()))
}

impl Sink for Lines {
    fn write_packet(&mut self, head: &Head, bytes: &[u8]) -> io::Result<bool> {
        let time = humantime::format_rfc3339_micros(UNIX_EPOCH + Duration::from_nanos(head.time));
        let direction = if head.direction() == Direction::Inbound { "in " } else { "out" };
        let [from, to] = head.ends();
        write!(self.0, "{time} {direction} {from} > {to} ")?;
        match payload_of(head, bytes) {
            Some((len, payload)) => {
                let shown = &payload[..payload.len().min(BYTES_SHOWN)];
                let more = if shown.len() < len as usize { "..." } else { "" };
                writeln!(self.0, "{len} bytes \"{}\"{more}", shown.escape_ascii())?;
            }
            None => writeln!(self.0, "a frame of {} bytes", head.len)?,
        }
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
