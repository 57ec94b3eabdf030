//! The crate as its users see it, on real shared memory and with real processes.

mod child;
mod cost;
mod every_instruction;
mod example;
mod kit;
mod properties;
mod setup;
mod signals;
mod waiting;
