//! Passes buffers between two unrelated processes without copying them. Start these in either order:
//!
//! ```text
//! cargo run -p shm-ring --example buffers -- send demo
//! cargo run -p shm-ring --example buffers -- receive demo
//! ```
//!
//! One segment holds the buffers and two rings of their indices. `filled` carries a buffer to the receiver, and `free`
//! brings it back. Whoever has popped an index owns that buffer until it pushes the index again.

use std::error::Error;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use shm_ring::{Consumer, Options, Ring, Segment};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MESSAGES: u64 = 10_000;
const BUFFERS: usize = 64;
const BUFFER_WORDS: usize = 512;
const BUFFER_BYTES: usize = BUFFER_WORDS * size_of::<u64>();
/// How long each process waits for the other.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Each ring can hold every index, so no push finds it full.
const RING: Options = Options::new(BUFFERS).exclusive_producer().exclusive_consumer();
const FREE_AT: usize = 0;
const FILLED_AT: usize = FREE_AT + RING.segment_len();
const BUFFERS_AT: usize = FILLED_AT + RING.segment_len();

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

pub(crate) fn run(arguments: &[String]) -> Result<()> {
    match arguments {
        [role, name] if role == "send" => send(name),
        [role, name] if role == "receive" => receive(name),
        _ => Err("usage: buffers send|receive NAME".into()),
    }
}

fn send(name: &str) -> Result<()> {
    let segment = Segment::create(name, BUFFERS_AT + BUFFERS * BUFFER_BYTES)?;
    let outcome = fill_buffers(&segment);
    Segment::unlink(name)?;
    outcome
}

fn fill_buffers(segment: &Segment) -> Result<()> {
    let mut free = Ring::create_in(segment, FREE_AT, RING)?.consumer()?;
    let mut filled = Ring::create_in(segment, FILLED_AT, RING)?.producer()?;
    for message in 0..MESSAGES {
        let index = next_index(&mut free)?;
        // Relaxed is enough: the push publishes these stores.
        for word in buffer(segment, index)? {
            word.store(message, Relaxed);
        }
        filled.push(index)?;
    }
    println!("sent {MESSAGES} buffers of {BUFFER_BYTES} bytes");
    Ok(())
}

fn receive(name: &str) -> Result<()> {
    let (segment, filled) = wait_for_sender(name)?;
    let mut filled = filled.consumer()?;
    let mut free = Ring::open_in(&segment, FREE_AT)?.producer()?;
    free.push_batch(&Vec::from_iter(0..BUFFERS as u32))?;
    for message in 0..MESSAGES {
        let index = next_index(&mut filled)?;
        if buffer(&segment, index)?.iter().any(|word| word.load(Relaxed) != message) {
            return Err(format!("message {message} is damaged").into());
        }
        free.push(index)?;
    }
    println!("received {MESSAGES} buffers intact");
    Ok(())
}

/// Opens the sender's segment and its `filled` ring. That ring is created last, so once it opens, everything is there.
fn wait_for_sender(name: &str) -> Result<(Segment, Ring)> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match open(name) {
            Err(shm_ring::Error::NotFound { .. } | shm_ring::Error::NotReady) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(10));
            }
            opened => return Ok(opened?),
        }
    }
}

fn open(name: &str) -> std::result::Result<(Segment, Ring), shm_ring::Error> {
    let segment = Segment::open(name)?;
    let filled = Ring::open_in(&segment, FILLED_AT)?;
    Ok((segment, filled))
}

fn next_index(ring: &mut Consumer) -> Result<u32> {
    Ok(ring.pop_timeout(TIMEOUT)?.ok_or("the other process has gone quiet")?)
}

/// The words of one buffer. `index` came from another process, and the segment checks that it stays in bounds.
fn buffer(segment: &Segment, index: u32) -> Result<&[AtomicU64]> {
    Ok(segment.atomic_u64_slice(BUFFERS_AT + index as usize * BUFFER_BYTES, BUFFER_WORDS)?)
}
