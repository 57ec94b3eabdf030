//! `net64 exec`: unmodified programs under the preload library.

mod calls;
mod games;
mod hosting;
mod kit;
mod routers;
mod runtimes;
