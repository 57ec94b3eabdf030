//! Loads the XDP program and keeps its maps.
