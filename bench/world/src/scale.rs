//! One shard's tick, as its players grow. The clients and the router's engine take turns with the shard on its core, so
//! it starts each tick with cold caches, and no load generator limits how many players there can be.

use anyhow::{Result, ensure};
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use net64_world::shard::{Settings, VIEW_RANGE};
use net64_world::sim::Tick;
use net64_world::store::Spawn;
use net64_world_harness::{LinkProfile, TestWorld, quantile};

const TICKS: u32 = 10 * Tick::RATE;

struct Case {
    players: usize,
    name: &'static str,
    spawn: Spawn,
    settings: Settings,
}

impl Case {
    fn spread(players: usize) -> Self {
        Self { players, name: "spread", spawn: crate::spawn_for(players), settings: Settings::default() }
    }

    fn spread_at_full_rate(players: usize) -> Self {
        let settings = Settings { near: 2.0 * VIEW_RANGE, ..Settings::default() };
        Self { name: "spread, all in every snapshot", settings, ..Self::spread(players) }
    }

    fn crowd(players: usize) -> Self {
        let spawn = Spawn { radius: 50.0, ..crate::spawn_for(players) };
        Self { name: "in one crowd", spawn, ..Self::spread(players) }
    }
}

pub fn measure(run: &Run, targets: &mut Targets, most_players: usize) -> Result<()> {
    println!("\n## One shard's tick with its events, in milliseconds, over {TICKS} ticks\n");
    let cases = [
        Case::spread(1000),
        Case::spread_at_full_rate(1000),
        Case::spread(2000),
        Case::spread(5000),
        Case::spread(10_000),
        Case::crowd(1000),
        Case::crowd(2000),
        Case::crowd(4000),
    ];

    let mut rows = Vec::new();
    for Case { players, name, spawn, settings } in cases.into_iter().filter(|case| case.players <= most_players) {
        run.check_interrupt()?;
        let mut world = TestWorld::new(1, settings, spawn);
        world.fill(players, LinkProfile::ORDINARY, crate::habits);
        world.run(6.0);

        let before = world.stats();
        let mut times = Vec::new();
        for _ in 0..TICKS {
            world.tick();
            times.push(1e3 * world.busy[0].as_secs_f64());
        }
        times.sort_by(f64::total_cmp);
        let stats = world.stats().since(&before);

        let rate = stats.snapshots as f64 / players as f64 * f64::from(Tick::RATE) / f64::from(TICKS);
        ensure!(rate > 19.5, "{players} players got only {rate:.1} snapshots a second each");
        let in_view = stats.in_view as f64 / stats.snapshots as f64;
        let median = quantile(&times, 0.5);
        let p99 = quantile(&times, 0.99);

        let mut row = vec![format!("{players} {name}")];
        for figure in [in_view, rate, median, p99, 1e3 * median / players as f64] {
            row.push(format!("{figure:.2}"));
        }
        rows.push(row);
        if players == 1000 && name.starts_with("spread") {
            let title = format!("p99 tick in ms, {players} {name}");
            targets.judge(&title, &Summary::of([p99]), Bound::AtMost(crate::HALF_A_TICK));
        }
    }
    print_table(&["players", "in view", "snapshots a second", "p50", "p99", "µs a player"], &rows);
    Ok(())
}
