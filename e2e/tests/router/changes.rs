//! The interface changes under a running router, and service resumes with the same node and the same session.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use net64_e2e::{Client, Sandbox, Setup, TestRouter, assert_fails_saying, freeze, programs, run_on, until};
use net64_router::status::{Backend, Status};
use net64_testbed::{Host, Network, Process, privileged, wait_until};
use rustix::process::Signal;

/// A router with a node and one player.
struct Game {
    router: TestRouter,
    _echo: Process,
    /// The node's Net64 address, which must not change.
    node_address: String,
    player: Client,
}

impl Game {
    fn on(router: TestRouter) -> Self {
        let echo = router.echo("");
        let player = router.client();
        player.assert_echo(10);
        Self { node_address: router.status().nodes.remove(0).address, router, _echo: echo, player }
    }

    fn start() -> Option<Self> {
        Setup::XdpThreads.can_run().then(|| Self::on(TestRouter::start(Setup::XdpThreads, "--idle-timeout off")))
    }

    fn assert_resumes(&self) {
        self.router.wait_for("XDP to resume", |status| status.backend == Backend::XdpCopy);
        self.router.assert_echoes_by_xdp(&self.player);
        let status = self.router.status();
        assert_eq!(&status.nodes[0].address, &self.node_address);
        assert_eq!(status.sessions.accepted, 1);
    }
}

#[test]
fn service_resumes_after_the_link_goes_down_and_up() {
    let Some(game) = Game::start() else { return };
    for _ in 0..3 {
        run_on(game.router.server(), "ip link set server0 down");
        let status = game.router.wait_for("the router to notice", |status| status.backend == Backend::Socket);
        assert!(status.backend_reason.contains("server0 is down"), "{status:?}");
        assert!(status.frames.with_kernel == 0, "{status:?}");
        run_on(game.router.server(), "ip link set server0 up");
        game.assert_resumes();
    }
}

#[test]
fn service_resumes_after_the_carrier_is_lost() {
    let Some(game) = Game::start() else { return };
    run_on(game.router.client_host(), "ip link set client0 down; ip link set client0 up");
    game.assert_resumes();
}

#[test]
fn service_resumes_after_the_hardware_address_and_the_mtu_change() {
    let Some(game) = Game::start() else { return };
    run_on(game.router.server(), "ip link set server0 address 02:00:00:00:00:77 mtu 1300");
    run_on(game.router.client_host(), "ip link set client0 mtu 1300; ip neighbour flush dev client0");
    game.assert_resumes();
    game.player.assert_echo(1400);
}

#[test]
fn a_router_may_start_before_its_interface_is_ready() {
    if !privileged("a veth pair") {
        return;
    }
    let sandbox = Sandbox::new(Some(Network::new(2).unwrap()));
    run_on(sandbox.server(), "ip link set server0 down; ip address flush server0");
    let router = sandbox.start_router("--iface server0 --backend xdp");
    let _echo = router.echo("");
    run_on(router.server(), "ip link set server0 up; ip address add 192.0.2.1/24 dev server0");
    router.assert_echoes_by_xdp(&router.client());
}

#[test]
fn an_added_address_is_served_and_answers_for_itself_until_it_is_removed() {
    for backend in ["xdp", "io-uring", "socket"] {
        if !privileged("a veth pair") {
            return;
        }
        let sandbox = Sandbox::new(Some(Network::new(2).unwrap()));
        let game = Game::on(sandbox.start_router(&format!("--iface server0 --backend {backend} --idle-timeout off")));
        let router = &game.router;
        for (ip, rest) in [("192.0.2.9", "/24 dev server0"), ("2001:db8::9", "/64 dev server0 nodad")] {
            let address = SocketAddr::new(ip.parse().unwrap(), router.port);
            let is_served = |status: &Status| status.addresses.contains(&address.ip());
            run_on(router.server(), &format!("ip address add {ip}{rest}"));
            router.wait_for("the new address", is_served);
            let client = router.client_of(address, 0);
            if backend == "xdp" {
                router.assert_echoes_by_xdp(&client);
            }
            client.assert_echo(5000);
            run_on(router.server(), &format!("ip address del {ip}{rest}"));
            router.wait_for("the address to go", |status| !is_served(status));
            game.player.assert_echo(5000);
        }
    }
}

