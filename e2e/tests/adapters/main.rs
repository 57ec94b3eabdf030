//! Each adapter behind the shipped router, with its library's stock client.

/// Runs each of these functions of a `Setup` as a test across XDP, and as another that needs no privileges.
macro_rules! on_xdp_and_sockets {
    ($($test:ident),* $(,)?) => {$(
        net64_e2e::on_setups!($test: xdp Xdp, socket Socket);
    )*};
}

mod common;
mod ecn_counter;
mod enet;
mod quinn;
mod renet;
