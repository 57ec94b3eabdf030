//! A node that says who it is and misbehaves when it is told to, and players who keep asking it.

use std::collections::HashMap;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use net64_node::{Event, Node};
use net64_testbed::{Process, wait_until};

use crate::kit::{Client, PATIENCE, Site};

/// The arguments that make this test program a puppet.
pub const ARGUMENTS: [&str; 4] = ["--ignored", "--exact", "puppet::run_as_a_node", "--nocapture"];

/// It shares the port that `PUPPET_POOL` names, or owns that of `PUPPET_PORT`. It panics if its events are out of order.
#[test]
#[ignore = "other tests start it as a process"]
fn run_as_a_node() {
    let setting = |name| Some(std::env::var(name).ok()?.parse().unwrap());
    let Some(node) = setting("PUPPET_POOL")
        .map(|it| Node::builder().pool(it))
        .or(setting("PUPPET_PORT").map(|it| Node::builder().port(it)))
    else {
        return;
    };
    let (mut inbox, mut out) = node.name("puppet").attach().unwrap();
    let (name, mut inherited) = (fastrand::u64(..), HashMap::new());
    let [leak_order, scribble_order] = ["leak", "scribble"].map(|word| order(name, word));
    println!("attached as {name}.");
    loop {
        for event in &inbox.recv().unwrap() {
            match event {
                Event::Opened { session, .. } | Event::Inherited { session, .. } => {
                    assert_eq!(inherited.insert(session, matches!(event, Event::Inherited { .. })), None);
                    out.accept(session).unwrap();
                }
                Event::Closed { session, .. } => assert!(inherited.remove(&session).is_some()),
                Event::Packet { payload, .. } if payload == leak_order => std::thread::sleep(Duration::MAX),
                Event::Packet { payload, .. } if payload == scribble_order => scribble(name),
                Event::Packet { session, payload, .. } => {
                    let words = [name, session.to_bits(), inherited[&session].into()];
                    _ = out.send(session, &[bytemuck::cast_slice(&words), payload].concat());
                }
                _ => {}
            }
        }
        out.flush();
    }
}

/// An order names its puppet, because the session that carries it may have passed to another.
pub fn order(puppet: u64, word: &str) -> Vec<u8> {
    format!("{word} {puppet}").into()
}

/// Writes random bytes over all of the router's memory that it has, read-only or not, for ever.
fn scribble(seed: u64) {
    let memory = std::fs::File::options().write(true).open("/proc/self/mem").unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let (mut random, mut garbage) = (fastrand::Rng::with_seed(seed), vec![0; 4096]);
    loop {
        for line in maps.lines().filter(|line| line.contains("memfd:net64")) {
            let range: Vec<_> = line.split(['-', ' ']).take(2).map(|it| u64::from_str_radix(it, 16).unwrap()).collect();
            let written = (range[0]..range[1]).step_by(garbage.len()).try_for_each(|page| {
                random.fill(&mut garbage);
                memory.write_all_at(&garbage, page)
            });
            assert_eq!(written.is_err(), line.contains("net64-receive"), "{line}");
        }
        println!("scribbled");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub struct Puppet {
    pub process: Process,
    /// Unlike a pid, it is the same from every namespace.
    pub name: u64,
}

impl Puppet {
    pub fn in_pool(site: &Site, port: u16) -> Self {
        Self::start(site, "PUPPET_POOL", port)
    }

    pub fn owning(site: &Site, port: u16) -> Self {
        Self::start(site, "PUPPET_PORT", port)
    }

    fn start(site: &Site, claim: &str, port: u16) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(ARGUMENTS).env("NET64_CONTROL", &site.control).env(claim, port.to_string());
        Self::from(command)
    }
}

impl From<Command> for Puppet {
    fn from(command: Command) -> Self {
        let process = Process::spawn(command).unwrap();
        process.wait_for_output("attached as").unwrap();
        let name = || process.output().split_once("attached as ")?.1.split_once('.')?.0.parse().ok();
        Self { name: wait_until("its name", name).unwrap(), process }
    }
}

/// What a puppet says of itself and of the asker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub node: u64,
    pub session: u64,
    pub inherited: bool,
}

