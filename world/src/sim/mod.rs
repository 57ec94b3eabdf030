//! How things move.
//!
//! The same inputs give the same bits on every machine. All arithmetic is `f64` addition, multiplication, division and
//! square roots, whose results IEEE 754 fixes, and each step ends by rounding the state to integers.

mod body;
mod entity;
mod input;
pub mod journal;
mod random;
mod sample;
mod shot;
mod state;
mod terrain;
mod tick;

pub use body::{Body, GRAVITY, Mode};
pub use entity::{EntityId, ItemId, Kind};
pub use input::Input;
pub use random::Random;
pub(crate) use sample::Orientation;
pub use sample::Sample;
pub use shot::Shot;
pub use state::{Change, Simulation};
pub use terrain::Terrain;
pub use tick::{STEP, Tick};
