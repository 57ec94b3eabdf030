//! Every fault in a seeded order, while one pool's players play on. `cargo xtask soak` runs it for longer.

use std::time::{Duration, Instant};

use fastrand::Rng;
use net64_e2e::{
    Client, Fault, Players, ScriptedNode, Setup, TestRouter, assert_fails_saying, freeze, kill, on_every_backend,
    succeed, until,
};
use net64_testbed::free_udp_port;
use rustix::process::Signal;

on_every_backend!(players_keep_playing);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Disruption {
    Kill,
    Stop,
    Leak,
    Scribble,
    Drain,
    Flood,
    Overload,
    Deny,
    Takeover,
    FailedTakeover,
    Crash,
}

const DISRUPTIONS: [Disruption; 11] = {
    use Disruption::*;
    [Kill, Stop, Leak, Scribble, Drain, Flood, Overload, Deny, Takeover, FailedTakeover, Crash]
};

struct Soak {
    router: TestRouter,
    flags: String,
    /// The port of the pool that suffers the faults.
    port: u16,
    nodes: [ScriptedNode; 3],
    clients: [Client; 12],
    random: Rng,
}

fn players_keep_playing(setup: Setup) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let time = Duration::from_secs(setting("NET64_SOAK_SECONDS", 0));
    let seed = setting("NET64_SOAK_SEED", 64);
    let port = free_udp_port();
    let limits = format!("--port {port} --node-frames 512 --max-pending 100 --total-budget 2000 --idle-timeout off");
    let limits = format!("{limits} --pool {port}:inherit,stall-timeout=300ms,stale-after=300ms,idle-timeout=3s");
    let router = TestRouter::start(setup, &limits);
    let healthy = [(); 2].map(|()| ScriptedNode::in_pool(&router, router.port));
    let players = Players::join(&router, router.port, 10);
    let nodes = [(); 3].map(|()| ScriptedNode::in_pool(&router, port));
    let clients = [(); 12].map(|()| router.client_of_port(port));
    let mut soak = Soak { router, flags: setup.flags(&limits), port, nodes, clients, random: Rng::with_seed(seed) };

    let start = Instant::now();
    let mut count = 0;
    // Every fault comes at least twice, however short the time.
    while count < 2 * DISRUPTIONS.len() || start.elapsed() < time {
        let mut faults = DISRUPTIONS;
        soak.random.shuffle(&mut faults);
        for fault in faults {
            count += 1;
            println!("{setup:?}, seed {seed}, fault {count}: {fault:?}");
            match fault {
                Disruption::Crash => players.keep_their_sessions_during(|| soak.inflict(fault)),
                _ => players.lose_nothing_during(|| soak.inflict(fault)),
            }
            assert!(soak.nodes.iter().chain(&healthy).all(|node| node.process.exit_status().is_none()));
            soak.router.status();
        }
    }

    let Soak { router, nodes, .. } = soak;
    drop(nodes);
    let status =
        router.wait_for("every frame", |it| it.nodes.len() + it.nodes_leaving == 2 && it.frames.with_nodes == 0);
    assert_eq!(status.sessions.accepted, 10);
    assert_eq!(status.sessions.pending, 0);
}

impl Soak {
    fn inflict(&mut self, fault: Disruption) {
        let Self { router, flags, port, nodes, clients, random } = self;
        let client = &clients[random.usize(..clients.len())];
        let node_id = client.ask_until_answered().node;
        let victim = nodes.iter_mut().find(|node| node.id == node_id).unwrap();
        let pid = victim.process.pid().to_string();

        let burst = |count| {
            for client in clients.iter().cycle().take(count) {
                _ = client.0.send(&[0; 8]);
            }
        };

        burst(random.usize(..100));
        match fault {
            Disruption::Kill => kill(&victim.process),
            Disruption::Leak => client.send(&Fault::Leak.command_for(node_id)),
            Disruption::Scribble => {
                until("the scribbling", || {
                    client.send(&Fault::Scribble.command_for(node_id));
                    victim.process.output().contains("scribbled")
                });
            }
            Disruption::Stop | Disruption::Overload => {
                freeze(&victim.process);
                router.deliver(client, if fault == Disruption::Stop { 10 } else { 700 });
                victim.process.signal(Signal::CONT);
            }
            Disruption::Drain => _ = succeed(&mut router.net64(["drain", &pid])),
            // The flood comes in steps that any socket buffer holds, since on those backends a full one drops players'
            // packets too.
            Disruption::Flood => {
                for _ in 0..15 {
                    router.status();
                    for _ in 0..40 {
                        _ = router.client_of_port(*port).0.send(b"flood");
                    }
                }
            }
            Disruption::Deny => _ = succeed(&mut router.net64(["deny", &format!("198.51.100.{}", random.u8(..))])),
            Disruption::Takeover => router.take_over(flags),
            Disruption::FailedTakeover => {
                assert_fails_saying(
                    &router.spawn_router(&format!("{flags} --takeover --max-nodes 1")),
                    &["--max-nodes"],
                );
            }
            Disruption::Crash => router.crash_and_restart(flags),
        }

        burst(random.usize(..100));
        if matches!(fault, Disruption::Kill | Disruption::Leak | Disruption::Scribble | Disruption::Drain) {
            *victim = ScriptedNode::in_pool(router, *port);
        }
    }
}
