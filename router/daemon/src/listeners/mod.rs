//! The router's listening sockets, and who may use them.
//!
//! Nodes attach at the control path, which grants nothing else. Operators use the same path with `.admin` added.

mod control_path;
mod listener;
mod lock;
mod sockets;
mod users;
mod waiting;

pub(crate) use control_path::ControlPath;
pub(crate) use sockets::{Listeners, Role, SharedListeners};
pub(crate) use users::AllowedUsers;
pub(crate) use waiting::{AdminCall, Call, CallerId, WaitingCallers};
