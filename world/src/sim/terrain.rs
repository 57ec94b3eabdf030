//! The ground, which is a function of the world's seed and is never stored or sent.

use glam::{DMat3, DVec3};

use super::Random;
use crate::space::{Cell, Vertical};

/// The width and the height of each size of hill, in metres.
const HILLS: [(f64, f64); 3] = [(700.0, 55.0), (210.0, 16.0), (60.0, 3.0)];
const MEAN_HEIGHT: f64 = 16.0;

/// A rotation that turns the noise's lattice away from the axes, along which it would show.
const SKEW: DMat3 = DMat3::from_cols_array(&[0.0, 0.8, 0.6, -0.8, 0.36, -0.48, -0.6, -0.48, 0.64]);

/// The size of the cells that can have a rock in the middle. They are 6 to 12 m wide.
const ROCK_CELL_BITS: u32 = 20;
/// One such cell in this many has a rock.
const ROCK_RARITY: u64 = 24;
const ROCK_HEIGHT: f64 = 1.2;

/// A rock's radius plus a body's. That fits within the narrowest cell, so a body can touch only one rock.
const ROCK_REACH: f64 = 2.0;

/// The highest step that a body walks up or down.
pub(super) const STEP_HEIGHT: f64 = 0.4;

#[derive(Clone, Copy, Debug)]
pub struct Terrain {
    pub seed: u64,
}

/// Where a body ends up that tries to be at some position.
pub struct Footing {
    /// The position, moved sideways out of any rock.
    pub position: DVec3,
    pub up: DVec3,
    /// How far the position is above what the body would stand on.
    pub clearance: f64,
}

impl Terrain {
    /// Returns the height of the land below a point. Where that is negative there is sea, which is frozen.
    pub fn height(self, point: DVec3) -> f64 {
        let Vertical { up, height } = Vertical::at(point);
        self.height_at_surface(point - up * height)
    }

    fn height_at_surface(self, surface: DVec3) -> f64 {
        let turned = SKEW * surface;
        HILLS.iter().fold(MEAN_HEIGHT, |sum, &(width, height)| sum + height * self.noise(turned * (1.0 / width)))
    }

    /// Returns smooth value noise, from -1 to 1.
    fn noise(self, point: DVec3) -> f64 {
        let corner = point.floor();
        let within = point - corner;
        let [x, y, z] = corner.to_array().map(|number| number as i64 as u64);
        let weight = within * within * (3.0 - 2.0 * within);

        let base = self.seed.wrapping_add(x).wrapping_add(y << 21).wrapping_add(z << 42);
        let at = |offset: u64| Random::new(base.wrapping_add(offset), &[]).signed();
        let mix = |from: f64, to: f64, weight: f64| from + (to - from) * weight;
        let edge = |offset| mix(at(offset), at(offset + 1), weight.x);
        let side = |offset| mix(edge(offset), edge(offset + (1 << 21)), weight.y);
        mix(side(0), side(1 << 42), weight.z)
    }

    /// If a point is over a rock, returns the level offset from the rock's middle to the point.
    pub fn rock_at(self, point: DVec3) -> Option<DVec3> {
        let cell = Cell::of(point, ROCK_CELL_BITS);
        let has_rock = Random::new(self.seed, &[cell.number()]).bits().is_multiple_of(ROCK_RARITY);
        if !has_rock {
            return None;
        }
        let offset = point.reject_from_normalized(cell.middle());
        (offset.length() < ROCK_REACH).then_some(offset)
    }

    pub fn footing(self, position: DVec3) -> Footing {
        let Vertical { up, height } = Vertical::at(position);
        let clearance = height - self.height_at_surface(position - up * height).max(0.0);
        match self.rock_at(position) {
            None => Footing { position, up, clearance },
            Some(_) if clearance > ROCK_HEIGHT - STEP_HEIGHT => {
                Footing { position, up, clearance: clearance - ROCK_HEIGHT }
            }
            Some(away) => {
                let outside = away.normalize_or(up.any_orthonormal_vector()) * ROCK_REACH;
                Footing { position: position - away + outside, up, clearance }
            }
        }
    }

    /// Returns the place to stand that is below or above a point.
    pub fn ground(self, point: DVec3) -> DVec3 {
        let land = |point| {
            let Footing { position, up, clearance } = self.footing(point);
            position - up * clearance
        };
        land(land(point))
    }
}
