//! The Net64 SDK: write a game server that runs behind the Net64 router.
