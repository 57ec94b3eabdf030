//! Tests of the kit, and through it of the engine and the SDK together.

mod backlogs;
mod chaos;
mod ip_headers;
mod network;
mod receiving;
mod rooms;
