//! Painting each layer.

use glam::{DVec2, DVec3, Vec3};

use super::compositor::Image;
use super::palette;
use crate::sim::Terrain;
use crate::space::{Frame, Geodetic};

/// The colour of the ground at some heights, in metres.
const RELIEF: [(f64, Vec3); 7] = [
    (-30.0, Vec3::new(0.04, 0.10, 0.26)),
    (-0.5, Vec3::new(0.13, 0.33, 0.50)),
    (0.5, Vec3::new(0.52, 0.48, 0.33)),
    (6.0, Vec3::new(0.20, 0.40, 0.18)),
    (35.0, Vec3::new(0.12, 0.28, 0.14)),
    (55.0, Vec3::new(0.36, 0.32, 0.26)),
    (75.0, Vec3::new(0.62, 0.62, 0.64)),
];
const ROCK: Vec3 = Vec3::splat(0.42);

/// Rocks are drawn only up to this many metres to a pixel. Beyond that they would be noise.
const MAX_ROCK_SCALE: f64 = 2.5;

/// A dot on the map, which stands for an entity.
#[derive(Clone, Copy, Debug)]
pub struct Marker {
    pub position: DVec3,
    pub colour: [f32; 3],
    pub heading: DVec3,
    /// The length of the tail, which points away from the heading.
    pub tail_pixels: u8,
}

/// A camera that looks straight down, with north at the top.
pub(super) struct Camera {
    frame: Frame,
    /// The metres to a pixel.
    scale: f64,
    pub(super) width: usize,
    height: usize,
}

impl Camera {
    pub(super) fn new(centre: DVec3, scale: f64, width: usize, height: usize) -> Self {
        Self { frame: Frame::at(Geodetic { height: 0.0, ..Geodetic::of_ecef(centre) }), scale, width, height }
    }

    pub(super) fn pixels(&self) -> usize {
        self.width * self.height
    }

    fn middle(&self) -> DVec2 {
        DVec2::new(self.width as f64, self.height as f64) / 2.0
    }

    /// Returns the point in the world that each pixel shows, row by row.
    pub(super) fn points(&self) -> impl Iterator<Item = DVec3> {
        (0..self.pixels()).map(|pixel| {
            let at = DVec2::new((pixel % self.width) as f64, (pixel / self.width) as f64);
            let local = (at + 0.5 - self.middle()) * self.scale;
            self.frame.to_ecef(DVec3::new(local.x, -local.y, 0.0))
        })
    }

    fn pixel_of(&self, point: DVec3) -> Option<usize> {
        let local = self.frame.to_local(point);
        let at = DVec2::new(local.x, -local.y) / self.scale + self.middle();
        let is_in_sight = at.cmpge(DVec2::ZERO).all() && at.cmplt(2.0 * self.middle()).all() && local.z.abs() < 1e5;
        is_in_sight.then(|| at.y as usize * self.width + at.x as usize)
    }

    /// Returns the pixels to the left of a pixel and above it. At an edge, the pixel itself stands in.
    fn before(&self, pixel: usize) -> [usize; 2] {
        [pixel - usize::from(!pixel.is_multiple_of(self.width)), pixel.checked_sub(self.width).unwrap_or(pixel)]
    }
}

/// Paints the ground, coloured by height and lit from the north-west.
pub(super) fn terrain(image: &mut Image, camera: &Camera, terrain: Terrain) {
    image.clear(camera.pixels());
    let heights: Vec<_> = camera.points().map(|point| terrain.height(point)).collect();
    for (pixel, (point, &height)) in camera.points().zip(&heights).enumerate() {
        let above = RELIEF.partition_point(|&(level, _)| level < height).clamp(1, RELIEF.len() - 1);
        let (low, from) = RELIEF[above - 1];
        let (high, to) = RELIEF[above];
        let has_rock = camera.scale <= MAX_ROCK_SCALE && terrain.rock_at(point).is_some();
        let colour =
            if has_rock { ROCK } else { from.lerp(to, ((height - low) / (high - low)).clamp(0.0, 1.0) as f32) };
        let rise: f64 = camera.before(pixel).iter().map(|&other| height.max(0.0) - heights[other].max(0.0)).sum();
        let light = 1.0 + (1.2 * rise / camera.scale).clamp(-0.45, 0.45) as f32;
        image.set(pixel, (colour * light).into(), 1.0);
    }
}

/// Paints each region faintly in its shard's colour, with a line along the borders.
pub(super) fn owners(image: &mut Image, camera: &Camera, owners: &[u8]) {
    image.clear(camera.pixels());
    for (pixel, &owner) in owners.iter().enumerate() {
        if camera.before(pixel).iter().any(|&other| owners[other] != owner) {
            image.set(pixel, [0.0; 3], 0.55);
        } else {
            image.set(pixel, palette::shard_colour(owner), 0.1);
        }
    }
}

/// Paints red stripes, which grow stronger as a shard gets busier.
pub(super) fn load(image: &mut Image, camera: &Camera, owners: &[u8], loads: &[u8]) {
    image.clear(camera.pixels());
    let is_on_stripe = |pixel: usize| (pixel % camera.width + pixel / camera.width).is_multiple_of(6);
    for (pixel, &owner) in owners.iter().enumerate().filter(|&(pixel, _)| is_on_stripe(pixel)) {
        // The load is rounded, so that one that wavers does not send the whole screen again.
        let load = loads.get(usize::from(owner)).map_or(0, |load| (*load).min(100) / 5 * 5);
        image.set(pixel, [1.0, 0.15, 0.1], 0.008 * f32::from(load));
    }
}

/// Paints the markers. Later ones cover earlier ones, and every head covers every tail.
pub(super) fn entities(image: &mut Image, camera: &Camera, markers: &[Marker]) {
    image.clear(camera.pixels());
    let mut dot = |point, colour, opacity| {
        if let Some(pixel) = camera.pixel_of(point) {
            image.set(pixel, colour, opacity);
        }
    };

    for &Marker { position, colour, heading, tail_pixels } in markers {
        for back in (1..=tail_pixels).rev() {
            dot(position - heading * camera.scale * f64::from(back), colour, 0.6 / f32::from(back));
        }
    }
    for marker in markers {
        dot(marker.position, marker.colour, 1.0);
    }
}
