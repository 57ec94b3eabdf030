//! What replication costs, and what a player gets for it. Time is simulated, so the figures do not depend on the
//! machine.

use std::time::Duration;

use anyhow::Result;
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use net64_world::client::Habits;
use net64_world::shard::Settings;
use net64_world::space::Geodetic;
use net64_world::store::Spawn;
use net64_world_harness::{Experience, LinkProfile, TestWorld, quantile};

const PLAYERS: usize = 200;

/// Returns a world full of bots around the corner of four regions, so that there are ghosts and hand-offs.
fn busy_world(link: LinkProfile, habits: impl Fn(usize) -> Habits) -> TestWorld {
    let spawn = Spawn { centre: Geodetic::default(), radius: crate::radius_for(PLAYERS) };
    let mut world = TestWorld::new(1, Settings { shards: 4, ..Settings::default() }, spawn);
    world.fill(PLAYERS, link, habits);
    world.run(10.0);
    world
}

fn flyer(number: usize) -> Habits {
    Habits { flies: true, fires: 0.0, places: 0.0, ..crate::habits(number) }
}

pub fn measure(run: &Run, targets: &mut Targets) -> Result<()> {
    measure_update_sizes(run, targets)?;
    measure_experience(run)
}

fn measure_update_sizes(run: &Run, targets: &mut Targets) -> Result<()> {
    println!("\n## {PLAYERS} flyers that keep turning and accelerating, for 30 s\n");
    let mut rows = Vec::new();
    for milliseconds in [20, 100, 250, 1000] {
        run.check_interrupt()?;
        let link = LinkProfile { round_trip: Duration::from_millis(milliseconds), ..LinkProfile::ORDINARY };
        let stats = busy_world(link, flyer).measure(30.0);

        let each = stats.update_bytes as f64 / stats.updates as f64;
        let mut row = vec![milliseconds.to_string(), format!("{each:.2}")];
        for total in [stats.updates, stats.in_view, stats.bytes] {
            row.push(format!("{:.2}", total as f64 / stats.snapshots as f64));
        }
        rows.push(row);
        if milliseconds == 100 {
            targets.judge("Bytes an update, at 100 ms and 5% loss", &Summary::of([each]), Bound::AtMost(7.0));
        }
    }
    print_table(
        &["round trip, ms, with 5% loss", "bytes an update", "updates a snapshot", "in view", "bytes a snapshot"],
        &rows,
    );
    Ok(())
}

/// Formats the median, the 99th percentile and the largest of a sorted list.
fn spread(sorted: &[f64]) -> String {
    format!("{:.2}, {:.2}, {:.2}", quantile(sorted, 0.5), quantile(sorted, 0.99), quantile(sorted, 1.0))
}

fn measure_experience(run: &Run) -> Result<()> {
    println!("\n## What a flyer is shown for two minutes, in metres: median, 99th percentile and most\n");
    let mut rows = Vec::new();
    let links = [("100 ms, 5% loss", LinkProfile::ORDINARY), ("1,000 ms, 10% loss, 10 KB/s", LinkProfile::DREADFUL)];
    for (name, link) in links {
        run.check_interrupt()?;
        // Everybody fires each second, so that the player is hit and corrected.
        let mut world = busy_world(LinkProfile::ORDINARY, |number| Habits { fires: 1.0, ..crate::habits(number) });
        let player = world.join("player", Some(flyer(0)), true, link);
        world.until_all_play();
        world.run(5.0);

        let experience = Experience::of(&mut world, player, 120.0);
        rows.push(vec![
            name.to_owned(),
            spread(&experience.flyer_errors),
            spread(&experience.walker_errors),
            spread(&experience.jumps),
            spread(&experience.own_errors),
            spread(&experience.own_jumps),
            experience.corrections.to_string(),
            format!("{:.1}", experience.snapshots_per_second),
            format!("{:.0}; {:.0}", experience.bytes_up_per_second, experience.bytes_down_per_second),
            experience.longest_backlog.as_millis().to_string(),
        ]);
    }
    let header = [
        "link",
        "flyers' error",
        "walkers' error",
        "their jump a frame",
        "own error",
        "own jump",
        "corrections",
        "snapshots a second",
        "bytes a second up; down",
        "longest queue, ms",
    ];
    print_table(&header, &rows);
    Ok(())
}
