//! The sessions that live on one loop, found by their flow.

mod index;
mod table;

pub(crate) use index::SlotHasher;
pub(crate) use table::{FlowTable, LocalSession, Scan};
