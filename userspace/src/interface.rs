//! What the kernel says about a network interface.
