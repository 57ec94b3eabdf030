//! The router on a guest's NICs. `cargo xtask vm` boots the guests and runs these tests in them, one at a time.

mod guest;
mod load;

mod memory;
mod packets;
mod privileges;
mod queues;
mod recovery;
mod stacked;
mod tuning;
