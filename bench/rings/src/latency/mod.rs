//! One-way latency between two processes: half the time for a numbered message to go there and back.

mod bare;
mod burst;
mod channel;
mod iceoryx;
mod messages;
mod partner;
mod payload;
mod ping_pong;
mod pool;
mod ring;
mod socket;

use std::any::type_name;

use anyhow::{Context, Result};
use net64_bench_kit::Bound;

use self::bare::{BareBuffers, BareLines};
use self::burst::{BURST, Burst};
use self::channel::Channel;
use self::iceoryx::Iceoryx;
use self::messages::Messages;
use self::ring::{RingBuffers, Rings};
use self::socket::Socket;
use crate::contest::{Comparison, Contender, Contest};

/// One kind of channel, with what the harness runs for it and what the partner process runs.
struct Entry {
    contender: Contender,
    /// What the harness passes to `--partner`.
    key: &'static str,
    serve: fn() -> Result<()>,
}

fn entry<C: Channel>(name: &'static str) -> Entry {
    let contender = Contender { name, turn: ping_pong::measure::<C> };
    Entry { contender, key: type_name::<C>(), serve: ping_pong::serve::<C> }
}

fn values() -> [Entry; 4] {
    [
        entry::<Rings<true>>("exclusive ring"),
        entry::<Rings<false>>("shared ring"),
        entry::<BareLines<128>>("bare hand-off"),
        entry::<BareLines<8>>("one line for both ways"),
    ]
}

fn buffers<const WORDS: usize>() -> [Entry; 4] {
    [
        entry::<RingBuffers<WORDS>>("ring"),
        entry::<Iceoryx<WORDS>>("iceoryx2"),
        entry::<Socket<WORDS>>("Unix socket"),
        entry::<BareBuffers<WORDS>>("bare buffer and flag"),
    ]
}

fn buffer_contest<const WORDS: usize>() -> Contest {
    let bytes = WORDS * size_of::<u64>();
    Contest {
        name: format!("buffers-{bytes}"),
        title: format!("nanoseconds to write {bytes} bytes in one process and read them in another"),
        contenders: buffers::<WORDS>().map(|entry| entry.contender).into(),
        comparisons: vec![
            Comparison { ours: "ring", theirs: "iceoryx2", bound: Some(Bound::AtMost(0.6)) },
            Comparison { ours: "ring", theirs: "Unix socket", bound: None },
            Comparison { ours: "ring", theirs: "bare buffer and flag", bound: None },
        ],
    }
}

fn messages() -> [Entry; 3] {
    [entry::<Messages<8>>("Net64"), entry::<Iceoryx<8>>("iceoryx2"), entry::<Socket<8>>("Unix socket")]
}

fn bursts() -> [Entry; 3] {
    [
        entry::<Burst<Messages<8>>>("Net64"),
        entry::<Burst<Iceoryx<8, BURST>>>("iceoryx2"),
        entry::<Burst<Socket<8>>>("Unix socket"),
    ]
}

fn message_contest(name: &str, how: &str, entries: [Entry; 3]) -> Contest {
    Contest {
        name: name.to_owned(),
        title: format!("nanoseconds for each message of 64 bytes from node to node, {how}"),
        contenders: entries.map(|entry| entry.contender).into(),
        comparisons: vec![
            Comparison { ours: "Net64", theirs: "iceoryx2", bound: None },
            Comparison { ours: "Net64", theirs: "Unix socket", bound: None },
        ],
    }
}

/// The contests between processes.
pub fn contests() -> Vec<Contest> {
    let beside_bare = |ours| Comparison { ours, theirs: "bare hand-off", bound: Some(Bound::AtMost(1.25)) };
    let latency = Contest {
        name: "latency".to_owned(),
        title: "nanoseconds for a value to reach a spinning process".to_owned(),
        contenders: values().map(|entry| entry.contender).into(),
        comparisons: vec![
            beside_bare("exclusive ring"),
            beside_bare("shared ring"),
            Comparison { ours: "exclusive ring", theirs: "one line for both ways", bound: None },
        ],
    };
    vec![
        latency,
        buffer_contest::<8>(),
        buffer_contest::<128>(),
        message_contest("messages-single", "one at a time", messages()),
        message_contest("messages-burst", &format!("{BURST} at a time"), bursts()),
    ]
}

/// Runs a partner process, at the far end of the kind of channel that `key` names.
pub fn serve(key: &str) -> Result<()> {
    let mut entries =
        [values(), buffers::<8>(), buffers::<128>()].into_iter().flatten().chain(messages()).chain(bursts());
    let entry = entries.find(|entry| entry.key == key).with_context(|| format!("there is no channel {key}"))?;
    (entry.serve)()
}
