//! What the XDP program and its loader agree on.