impl Client {
    fn hear(&self, question: u64, patience: Duration) -> Option<Answer> {
        let (deadline, mut reply) = (Instant::now() + patience, [0_u64; 4]);
        loop {
            self.0.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
            // While no router has the port, the kernel refuses packets.
            if self.0.recv(bytemuck::bytes_of_mut(&mut reply)).is_ok() && reply[3] == question {
                return Some(Answer { node: reply[0], session: reply[1], inherited: reply[2] == 1 });
            }
        }
    }

    fn pose(&self) -> u64 {
        let question = fastrand::u64(..);
        _ = self.0.send(&question.to_ne_bytes()).or_else(|_| self.0.send(&question.to_ne_bytes()));
        question
    }

    /// Asks once, so a lost packet is a failure.
    pub fn ask(&self) -> Answer {
        self.hear(self.pose(), PATIENCE).expect("no answer")
    }

    /// Asks until there is an answer.
    pub fn insist(&self) -> Answer {
        wait_until("an answer", || self.hear(self.pose(), Duration::from_millis(100))).unwrap()
    }
}

/// Clients that have a session each.
pub struct Players {
    pub clients: Vec<Client>,
    pub answers: Vec<Answer>,
    rounds: AtomicU64,
}

impl Players {
    /// Every other one is on IPv6.
    pub fn join(site: &Site, port: u16, count: usize) -> Self {
        let clients: Vec<_> =
            (0..count).map(|n| site.client_of((site.server_ip(n % 2 == 1), port).into(), 0)).collect();
        Self { answers: clients.iter().map(Client::ask).collect(), clients, rounds: AtomicU64::new(0) }
    }

    /// Keeps those of one node, and returns the others.
    pub fn keep_those_of(&mut self, node: &Puppet) -> Self {
        let all = std::mem::take(&mut self.clients).into_iter().zip(std::mem::take(&mut self.answers));
        let (kept, others): (Vec<_>, Vec<_>) = all.partition(|(_, answer)| answer.node == node.name);
        (self.clients, self.answers) = kept.into_iter().unzip();
        let (clients, answers) = others.into_iter().unzip();
        Self { clients, answers, rounds: AtomicU64::new(0) }
    }

    /// Plays from before `work` until after it. No packet may be lost, and nobody's node or session may change.
    pub fn lose_nothing_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.play_during(None, work)
    }

    /// The same, but a packet may be lost.
    pub fn keep_their_sessions_during<T>(&self, work: impl FnOnce() -> T) -> T {
        self.play_during(Some(Duration::from_millis(20)), work)
    }

    fn play_during<T>(&self, gives_up_after: Option<Duration>, work: impl FnOnce() -> T) -> T {
        struct SetOnDrop<'a>(&'a AtomicBool);
        impl Drop for SetOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _over = SetOnDrop(&over);
            let playing = scope.spawn(|| {
                while !over.load(Ordering::Relaxed) {
                    self.play_a_round(gives_up_after);
                    std::thread::sleep(Duration::from_millis(1));
                }
            });
            let wait_for_a_round = || {
                let enough = self.rounds.load(Ordering::Relaxed) + 2;
                let played = || (self.rounds.load(Ordering::Relaxed) >= enough || playing.is_finished()).then_some(());
                wait_until("every player to be answered", played).unwrap();
            };
            wait_for_a_round();
            let outcome = work();
            wait_for_a_round();
            outcome
        })
    }

    /// It counts only if everybody was answered.
    fn play_a_round(&self, gives_up_after: Option<Duration>) {
        let questions: Vec<_> = self.clients.iter().map(Client::pose).collect();
        for ((client, question), first) in self.clients.iter().zip(questions).zip(&self.answers) {
            match client.hear(question, gives_up_after.unwrap_or(PATIENCE / 2)) {
                None if gives_up_after.is_some() => return,
                answer => assert_eq!(answer, Some(*first)),
            }
        }
        self.rounds.fetch_add(1, Ordering::Relaxed);
    }
}
