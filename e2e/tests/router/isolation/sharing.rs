//! An isolated node that shares a pool with another user tries to take that user's peers, by sending first to them.

use net64_e2e::{Setup, TestNode, recv_from};

use super::{Host, HostileNode, MALLORY};

#[test]
fn sending_first_takes_no_packet_from_another_users_node() {
    let Some(host) = Host::start(Setup::Socket, &format!("--confine {MALLORY}:port={{0}}")) else { return };
    let port = host.ports[0];
    let process = host.spawn_as(MALLORY, host.router.path("hostile"), &format!("{port} pool"));
    process.wait_for_output("attached").unwrap();
    let hostile = HostileNode { process, client: host.router.client_of_port(port) };
    hostile.client.assert_echo(10);

    let mut owner = TestNode::new(host.router.node().pool(port));
    let player = host.router.client_of_port(port);
    owner.admit(&player, b"");
    let master = host.router.unconnected_socket(false);
    owner.out.send_first(master.local_addr().unwrap(), b"heartbeat").unwrap();
    owner.expect(&["Connected"]);
    let (_, server) = recv_from(&master);

    hostile.ask(&format!("write {}", player.address()));
    host.router.wait_for("the datagram to be refused", |status| status.drops["unreachable"] == 1);
    player.send(b"move");
    owner.expect_packet(b"move");

    // Its own heartbeat leaves, and earns it no answer.
    hostile.ask(&format!("write {}", master.local_addr().unwrap()));
    assert_eq!(recv_from(&master).0, b"hostile");
    for _ in 0..2 {
        master.send_to(b"listed", server).unwrap();
        owner.expect_packet(b"listed");
    }
}
