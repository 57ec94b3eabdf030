//! One tick of a spatial index: every player moves, and some ask who is near.
//!
//! Each rival is measured both ways, moving its points and building itself afresh, and is judged by the better.

use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use glam::{DVec3, IVec3};
use kiddo::{ImmutableKdTree, MutableKdTree, SquaredEuclidean};
use net64_bench_kit::{Bound, Run, Summary, Targets, print_table};
use net64_world::shard::VIEW_RANGE;
use net64_world::sim::STEP;
use net64_world::space::{Frame, Octree};
use rstar::RTree;
use rstar::primitives::GeomWithData;

const PLAYERS: usize = 10_000;

/// How many different ticks a turn has. It goes through them and back, so that every move is a small one.
const TICKS: usize = 7;

/// An index, as a function that runs one whole tick. It takes every player's position, the players who ask, the radius
/// that they ask about, and the tally of what they find.
type Index = Box<dyn FnMut(&[DVec3], &[usize], f64, &mut Found)>;

/// How many keys some queries have found, and the sum of those keys.
#[derive(Clone, Copy, Default)]
struct Found {
    count: u64,
    sum: u64,
}

impl Found {
    #[inline]
    fn add(&mut self, key: u32) {
        self.count += 1;
        self.sum += u64::from(key);
    }

    /// Whether two tallies are about the same. The octree is exact only to a millimetre, so it may differ on a point
    /// that is on the very edge.
    fn agrees_with(self, expected: Self) -> bool {
        self.count.abs_diff(expected.count) <= expected.count / 10_000
            && self.sum.abs_diff(expected.sum) <= expected.sum / 10_000
    }
}

/// What one index did in one turn.
#[derive(Clone, Copy)]
struct Turn {
    tick_ms: f64,
    found: Found,
}

fn octree() -> Index {
    let mut tree = Octree::with_capacity(PLAYERS);
    Box::new(move |points, askers, radius, found| {
        for (key, &point) in (0..).zip(points) {
            tree.put(key, point);
        }
        tree.refresh();
        for &asker in askers {
            _ = tree.within(points[asker], radius, |key| {
                found.add(key);
                ControlFlow::Continue(())
            });
        }
    })
}

fn rstar(rebuilds: bool) -> Index {
    let mut tree = RTree::new();
    let mut last = Vec::<GeomWithData<[f64; 3], u32>>::new();
    Box::new(move |points, askers, radius, found| {
        let next: Vec<_> = (0..).zip(points).map(|(key, point)| GeomWithData::new(point.to_array(), key)).collect();
        if rebuilds {
            tree = RTree::bulk_load(next);
        } else if last.is_empty() {
            tree = RTree::bulk_load(next.clone());
            last = next;
        } else {
            for (old, new) in last.iter_mut().zip(next) {
                tree.remove(&std::mem::replace(old, new));
                tree.insert(new);
            }
        }
        for &asker in askers {
            for item in tree.locate_within_distance(points[asker].to_array(), radius * radius) {
                found.add(item.data);
            }
        }
    })
}

fn kiddo_rebuilt() -> Index {
    let mut arrays = Vec::new();
    Box::new(move |points, askers, radius, found| {
        arrays.clear();
        arrays.extend(points.iter().map(DVec3::to_array));
        let tree = ImmutableKdTree::<f64, 3>::new_from_slice(&arrays).expect("the points are finite");
        for &asker in askers {
            tree.query(&arrays[asker])
                .within::<SquaredEuclidean<f64>>(radius * radius)
                .unsorted()
                .visit(|near| found.add(near.item));
        }
    })
}

fn kiddo_moved() -> Index {
    let mut tree = MutableKdTree::<f64, 3>::default();
    let mut last = vec![None; PLAYERS];
    Box::new(move |points, askers, radius, found| {
        for ((key, point), old) in (0..).zip(points).zip(&mut last) {
            if let Some(old) = old.replace(point.to_array()) {
                tree.remove(&old, key);
            }
            tree.add(&point.to_array(), key).expect("the points differ");
        }
        for &asker in askers {
            let centre = points[asker].to_array();
            tree.query(&centre)
                .within::<SquaredEuclidean<f64>>(radius * radius)
                .unsorted()
                .visit(|near| found.add(near.item));
        }
    })
}