#[test]
fn queues_that_are_added_get_sockets() {
    if !privileged("a veth pair") {
        return;
    }
    let sandbox = Sandbox::new(Some(Network::new(4).unwrap()));
    run_on(sandbox.client_host(), "ethtool -L client0 tx 1");
    run_on(sandbox.server(), "ethtool -L server0 rx 1");
    let game = Game::on(sandbox.start_router("--iface server0 --idle-timeout off"));
    assert_eq!(game.router.status().queues.len(), 1);

    run_on(game.router.server(), "ethtool -L server0 rx 4");
    run_on(game.router.client_host(), "ethtool -L client0 tx 4");
    // Until the router notices, the new queues' packets take the companion socket.
    let server = game.player.0.peer_addr().unwrap();

    game.router.wait_for("XDP on every queue", |status| {
        game.player.0.connect(server).unwrap();
        game.player.try_echo();
        status.queues.iter().filter(|queue| queue.received > 0).count() == 4
    });
    game.assert_resumes();
}

/// Joins the two hosts again, by a pair whose server end has this index.
fn make_pair(server: &Host, client: &Host, index: &str, queues: usize) {
    let there = format!("/proc/{}/fd/{}", std::process::id(), client.namespace.as_fd().as_raw_fd());
    let shape = format!("numrxqueues {queues} numtxqueues {queues}");
    run_on(server, &format!("ip link add server0 index {index} {shape} type veth peer client0 {shape} netns {there}"));
    run_on(server, "ip address add 192.0.2.1/24 dev server0; ip link set server0 up");
    run_on(client, "ip address add 192.0.2.2/24 dev client0; ip link set client0 up");
}

#[test]
fn service_resumes_after_the_device_is_removed_and_made_again() {
    let Some(game) = Game::start() else { return };
    let server = game.router.server();
    let client = game.router.client_host();

    // With fewer queues than loops, with more, and then with the same index while the router is not looking.
    for (queues, unseen) in [(1, false), (6, false), (6, true)] {
        if unseen {
            freeze(&game.router.process);
        }
        run_on(server, "ip link del server0");
        if !unseen {
            game.router.wait_for("the router to notice", |status| status.backend_reason.contains("server0 is gone"));
        }
        make_pair(server, client, "40", queues);
        game.router.process.signal(Signal::CONT);
        if queues == 1 {
            // A loop that is left with no queue sends through the kernel.
            game.router.wait_for("an echo", |status| status.queues.len() == 1 && game.player.try_echo());
        } else {
            game.assert_resumes();
        }
        assert_eq!(game.router.status().queues.len(), queues);
    }
}

#[test]
fn the_program_returns_to_a_device_that_was_replaced_while_it_was_down() {
    let Some(game) = Game::start() else { return };
    let server = game.router.server();
    let client = game.router.client_host();
    let link = run_on(server, "ip link set server0 down; ip -oneline link show server0");
    game.router.wait_for("the router to notice", |status| status.backend == Backend::Socket);
    freeze(&game.router.process);
    run_on(server, "ip link del server0");
    make_pair(server, client, link.split(':').next().unwrap(), 4);
    game.router.process.signal(Signal::CONT);
    game.assert_resumes();
}

