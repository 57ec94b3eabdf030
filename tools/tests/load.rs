//! `net64 load`, against echo servers made of ordinary sockets.

#![allow(clippy::disallowed_types, reason = "no packet of the router's comes this way")]

use std::collections::HashSet;
use std::net::{SocketAddr, UdpSocket};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use net64_testbed::{Namespace, Process, free_udp_port, privileged, wait_until};
use rustix::process::Signal;
use serde_json::Value;

const NET64: &str = env!("CARGO_BIN_EXE_net64");
/// Flags that send few enough datagrams for the server's socket to hold them all, however long its thread is kept
/// waiting.
const GENTLE: &str = "--clients 5 --rate 100 --duration 1s";

/// A server on loopback. It ends soon after this is dropped.
struct Server {
    address: SocketAddr,
    /// Who sent each datagram.
    senders: Arc<Mutex<Vec<SocketAddr>>>,
}

impl Server {
    /// Starts a server. `answer` makes the replies to a datagram, given how many came before it.
    fn start(answer: fn(usize, &[u8]) -> Vec<Vec<u8>>) -> Self {
        Self::on(UdpSocket::bind("127.0.0.1:0").unwrap(), answer)
    }

    fn on(socket: UdpSocket, answer: fn(usize, &[u8]) -> Vec<Vec<u8>>) -> Self {
        socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let server = Self { address: socket.local_addr().unwrap(), senders: Arc::default() };
        let senders = Arc::downgrade(&server.senders);

        thread::spawn(move || {
            let mut buffer = vec![0; 65_536];
            while let Some(senders) = senders.upgrade() {
                let Ok((length, sender)) = socket.recv_from(&mut buffer) else { continue };
                let mut senders = senders.lock().unwrap();
                for reply in answer(senders.len(), &buffer[..length]) {
                    socket.send_to(&reply, sender).unwrap();
                }
                senders.push(sender);
            }
        });
        server
    }

    fn received(&self) -> usize {
        self.senders.lock().unwrap().len()
    }
}

fn echo(_: usize, payload: &[u8]) -> Vec<Vec<u8>> {
    vec![payload.to_vec()]
}

fn load(mut command: Command, server: SocketAddr, flags: &str) -> Process {
    command.args(["load", &server.to_string()]).args(flags.split_whitespace());
    Process::spawn(command).unwrap()
}

fn net64() -> Command {
    Command::new(NET64)
}

/// Prepares `net64` to run under the limits that a shell script sets.
fn net64_after(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{script} && exec \"$0\" \"$@\""), NET64]);
    command
}

fn success(process: &Process) -> String {
    assert!(process.wait_for_exit().unwrap().success());
    process.output()
}

fn failure(process: &Process) -> String {
    assert!(matches!(process.wait_for_exit().unwrap().code(), Some(1 | 2)));
    process.output()
}

fn report(process: &Process) -> Value {
    serde_json::from_str(&success(process)).unwrap()
}

fn packets(report: &Value, kind: &str) -> usize {
    report["packets"][kind].as_u64().unwrap() as usize
}

#[test]
fn a_faithful_server_shows_no_loss_and_hears_from_every_client() {
    let server = Server::start(echo);
    let report = report(&load(net64(), server.address, &format!("{GENTLE} --linger 50s --json")));
    let sent = packets(&report, "sent");
    assert_eq!(sent + packets(&report, "unsent"), 100);
    assert_eq!(packets(&report, "received"), sent);
    assert_eq!(server.received(), sent);
    assert_eq!(["lost", "invalid", "duplicates"].map(|kind| packets(&report, kind)), [0; 3]);
    assert_eq!(server.senders.lock().unwrap().iter().collect::<HashSet<_>>().len(), sent.min(5));
    let latency = ["p50", "p99", "p99_9", "max"].map(|name| report["latency_us"][name].as_f64().unwrap());
    assert!(latency[0] > 0.0, "{latency:?}");
    assert!(latency.is_sorted(), "{latency:?}");
}

