//! The router's listening sockets, and the callers that wait at them.
//!
//! Nodes attach at the control path, which grants nothing else. Operators use the same path with `.admin` added.

mod control_path;
mod listener;
mod lock;
mod sockets;
mod waiting;

pub(crate) use control_path::ControlPath;
pub(crate) use sockets::{Listeners, Role, SharedListeners};
pub(crate) use waiting::{AdminCall, Call, CallerId, WaitingCallers};
