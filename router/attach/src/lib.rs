//! What it takes to let a node attach: the frame areas that are shared with it, and the handshake that hands them over.
//!
//! **Internal.** Anything here may change in any release.

#![warn(missing_docs)]

pub mod clock;
pub mod handshake;
pub mod own_memory;
pub mod umem;
