//! The reference world as real processes, behind the shipped router.

mod folder;
mod outages;
mod party;
mod processes;
mod terminal;
