//! The real shards, store and clients in one process, on the SDK's test kit. Time passes only in [`TestWorld::tick`].
//!
//! **Internal.** Anything here may change in any release.

mod client;
mod experience;
mod link;
mod postgres;
mod proxy;
mod scripted_shard;
mod world;

pub use self::postgres::PostgresServer;
pub use client::{LinkBytes, PORT, TestClient};
pub use experience::{Experience, quantile};
pub use link::LinkProfile;
pub use proxy::DelayingProxy;
pub use scripted_shard::ScriptedShard;
pub use world::{SEED, TestNode, TestWorld};
