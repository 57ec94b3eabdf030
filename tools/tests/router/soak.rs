//! Every fault in a seeded order, while one pool's players play on. `cargo xtask soak` runs it for longer.

use std::time::{Duration, Instant};

use fastrand::Rng;
use net64_testbed::free_udp_port;
use rustix::process::Signal;

use crate::kit::{Client, Rig, Setup, assert_fails_saying, freeze, kill, succeed};
use crate::puppet::{Players, Puppet, order};

on_every_backend!(players_keep_playing);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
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

const FAULTS: [Fault; 11] = {
    use Fault::*;
    [Kill, Stop, Leak, Scribble, Drain, Flood, Overload, Deny, Takeover, FailedTakeover, Crash]
};

struct Soak {
    rig: Rig,
    flags: String,
    /// The pool that the faults befall.
    port: u16,
    nodes: [Puppet; 3],
    clients: [Client; 12],
    random: Rng,
}

fn players_keep_playing(setup: Setup) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (time, seed) = (Duration::from_secs(setting("NET64_SOAK_SECONDS", 0)), setting("NET64_SOAK_SEED", 64));
    let port = free_udp_port();
    let limits = format!("--port {port} --node-frames 512 --max-pending 100 --total-budget 2000 --idle-timeout off");
    let limits = format!("{limits} --pool {port}:inherit,stall-timeout=300ms,stale-after=300ms,idle-timeout=3s");
    let rig = Rig::start(setup, &limits);
    let healthy = [(); 2].map(|()| Puppet::in_pool(&rig, rig.port));
    let players = Players::join(&rig, rig.port, 10);
    let nodes = [(); 3].map(|()| Puppet::in_pool(&rig, port));
    let clients = [(); 12].map(|()| rig.client_of((rig.server_ip(false), port).into(), 0));
    let mut soak = Soak { rig, flags: setup.flags(&limits), port, nodes, clients, random: Rng::with_seed(seed) };

    let (start, mut count) = (Instant::now(), 0);
    // Every fault comes at least twice, however short the time.
    while count < 2 * FAULTS.len() || start.elapsed() < time {
        let mut faults = FAULTS;
        soak.random.shuffle(&mut faults);
        for fault in faults {
            count += 1;
            println!("{setup:?}, seed {seed}, fault {count}: {fault:?}");
            match fault {
                Fault::Crash => players.keep_their_sessions_during(|| soak.inflict(fault)),
                _ => players.lose_nothing_during(|| soak.inflict(fault)),
            }
            assert!(soak.nodes.iter().chain(&healthy).all(|node| node.process.exit_status().is_none()));
            soak.rig.status();
        }
    }
    let Soak { rig, nodes, .. } = soak;
    drop(nodes);
    let status = rig.wait_for("every frame", |it| it.nodes.len() + it.nodes_leaving == 2 && it.frames.with_nodes == 0);
    assert_eq!((status.sessions.accepted, status.sessions.pending), (10, 0));
}

impl Soak {
    fn inflict(&mut self, fault: Fault) {
        let Self { rig, flags, port, nodes, clients, random } = self;
        let client = &clients[random.usize(..clients.len())];
        let its_node = client.insist().node;
        let victim = nodes.iter_mut().find(|node| node.name == its_node).unwrap();
        let pid = victim.process.pid().to_string();
        let burst = |count| clients.iter().cycle().take(count).for_each(|client| _ = client.0.send(&[0; 8]));
        burst(random.usize(..100));
        match fault {
            Fault::Kill => kill(&victim.process),
            Fault::Leak => client.send(&order(its_node, "leak")),
            Fault::Scribble => {
                let has_scribbled = || {
                    client.send(&order(its_node, "scribble"));
                    victim.process.output().contains("scribbled").then_some(())
                };
                net64_testbed::wait_until("the scribbling", has_scribbled).unwrap();
            }
            Fault::Stop | Fault::Overload => {
                freeze(&victim.process);
                rig.deliver(client, if fault == Fault::Stop { 10 } else { 700 });
                victim.process.signal(Signal::CONT);
            }
            Fault::Drain => _ = succeed(&mut rig.net64(["drain", &pid])),
            // In steps that any socket buffer holds, since on those backends a full one drops players' packets too.
            Fault::Flood => (0..15).for_each(|_| {
                rig.status();
                (0..40).for_each(|_| _ = rig.client_of((rig.server_ip(false), *port).into(), 0).0.send(b"flood"));
            }),
            Fault::Deny => _ = succeed(&mut rig.net64(["deny", &format!("198.51.100.{}", random.u8(..))])),
            Fault::Takeover => rig.take_over(flags),
            Fault::FailedTakeover => {
                assert_fails_saying(&rig.spawn_router(&format!("{flags} --takeover --max-nodes 1")), &["--max-nodes"]);
            }
            Fault::Crash => rig.crash_and_restart(flags),
        }
        burst(random.usize(..100));
        if matches!(fault, Fault::Kill | Fault::Leak | Fault::Scribble | Fault::Drain) {
            *victim = Puppet::in_pool(rig, *port);
        }
    }
}
