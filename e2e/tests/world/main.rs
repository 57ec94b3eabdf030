//! The reference world as real processes, behind the shipped router.

mod folder;
mod processes;
mod terminal;
