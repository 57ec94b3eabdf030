//! What outlives a router, in files beside its control socket. Only its user can open them, and a clean exit
//! removes them.
//!
//! | added to the path | holds |
//! |---|---|
//! | `.state` | The [`SavedState`], in JSON. It is replaced whole when a node comes or goes, or is drained |
//! | `.sessions` | The engine's session file, which is mapped |
//! | `.nodes` | No bytes. Each trusted node's descriptor of it holds a lock at an offset of its own, which ends with its process |
//! | `.nodes.N` | No bytes. The isolated node in slot N holds its lock here |

mod bindings;
mod files;
mod presence;
mod private_file;
mod saved;

pub(crate) use bindings::Bindings;
pub use files::has_saved_state;
pub(crate) use files::{LastRouter, StateFiles, read_all};
pub(crate) use presence::PresenceFiles;
pub(crate) use saved::{NodeRecord, OwnedKey, PreviousState, SavedState};
