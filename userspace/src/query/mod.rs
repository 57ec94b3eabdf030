//! Questions about this host, mostly for diagnosis. None changes anything, and all are about the calling thread's
//! network namespace.

pub mod device;
pub mod filters;
pub mod neighbours;
pub mod probe;
pub mod traffic_control;