#[test]
fn loss_is_exactly_what_the_server_dropped() {
    let server = Server::start(|index, payload| if index % 4 == 3 { vec![] } else { echo(index, payload) });
    let report = report(&load(net64(), server.address, &format!("{GENTLE} --linger 3s --json")));
    let sent = packets(&report, "sent");
    assert_eq!(packets(&report, "lost"), sent / 4);
    assert_eq!(packets(&report, "received"), sent - sent / 4);
    let percent = 100.0 * (sent / 4) as f64 / sent as f64;
    assert!((report["loss_percent"].as_f64().unwrap() - percent).abs() < 1e-9);
}

#[test]
fn duplicates_and_damaged_replies_do_not_make_up_for_loss() {
    let server = Server::start(|index, payload| match index {
        0 => vec![payload.to_vec(); 2],
        1 => vec![[payload, b"!"].concat()],
        _ => echo(index, payload),
    });
    let report = report(&load(net64(), server.address, &format!("{GENTLE} --linger 3s --json")));
    assert_eq!(["lost", "invalid", "duplicates"].map(|kind| packets(&report, kind)), [1; 3]);
}

#[test]
fn the_smallest_and_largest_payloads_come_back() {
    let server = Server::start(echo);
    for size in [8, 65_507] {
        let flags = format!("--size {size} --rate 1 --duration 1s --linger 50s --json");
        assert_eq!(packets(&report(&load(net64(), server.address, &flags)), "received"), 1);
    }
}

#[test]
fn an_ipv6_server_can_be_loaded() {
    // The machine's own loopback interface may have no IPv6.
    if !privileged("a namespace") {
        return;
    }
    let namespace = Namespace::new().unwrap();
    let server = Server::on(namespace.run(|| UdpSocket::bind("[::1]:0")).unwrap(), echo);
    let output = success(&load(namespace.command(NET64), server.address, &format!("{GENTLE} --linger 50s")));
    assert!(output.contains("loss      0.000%"), "{output}");
}

#[test]
fn a_rate_that_this_host_cannot_reach_is_admitted() {
    let server = Server::start(echo);
    let output = success(&load(net64(), server.address, "--rate 100000000 --duration 0.5s --linger 2s"));
    assert!(output.contains("could not reach 100000000 packets/s"), "{output}");
}

#[test]
fn ctrl_c_ends_the_run_with_a_report() {
    let server = Server::start(echo);
    let process = load(net64(), server.address, "--rate 100 --duration 120s");
    wait_until("some traffic", || (server.received() > 0).then_some(())).unwrap();
    process.signal(Signal::INT);
    let output = success(&process);
    for label in ["Interrupted after", "rate  ", "loss  ", "latency  "] {
        assert!(output.contains(label), "{output}");
    }
}

#[test]
fn the_limit_on_open_files_is_raised_for_many_clients() {
    let server = Server::start(echo);
    let flags = "--clients 300 --rate 100 --duration 1s --linger 50s --json";
    assert_eq!(report(&load(net64_after("ulimit -Sn 32"), server.address, flags))["clients"], 300);
}

#[test]
fn a_closed_port_is_an_error_that_says_what_to_start() {
    let closed = SocketAddr::from(([127, 0, 0, 1], free_udp_port()));
    let output = failure(&load(net64(), closed, GENTLE));
    assert!(output.contains(&format!("nothing listens on {closed}")), "{output}");
    assert!(output.contains("net64 echo"), "{output}");
}

#[test]
fn a_silent_server_is_an_error() {
    let server = Server::start(|_, _| vec![]);
    let output = failure(&load(net64(), server.address, GENTLE));
    assert!(output.contains("no reply from"), "{output}");
    assert!(output.contains("100.000%"), "{output}");
}

#[test]
fn a_server_that_does_not_echo_is_an_error() {
    let server = Server::start(|_, _| vec![b"hello".to_vec()]);
    let output = failure(&load(net64(), server.address, GENTLE));
    assert!(output.contains("not with what it was sent"), "{output}");
}

#[test]
fn bad_numbers_are_refused_by_name_and_nothing_is_sent() {
    let server = Server::start(echo);
    for flag in
        ["--clients=0", "--rate=0", "--size=7", "--size=65508", "--duration=0s", "--duration=5", "--duration=9y"]
    {
        let output = failure(&load(net64(), server.address, flag));
        assert!(output.contains("invalid value"), "{output}");
        assert!(output.contains(flag.split('=').next().unwrap()), "{output}");
    }
    assert_eq!(server.received(), 0);
}