#[test]
fn queues_can_be_taken_away_while_the_link_is_down() {
    let Some(game) = Game::start() else { return };
    run_on(game.router.client_host(), "ethtool -L client0 tx 2");
    run_on(game.router.server(), "ip link set server0 down");
    game.router.wait_for("the router to notice", |status| status.backend == Backend::Socket);
    let shrink =
        || game.router.server().namespace.command("ethtool").args(["-L", "server0", "rx", "2"]).output().unwrap();
    until("the queues to be free", || shrink().status.success());
    run_on(game.router.server(), "ip link set server0 up");
    game.assert_resumes();
    assert_eq!(game.router.status().queues.len(), 2);
}

#[test]
fn an_added_address_whose_port_is_taken_is_left_alone_until_it_is_free() {
    let Some(game) = Game::start() else { return };
    let router = &game.router;
    let address = SocketAddr::from(([192, 0, 2, 9], game.router.port));
    let holder = router.on_server(|| net64_userspace::udp::Socket::bind(address)).unwrap();

    run_on(router.server(), "ip address add 192.0.2.9/24 dev server0");
    router.wait_for("the new address", |status| status.addresses.contains(&address.ip()));
    let client = router.client_of(address, 0);
    client.send(b"not for the router");
    let receive = || rustix::net::recv(&holder, &mut [0; 32], rustix::net::RecvFlags::empty()).ok();
    assert_eq!(wait_until("the holder to get its packet", receive).unwrap().0, 18);

    drop(holder);
    router.assert_echoes_by_xdp(&client);
    client.assert_echo(3000);
}

#[test]
fn a_router_that_cannot_have_xdp_names_the_cure_and_leaves_the_host_as_it_was() {
    if !privileged("a veth pair") {
        return;
    }
    let sandbox = Sandbox::new(Some(Network::new(2).unwrap()));
    let link = || run_on(sandbox.server(), "ip -details link show server0; ss -uan");
    let before = link();

    for (restriction, words) in [
        ("setpriv --bounding-set=-net_raw", &["CAP_NET_RAW", "setcap"][..]),
        ("setpriv --bounding-set=-bpf,-sys_admin", &["CAP_BPF"]),
        ("setpriv --bounding-set=-net_admin,-sys_admin", &["CAP_NET_ADMIN"]),
        ("prlimit --memlock=1000000 setpriv --bounding-set=-ipc_lock", &["MiB", "ulimit -l", "CAP_IPC_LOCK"]),
    ] {
        let mut command = sandbox.server_command("env");
        command.args(restriction.split(' ')).arg(programs::net64());
        command.args(["router", "--iface", "server0", "--backend", "xdp"]);
        assert_fails_saying(&Process::spawn(command).unwrap(), words);
        assert_eq!(link(), before, "after {restriction}");
        assert_eq!(std::fs::read_dir(sandbox.control.parent().unwrap()).unwrap().count(), 0);
    }
}

#[test]
fn a_tiny_dev_shm_is_no_obstacle() {
    if !privileged("a private mount") {
        return;
    }
    let sandbox = Sandbox::new(Some(Network::new(1).unwrap()));
    let mut command = sandbox.server().namespace.command("unshare");
    let script = "mount -t tmpfs -o size=4k none /dev/shm && exec \"$0\" router --iface server0 --backend xdp";
    command.args(["--mount", "sh", "-c", script, programs::net64()]).env("NET64_CONTROL", &sandbox.control);
    let game = Game::on(TestRouter { process: Process::spawn(command).unwrap(), sandbox });
    game.router.assert_echoes_by_xdp(&game.player);
}

#[test]
fn a_port_that_is_taken_is_named_at_start_up_and_to_the_node() {
    let sandbox = Sandbox::new(None);
    let _holder = std::net::UdpSocket::bind(("127.0.0.1", sandbox.port)).unwrap();
    let router = sandbox.start_router("");
    let words = [&format!("another program has 127.0.0.1:{}", router.port), "ss -ulpn"];
    assert!(words.iter().all(|word| router.process.output().contains(word)), "{}", router.process.output());
    assert_fails_saying(&Process::spawn(router.net64(["echo"])).unwrap(), &words);
}
