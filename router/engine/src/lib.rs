//! Internal to Net64: the router's decisions, over plain memory.
