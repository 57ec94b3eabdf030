//! Timing a shard's ticks, for `--report` and for the load that the shard tells the others.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use net64_world::shard::{Shard, Stats};
use net64_world::sim::Tick;

use super::log;

/// The weight of each tick in the running mean of the load.
const LOAD_WEIGHT: f64 = 0.02;

pub struct TickMeter {
    shard_index: u8,
    /// The ticks between two reports, if there are to be any.
    report_period: Option<u32>,
    /// The share of each tick's period that the shard is busy, as a running mean.
    load: f64,
    /// How long each tick since the last report took, in microseconds.
    times_us: Histogram<u32>,
    /// The ticks that have begun since the last report, including those that were skipped.
    ticks_elapsed: u32,
    last_reported: Stats,
}

impl TickMeter {
    pub fn new(shard_index: u8, report_period: Option<u32>) -> Result<Self> {
        let times_us = Histogram::new_with_max(60_000_000, 2)?;
        Ok(Self { shard_index, report_period, load: 0.0, times_us, ticks_elapsed: 0, last_reported: Stats::default() })
    }

    /// Records a tick that took `time`, and that began `ticks_elapsed` ticks after the one before.
    pub fn record(&mut self, time: Duration, ticks_elapsed: u32, shard: &mut Shard) {
        self.load += LOAD_WEIGHT * (time.div_duration_f64(Tick::PERIOD).min(1.0) - self.load);
        shard.set_load((100.0 * self.load) as u8);

        self.times_us.saturating_record(time.as_micros() as u64);
        self.ticks_elapsed = self.ticks_elapsed.saturating_add(ticks_elapsed);
        if self.report_period.is_some_and(|period| self.ticks_elapsed >= period) {
            self.report(shard);
        }
    }

    fn report(&mut self, shard: &Shard) {
        let stats = shard.stats().since(&self.last_reported);
        let seconds = f64::from(self.ticks_elapsed) / f64::from(Tick::RATE);
        let mean = |sum: u64, count: u64| sum as f64 / count.max(1) as f64;
        log(format_args!(
            "shard={} players={} tick_p50_us={} tick_p99_us={} ticks_skipped={} snapshots_a_second={:.0} in_view={:.1} \
             snapshot_bytes={:.0} update_bytes={:.2} lost_inputs={} hand_offs={}",
            self.shard_index,
            shard.characters().count(),
            self.times_us.value_at_quantile(0.5),
            self.times_us.value_at_quantile(0.99),
            u64::from(self.ticks_elapsed).saturating_sub(self.times_us.len()),
            stats.snapshots as f64 / seconds,
            mean(stats.in_view, stats.snapshots),
            mean(stats.bytes, stats.snapshots),
            mean(stats.update_bytes, stats.updates),
            stats.lost_inputs,
            stats.hand_offs,
        ));

        self.last_reported = shard.stats();
        self.times_us.reset();
        self.ticks_elapsed = 0;
    }
}
