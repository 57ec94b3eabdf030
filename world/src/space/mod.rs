//! Where things are. A position is in metres from the Earth's centre (ECEF), unless its type says otherwise.

mod cells;
mod geodesy;
mod octree;

pub use cells::{Cell, ChunkId, MAX_SHARDS, Owners};
pub use geodesy::{Frame, Geodetic, Vertical};
pub use octree::Octree;
