//! A lock-free MPMC ring in shared memory that survives the death of any participant.
