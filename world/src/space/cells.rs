//! Dividing the planet into chunks and regions, and the regions among the shards.
//!
//! The surface is projected on a cube, and each face is a grid. So the poles and the date line are places like any
//! other. A cell is about half as wide at a corner of the cube as in the middle of a face.

use glam::DVec3;
use serde::{Deserialize, Serialize};

use super::geodesy::Vertical;

/// The most shards that a world can have. A set of shards is a `u64` with a bit for each.
pub const MAX_SHARDS: u8 = 64;

/// A face has two to this power of chunks along each edge, so a chunk is at most 195 m wide.
const CHUNK_BITS: u32 = 16;

/// A face has two to this power of regions along each edge, so a region is at most 1,560 m wide.
const REGION_BITS: u32 = 13;

/// One square of a grid on the cube.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    /// The index of the axis that goes through the face, plus 3 if the face is on its negative side.
    face: u32,
    column: u32,
    row: u32,
    bits: u32,
}

impl Cell {
    /// Returns the cell that a point is over, in the grid that has two to the power `bits` cells along each edge.
    pub fn of(point: DVec3, bits: u32) -> Self {
        let axis = point.abs().max_position();
        let depth = point[axis];
        let half = f64::from(1_u32 << (bits - 1));
        let index = |along: usize| {
            let on_face = point[(axis + along) % 3] / depth.abs();
            (((on_face + 1.0) * half) as u32).min((1 << bits) - 1)
        };
        let face = axis as u32 + if depth < 0.0 { 3 } else { 0 };
        Self { face, column: index(1), row: index(2), bits }
    }

    /// Returns the direction from the planet's centre to the cell's middle.
    pub fn middle(self) -> DVec3 {
        let axis = self.face as usize % 3;
        let half = f64::from(1_u32 << (self.bits - 1));
        let mut point = DVec3::splat(if self.face < 3 { 1.0 } else { -1.0 });
        point[(axis + 1) % 3] = (f64::from(self.column) + 0.5) / half - 1.0;
        point[(axis + 2) % 3] = (f64::from(self.row) + 0.5) / half - 1.0;
        point.normalize()
    }

    /// Returns a number that no other cell of the same grid has. Saved worlds name their chunks by it.
    pub fn number(self) -> u64 {
        (u64::from(self.face) << self.bits | u64::from(self.column)) << self.bits | u64::from(self.row)
    }
}

/// A chunk, which is the unit in which the world is loaded and saved. Each chunk lies in one region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChunkId(pub u64);

impl ChunkId {
    pub fn of(point: DVec3) -> Self {
        Self(Cell::of(point, CHUNK_BITS).number())
    }
}

/// Which shard owns each region. Shards take turns along a row, so a crowd that spans a few regions spans a few shards.
#[derive(Clone, Copy, Debug)]
pub struct Owners {
    shards: u32,
    /// How many turns each row is ahead of the one before.
    stagger: u32,
}

impl Owners {
    pub fn new(shards: u8) -> Self {
        let shards = u32::from(shards.clamp(1, MAX_SHARDS));
        Self { shards, stagger: shards.isqrt() }
    }

    pub fn count(self) -> u8 {
        self.shards as u8
    }

    /// Returns the shard that owns the region that a point is over.
    pub fn at(self, point: DVec3) -> u8 {
        let Cell { face, column, row, .. } = Cell::of(point, REGION_BITS);
        ((face + column + row * self.stagger) % self.shards) as u8
    }

    /// Returns the set of the shards that own ground within `reach` of a point, and perhaps others within twice that.
    /// It probes points around, and `reach` must be under 250 m so that no region fits between two probes.
    pub fn near(self, point: DVec3, reach: f64) -> u64 {
        let axis = point.abs().max_position();
        let add_owner = |set: u64, probe| set | 1 << self.at(probe);

        // Across an edge of the cube the rows are bent, so there it takes many probes.
        let off_centre = point[(axis + 1) % 3].abs().max(point[(axis + 2) % 3].abs());
        if off_centre > point[axis].abs() - 2.0 * reach {
            return Vertical::grid(point, reach / 4.0, 6).fold(0, add_owner);
        }

        // Elsewhere nine will do, in line with the face's own rows, which are closer together towards its edges.
        let step = |along: usize| {
            let slope = point[(axis + along) % 3] / point[axis];
            DVec3::AXES[(axis + along) % 3] * reach * (1.0 + slope * slope).sqrt()
        };
        let across = step(1);
        let along = step(2);
        let probes =
            [-1.0, 0.0, 1.0].into_iter().flat_map(|x| [-1.0, 0.0, 1.0].map(|y| point + across * x + along * y));
        probes.fold(0, add_owner)
    }
}
