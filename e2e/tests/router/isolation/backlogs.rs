//! An isolated node is kept as much as a trusted one.

use net64_e2e::{Setup, freeze, on_every_backend, random_bytes};
use rustix::process::Signal;

use super::{ALICE, Host};

on_every_backend!(a_backlog_of_large_datagrams_is_echoed_whole);

fn a_backlog_of_large_datagrams_is_echoed_whole(setup: Setup) {
    let Some(host) = Host::start(setup, "--pending-timeout off") else { return };
    let echo = host.echo(ALICE, "");
    let client = host.router.client();
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&client.0, 4 << 20).unwrap();
    client.assert_echo(64);

    freeze(&echo);
    let before = host.router.status().packets.received;
    let lens = 2100..2180;
    for len in lens.clone() {
        client.send(&random_bytes(len));
    }
    host.router.wait_for("the backlog", |status| status.packets.received == before + lens.len() as u64);
    echo.signal(Signal::CONT);

    // veth may reorder the packets of a thread that changes cores.
    let mut echoes: Vec<_> = lens.clone().map(|_| client.recv()).collect();
    echoes.sort_by_key(Vec::len);
    assert!(echoes.into_iter().eq(lens.map(random_bytes)));
}
