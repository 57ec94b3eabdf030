//! The router's log. Only the control thread writes to it, and never about a single packet.

#![allow(clippy::disallowed_types, reason = "no thread of the packet path logs")]

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rustix::event::{PollFd, PollFlags, Timespec};
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber, warn};
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::text::inert;

/// How many lines of one kind may come at once, which is enough for every node to attach. After that, one may come in
/// each [`INTERVAL`].
const BURST: u32 = 300;
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Info,
    Warn,
    Error,
}

impl LogLevel {
    fn is_enabled(self) -> bool {
        self as u8 >= LEVEL.load(Ordering::Relaxed)
    }
}

static LEVEL: AtomicU8 = AtomicU8::new(LogLevel::Info as u8);
static IS_JSON: AtomicBool = AtomicBool::new(false);

pub fn start(format: LogFormat, level: LogLevel) {
    set_level(level);
    IS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);

    // A reader of the log that goes away must not take the router with it.
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    // A message is a whole sentence. The fields beside it are for programs.
    let sentence = debug_fn(|line, field, value| match field.name() {
        "message" => line.write_str(&inert(&format!("{value:?}"))),
        _ => Ok(()),
    });
    let lines = match format {
        LogFormat::Text => lines.fmt_fields(sentence).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(LineFilter::default()).init();
}

pub fn set_level(level: LogLevel) {
    LEVEL.store(level as u8, Ordering::Relaxed);
}

/// Whether standard error is a log that takes only JSON.
pub fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Applies the log level, and a rate limit to each place in the code that logs.
#[derive(Default)]
struct LineFilter(Mutex<HashMap<Identifier, RateLimiter>>);

/// Limits the rate of one kind of line, by the generic cell rate algorithm (GCRA).
struct RateLimiter {
    next_allowed: Instant,
    left_out: u64,
}

impl RateLimiter {
    /// Decides whether a line may pass. If so, returns how many before it were left out.
    fn admit(&mut self, now: Instant, has_room: impl FnOnce() -> bool) -> Option<u64> {
        let due = self.next_allowed.max(now) + INTERVAL;
        if due > now + BURST * INTERVAL || !has_room() {
            self.left_out += 1;
            return None;
        }
        self.next_allowed = due;
        Some(std::mem::take(&mut self.left_out))
    }
}

/// Whether standard error can take a line now. A reader that has stalled loses lines, and does not hold the control
/// thread up.
fn has_room() -> bool {
    let stderr = std::io::stderr();
    rustix::event::poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0)
}

impl<S: Subscriber> Layer<S> for LineFilter {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let kind = event.metadata();
        let level = match *kind.level() {
            Level::ERROR => LogLevel::Error,
            Level::WARN => LogLevel::Warn,
            Level::INFO => LogLevel::Info,
            _ => return false,
        };
        if !level.is_enabled() {
            return false;
        }

        let now = Instant::now();
        let mut limiters = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let limiter = limiters.entry(kind.callsite()).or_insert(RateLimiter { next_allowed: now, left_out: 0 });
        let Some(lines) = limiter.admit(now, has_room) else { return false };
        // The warning below comes through this filter too.
        drop(limiters);

        if lines > 0 && kind.target() != module_path!() {
            warn!(event = "lines_left_out", lines, "left out {lines} lines like the next");
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_lines_gets_its_burst_and_then_its_rate_and_all_are_counted() {
        let start = Instant::now();
        let mut limiter = RateLimiter { next_allowed: start, left_out: 0 };
        let passed: Vec<_> =
            (0..10_000).filter_map(|n| limiter.admit(start + Duration::from_millis(n), || true)).collect();
        assert_eq!(passed.len(), 300 + 99);
        assert_eq!(passed.len() as u64 + passed.iter().sum::<u64>() + limiter.left_out, 10_000);
    }
}
