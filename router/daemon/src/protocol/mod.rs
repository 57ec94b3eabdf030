//! What a router and its operator's tools say to each other on the admin socket, and the client's side of that.

pub mod admin;
pub mod capture;
pub(crate) mod channel;
pub(crate) mod connect;
pub mod lists;
pub mod status;
