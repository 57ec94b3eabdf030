//! Each way to get Net64 onto a host, tried outside the checkout.
//!
//! The ignored tests are slow or need the Debian package. `cargo xtask dist --check` runs them.

mod crates;
mod deb;
mod dependencies;
mod install;
mod outside;
mod sdk;
mod units;
