//! `--iface` names an interface that lies on top of NICs.

use std::fs;
use std::net::UdpSocket;

use net64_e2e::{Client, Sandbox, TestRouter, drops};
use net64_testbed::{Host, Network};

use crate::guest::{self, assert_serves_by_xdp, run};
use crate::load::Load;

/// Puts a VLAN on the host's interface, and makes that its interface.
fn add_vlan(host: &mut Host, protocol: &str, id: u16) {
    let lower = &host.iface;
    let upper = format!("vlan{id}");
    run(host, &format!("ip link set {lower} up"));
    run(host, &format!("ip link add link {lower} name {upper} type vlan protocol {protocol} id {id}"));
    host.iface = upper;
}

/// Gives each host a bond of two NICs, `server0` and `server1` or `client0` and `client1`, as its interface.
fn bonded_network(settings: &str) -> Network {
    let mut network = guest::bare_network();
    guest::add_second_link(&network);
    for (host, name) in [(&mut network.server, "server"), (&mut network.client, "client")] {
        run(host, &format!("ip link add bond1 type bond miimon 100 {settings}"));
        run(host, &format!("ip link set {name}0 master bond1"));
        run(host, &format!("ip link set {name}1 master bond1"));
        host.iface = "bond1".to_owned();
    }
    network
}

fn sandbox_on(network: Network) -> Sandbox {
    guest::bring_up(&network);
    Sandbox::new(Some(network))
}

fn assert_serves(network: Network, largest: usize, backend: &str) {
    let router = guest::serve(sandbox_on(network), "");
    let _echo = router.echo("");

    for ipv6 in [false, true] {
        let largest = if ipv6 { largest - 20 } else { largest };
        // There are several flows, so that they come by all of the NIC's queues.
        for _ in 0..4 {
            let client = router.client_over(ipv6);
            client.assert_echo(largest);
            router.assert_echoes_by_xdp(&client);
            client.assert_echoes((0..largest).step_by(183).chain([largest]));
        }
    }

    let status = router.status();
    assert_eq!(status.backend.to_string(), backend, "{}", status.backend_reason);
    assert_eq!(drops(&status), []);
    guest::assert_mostly_by_xdp(&status);
}

#[test]
fn a_vlan_is_served_in_its_parents_mode() {
    let mut network = guest::bare_network();
    for host in [&mut network.server, &mut network.client] {
        add_vlan(host, "802.1Q", 100);
    }
    assert_serves(network, 1472, &guest::backend());
}

#[test]
fn a_double_tagged_vlan_is_served_in_generic_mode() {
    let mut network = guest::bare_network();
    for host in [&mut network.server, &mut network.client] {
        add_vlan(host, "802.1ad", 100);
        add_vlan(host, "802.1Q", 200);
        // A NIC leaves room for one tag, and the second comes out of the MTU.
        run(host, "ip link set vlan200 mtu 1496");
    }
    assert_serves(network, 1468, "xdp-generic");
}

/// How many packets [`link_used_by`] expects, which is more than the hosts' own chatter.
const BURST: u64 = 20;

/// Returns by which of the two links `send` makes [`BURST`] packets reach the clients' host.
fn link_used_by(sandbox: &Sandbox, send: impl FnOnce()) -> usize {
    let received = || {
        let table = sandbox.on_client(|| fs::read_to_string("/proc/thread-self/net/dev")).unwrap();
        let packets = |name| table.split(name).nth(1)?.split_whitespace().nth(1)?.parse::<u64>().ok();
        ["client0:", "client1:"].map(|name| packets(name).unwrap())
    };
    let before = received();
    send();
    // A driver may count for itself, and some do so only every other second.
    let used = || received().iter().zip(before).position(|(after, before)| after - before >= BURST);
    net64_testbed::wait_until("one link to carry the burst", used).unwrap()
}

fn link_of_echoes(router: &TestRouter, client: &Client) -> usize {
    router.assert_echoes_by_xdp(client);
    link_used_by(router, || client.assert_echoes([100; BURST as usize]))
}

#[test]
fn an_active_backup_bond_fails_over_under_load() {
    let router = guest::serve(sandbox_on(bonded_network("mode active-backup")), "");
    let _echo = router.echo("");
    Load::during(&router.client(), |load| {
        assert_serves_by_xdp(&router, load);
        // The link has no switch to tell the other end, so both ends lose it.
        run(router.server(), "ip link set server0 down");
        run(router.client_host(), "ip link set client0 down");
        assert_serves_by_xdp(&router, load);

        for (host, name) in [(router.server(), "server0"), (router.client_host(), "client0")] {
            run(host, &format!("ip link set {name} up"));
            let activate = ["link", "set", "bond1", "type", "bond", "active_slave", name];
            net64_e2e::until("the link", || {
                host.namespace.command("ip").args(activate).output().unwrap().status.success()
            });
        }
        assert_serves_by_xdp(&router, load);
    });
    assert_eq!(link_of_echoes(&router, &router.client()), 0);
    let status = router.status();
    assert_eq!((status.sessions.opened, status.fast_path_fault), (2, None));
}

#[test]
fn a_vlan_on_a_hashing_bond_uses_the_members_that_the_kernel_picks_as_they_come_and_go() {
    let mut network = bonded_network("mode balance-xor xmit_hash_policy layer3+4");
    for host in [&mut network.server, &mut network.client] {
        add_vlan(host, "802.1Q", 100);
    }
    let sandbox = sandbox_on(network);

    // A kernel socket shows which member is right for each client.
    let socket = sandbox.on_server(|| UdpSocket::bind(sandbox.address())).unwrap();
    let mut clients = [None, None];
    while clients.iter().any(Option::is_none) {
        let client = sandbox.client();
        let link = link_used_by(&sandbox, || {
            for _ in 0..BURST {
                socket.send_to(b"by the kernel", client.address()).unwrap();
                client.recv();
            }
        });
        clients[link] = Some(client);
    }
    drop(socket);
    let clients = clients.map(Option::unwrap);

    let mut router = guest::serve(sandbox, "");
    let _echo = router.echo("");
    let links = |router: &TestRouter| clients.each_ref().map(|client| link_of_echoes(router, client));
    assert_eq!(links(&router), [0, 1]);

    Load::during(&router.client(), |load| {
        for change in ["nomaster", "master bond1"] {
            run(router.client_host(), &format!("ip link set client1 {change}"));
            run(router.server(), &format!("ip link set server1 {change}"));
            assert_serves_by_xdp(&router, load);
            let has_program = change != "nomaster";
            net64_e2e::until("the program to follow", || {
                run(router.server(), "ip link show server1").contains("xdp") == has_program
            });
        }
        let flags = guest::flags(&router, "");
        router.take_over(&flags);
        assert_serves_by_xdp(&router, load);
    });
    assert_eq!(links(&router), [0, 1]);
}
