//! Internal to Net64: the router's threads and control sockets.
