//! The XDP program and its loader, tried in the running kernel.

mod frame;
mod guard;
mod kernel;
mod lease;
mod lists;
mod loader;
mod steering;
