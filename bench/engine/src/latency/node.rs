//! The process on the other core. It spins, now in the SDK and now on a bare cache line, and says what it has seen.

use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::Result;
use net64_node::{Event, Inbox, Node, Outbox, WaitStrategy};
use shm_ring::Segment;

use super::lines::{BareLines, await_change};

/// The value on the bare line that sends the node to spin in the SDK. Any other value is to be sent straight back.
pub const USE_SDK: u64 = u64::MAX;

/// What a payload adds to the node's answer. It depends on every byte, and is never zero.
#[inline]
pub fn digest(payload: &[u8]) -> u64 {
    let (words, _) = payload.as_chunks();
    let folded = words.iter().fold(0, |all, &word| all ^ u64::from_ne_bytes(word));
    folded >> 32 | 1
}

/// Runs the node until it is killed, or the harness has gone. The segment of the bare lines is its standard input.
pub fn run_node(control: &Path, core: usize) -> Result<()> {
    net64_bench_kit::cores::pin(None, core)?;
    let segment = Segment::from_fd(std::io::stdin())?;
    let lines = BareLines::on(&segment)?;
    let (mut inbox, mut out) = Node::builder().control(control).wait(WaitStrategy::Spin).attach()?;
    let mut seen = USE_SDK;
    loop {
        if seen == USE_SDK {
            receive(&mut inbox, &mut out, lines)?;
        } else {
            lines.to_harness.store(seen, Ordering::Release);
        }
        seen = await_change(lines.to_node, seen)?;
    }
}

/// Answers for each packet, until one comes after the harness has changed the bare line.
fn receive(inbox: &mut Inbox, out: &mut Outbox, lines: BareLines<'_>) -> Result<()> {
    let mut total = lines.to_harness.load(Ordering::Relaxed);
    loop {
        let batch = inbox.recv()?;
        let mut last = false;
        for event in &batch {
            match event {
                Event::Opened { session, .. } => {
                    out.accept(session)?;
                    out.flush();
                }
                Event::Packet { payload, .. } => {
                    last = lines.to_node.load(Ordering::Acquire) != USE_SDK;
                    total += digest(payload);
                    lines.to_harness.store(total, Ordering::Release);
                }
                _ => {}
            }
        }
        if last {
            return Ok(());
        }
    }
}
