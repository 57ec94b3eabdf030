//! Where an entity is drawn.

use glam::{DQuat, DVec3};

#[derive(Clone, Copy, Debug)]
pub struct Pose {
    pub position: DVec3,
    pub orientation: DQuat,
}
