//! Raw pointers, raw descriptors and the real C library, behind safe faces.

pub(crate) mod inside;
pub(crate) mod message;
pub(crate) mod real;
pub(crate) mod shared_counter;
pub(crate) mod signals;
pub(crate) mod sys;
pub(crate) mod table;
