//! Drawing the world from above, in a terminal. Each character cell is two pixels.

mod compositor;
mod layers;
mod palette;

pub use compositor::Program;
use compositor::{Image, Layer};
use glam::DVec3;
use layers::Camera;
pub use layers::Marker;
pub use palette::{Colours, shard_colour};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use crate::sim::Terrain;
use crate::space::Owners;

/// What there is to draw.
pub struct MapContent<'a> {
    pub centre: DVec3,
    pub metres_per_pixel: f64,
    pub terrain: Terrain,
    pub owners: Owners,
    /// The share of the time that each shard is busy, in per cent.
    pub loads: &'a [u8],
    pub markers: &'a [Marker],
}

/// Everything that the layers of terrain and of owners depend on.
#[derive(Clone, Copy, PartialEq)]
struct Background {
    centre: DVec3,
    metres_per_pixel: f64,
    area: Rect,
    seed: u64,
    shards: u8,
}

pub struct Map {
    program: Program,
    colours: Colours,
    /// The image of each [`Layer`].
    layers: [Image; Layer::ALL.len()],
    hidden: [bool; Layer::ALL.len()],
    /// What the terrain and the owners were last painted for. They are painted again only when that changes.
    background: Option<Background>,
    /// The shard that owns each pixel.
    owners: Vec<u8>,
}

impl Map {
    pub fn new(program: Program, colours: Colours) -> Self {
        Self {
            program,
            colours,
            layers: Default::default(),
            hidden: Default::default(),
            background: None,
            owners: Vec::new(),
        }
    }

    /// Hides or shows the layer with this number, from zero.
    pub fn toggle(&mut self, layer: usize) {
        if let Some(is_hidden) = self.hidden.get_mut(layer) {
            *is_hidden = !*is_hidden;
        }
    }

    pub fn draw(&mut self, content: &MapContent<'_>, area: Rect, buffer: &mut Buffer) {
        let &MapContent { centre, metres_per_pixel, .. } = content;
        let camera = Camera::new(centre, metres_per_pixel, area.width.into(), 2 * usize::from(area.height));
        let [terrain, owners, load, entities] = &mut self.layers;

        let background =
            Background { centre, metres_per_pixel, area, seed: content.terrain.seed, shards: content.owners.count() };
        if self.background != Some(background) {
            self.background = Some(background);
            self.owners = camera.points().map(|point| content.owners.at(point)).collect();
            layers::terrain(terrain, &camera, content.terrain);
            layers::owners(owners, &camera, &self.owners);
        }
        layers::load(load, &camera, &self.owners, content.loads);
        layers::entities(entities, &camera, content.markers);

        let shown = std::array::from_fn(|layer| (!self.hidden[layer]).then_some(&self.layers[layer]));
        let pixels = self.program.run(shown, camera.pixels());
        for position in area.positions() {
            let at = usize::from(position.y - area.y) * 2 * camera.width + usize::from(position.x - area.x);
            let upper = self.colours.nearest(pixels[at]);
            let lower = self.colours.nearest(pixels[at + camera.width]);
            buffer[position].set_char('▀').set_fg(upper).set_bg(lower);
        }
    }
}
