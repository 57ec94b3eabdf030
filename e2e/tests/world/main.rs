//! The reference world as real processes, behind the shipped router.

mod processes;
mod terminal;