/// Returns a grid whose cells are `cell_radii` times the radius wide. It is hashed, as a planet has too many for an
/// array.
fn grid(cell_radii: f64) -> Index {
    let mut cells = HashMap::<IVec3, Vec<(DVec3, u32)>>::default();
    Box::new(move |points, askers, radius, found| {
        let cell_of = |point: DVec3| (point / (cell_radii * radius)).floor().as_ivec3();
        for cell in cells.values_mut() {
            cell.clear();
        }
        for (key, &point) in (0..).zip(points) {
            cells.entry(cell_of(point)).or_default().push((point, key));
        }

        for centre in askers.iter().map(|&asker| points[asker]) {
            let low = cell_of(centre - radius);
            let high = cell_of(centre + radius);
            let rows = (low.x..=high.x).flat_map(|x| (low.y..=high.y).map(move |y| (x, y)));
            let nearby = rows.flat_map(|(x, y)| (low.z..=high.z).map(move |z| IVec3::new(x, y, z)));
            for cell in nearby.filter_map(|at| cells.get(&at)) {
                for &(point, key) in cell {
                    if point.distance_squared(centre) <= radius * radius {
                        found.add(key);
                    }
                }
            }
        }
    })
}

/// Returns each tick's positions. `crowded` of the players are in five crowds of 200 m across.
fn scene(crowded: usize) -> Vec<Vec<DVec3>> {
    let frame = Frame::at(crate::PLACE);
    let mut random = fastrand::Rng::with_seed(1);
    let mut in_disc = |radius: f64| {
        let (sin, cos) = (std::f64::consts::TAU * random.f64()).sin_cos();
        let distance = radius * random.f64().sqrt();
        DVec3::new(cos * distance, sin * distance, 0.0)
    };
    let crowds = [(); 5].map(|()| in_disc(crate::radius_for(PLAYERS)));

    let mut ticks = vec![Vec::new(); TICKS];
    for number in 0..PLAYERS {
        let place =
            if number < crowded { crowds[number % 5] + in_disc(100.0) } else { in_disc(crate::radius_for(PLAYERS)) };
        let flies = number % 2 == 1;
        let height = if flies { 15.0 + in_disc(40.0).length() } else { in_disc(5.0).x };
        let velocity = in_disc(if flies { 50.0 } else { 6.0 });
        for (tick, positions) in ticks.iter_mut().enumerate() {
            positions.push(frame.to_ecef(place + DVec3::Z * height + velocity * STEP * tick as f64));
        }
    }
    ticks
}

pub fn measure(run: &Run, targets: &mut Targets) -> Result<()> {
    println!("\n## A tick of {PLAYERS} moves and their queries, in milliseconds\n");
    let mut rows = Vec::new();
    // A shard asks for each player in one tick of six.
    for (name, crowded, every) in [("spread", 0, 6), ("spread", 0, 1), ("crowded", 8000, 6), ("crowded", 8000, 1)] {
        let ticks = scene(crowded);
        let askers: Vec<_> = (0..PLAYERS).step_by(every).collect();
        let order: Vec<_> = (1..TICKS).chain((0..TICKS - 1).rev()).collect();
        let mut indices = [octree(), rstar(true), rstar(false), kiddo_rebuilt(), kiddo_moved(), grid(1.0), grid(2.0)];
        for index in &mut indices {
            index(&ticks[0], &[], VIEW_RANGE, &mut Found::default());
        }

        let results = run.interleave(&mut indices, |index| {
            let mut found = Found::default();
            let start = Instant::now();
            for &tick in &order {
                index(&ticks[tick], &askers, VIEW_RANGE, &mut found);
            }
            Ok(Turn { tick_ms: 1e3 * start.elapsed().as_secs_f64() / order.len() as f64, found })
        })?;
        let expected = results[1][0].found;
        let all_agree = results.iter().flatten().all(|turn| turn.found.agrees_with(expected));
        ensure!(all_agree, "the indices do not find the same players");

        let time = |index: usize| Summary::by(&results[index], |turn| turn.tick_ms).median;
        let what = format!("{name}, {} queries", askers.len());
        let found_per_query = expected.count / (order.len() * askers.len()) as u64;
        let mut row = vec![what.clone(), found_per_query.to_string(), format!("{:.2}", time(0))];
        for (rival, ways, is_target) in [("rstar", [1, 2], true), ("kiddo", [3, 4], true), ("grid", [5, 6], false)] {
            let best = if time(ways[0]) <= time(ways[1]) { ways[0] } else { ways[1] };
            let ratio = Summary::ratio(&results[0], &results[best], |turn| turn.tick_ms);
            row.extend([format!("{:.2}; {:.2}", time(ways[0]), time(ways[1])), ratio.to_string()]);
            if is_target {
                targets.judge(&format!("Octree over {rival}: {what}"), &ratio, Bound::AtMost(1.0));
            }
        }
        rows.push(row);
    }
    let header = [
        "players",
        "found",
        "octree",
        "rstar rebuilt; moved",
        "ratio",
        "kiddo rebuilt; moved",
        "ratio",
        "grid of 1; 2 radii",
        "ratio",
    ];
    print_table(&header, &rows);
    Ok(())
}
