//! `net64 capture`.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use net64_e2e::{Setup, TestRouter, assert_fails_saying, freeze, on_every_backend, succeed};
use net64_testbed::Process;
use rustix::process::Signal;

on_every_backend!(tshark_reads_both_directions_of_what_the_filter_lets_through);

fn start_capture(router: &TestRouter, words: &str) -> Process {
    let capture = Process::spawn(router.net64(["capture"].into_iter().chain(words.split_whitespace()))).unwrap();
    capture.wait_for_output("capturing").unwrap();
    capture
}

fn start_capture_to(router: &TestRouter, name: &str, words: &str) -> (Process, PathBuf) {
    let path = router.path(name);
    (start_capture(router, &format!("-w {} {words}", path.display())), path)
}

/// Stops a capture, and returns its output.
fn finish(capture: &Process) -> String {
    capture.signal(Signal::INT);
    assert!(capture.wait_for_exit().unwrap().success(), "{}", capture.output());
    capture.output()
}

fn tshark(path: &Path, fields: &[&str]) -> Vec<String> {
    let mut command = Command::new("tshark");
    command.args(["-n", "-T", "fields", "-E", "separator=/s", "-o", "udp.check_checksum:TRUE", "-r"]).arg(path);
    succeed(command.args(fields.iter().flat_map(|field| ["-e", field]))).lines().map(str::to_owned).collect()
}

fn tshark_reads_both_directions_of_what_the_filter_lets_through(setup: Setup) {
    let router = TestRouter::start(setup, "");
    let _echo = router.echo("");
    let wanted = [false, true].map(|v6| router.client_over(v6));
    let other = router.client();
    let [first, second] = wanted.each_ref().map(|client| client.address().port());
    if setup.is_xdp() {
        router.assert_echoes_by_xdp(&wanted[1]);
    }
    let filter = format!("(ip and port {first}) or (host {} and port {second})", wanted[1].address().ip());
    let (capture, path) = start_capture_to(&router, "all.pcapng", &filter);
    let mut expected = Vec::new();
    let start = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();

    for (client, len) in [(&wanted[0], 100), (&wanted[1], 1), (&wanted[0], 9000)] {
        let payload: Vec<_> = (0..len).map(|n| n as u8).collect();
        client.send(&payload);
        assert_eq!(client.recv(), payload);
        other.assert_echo(5);
        let port = client.address().port();
        let hex = hex::encode(payload);
        expected.push(format!("0x00000001 {port} {} {hex}", router.port));
        expected.push(format!("0x00000002 {} {port} {hex}", router.port));
    }
    assert!(finish(&capture).contains("captured 6 packets\n"));

    let packets = tshark(
        &path,
        &["frame.time_epoch", "frame.packet_flags_direction", "udp.srcport", "udp.dstport", "udp.payload"],
    );

    let (times, mut packets): (Vec<_>, Vec<_>) = packets.iter().map(|line| line.split_once(' ').unwrap()).unzip();
    assert!(times.iter().all(|time| (0.0..120.0).contains(&(time.parse::<f64>().unwrap() - start))), "{times:?}");
    // Threads may pass on one client's reply after another's request.
    packets.sort();
    expected.sort();
    assert_eq!(packets, expected);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    if setup.is_xdp() {
        router.assert_echoes_by_xdp(&other);
    }
    let (snapped, snapped_path) = start_capture_to(&router, "snapped.pcapng", "--snap 50 --count 200 outbound");
    other.assert_echoes([100; 200]);
    assert!(snapped.wait_for_exit().unwrap().success());
    let interface = if setup.is_xdp() { "xdp" } else { "socket" };
    let replies = tshark(&snapped_path, &["frame.interface_name", "frame.len", "frame.cap_len", "ip.src"]);
    assert_eq!(replies.len(), 200);
    assert!(replies.contains(&format!("{interface} 142 50 {}", router.server_ip(false))), "{replies:?}");
}

#[test]
fn a_clients_bytes_are_inert_in_the_terminal_and_a_nodes_first_word_is_seen() {
    let router = TestRouter::start(Setup::Socket, "");
    let (_inbox, mut out) = router.attach();
    let capture = start_capture(&router, "");
    let client = router.client();

    out.send_first(client.address(), b"first").unwrap();
    out.flush();
    assert_eq!(client.recv(), b"first");
    client.send(crate::HOSTILE_NAME.as_bytes());
    capture.wait_for_output("\\x1b[2J").unwrap();
    let output = finish(&capture);
    assert!(
        output.contains(&format!(" out 127.0.0.1:{} > {} 5 bytes \"first\"", router.port, client.address())),
        "{output}"
    );
    crate::assert_inert(&output);
}

#[test]
fn a_reader_that_stalls_loses_packets_that_are_counted_and_holds_up_no_player() {
    const ECHOES: usize = 3000;
    let router = TestRouter::start(Setup::Socket, "--session-rate 1000000");
    let _echo = router.echo("");
    let client = router.client();
    let capture = start_capture(&router, "-w /dev/null");
    freeze(&capture);
    for _ in 0..ECHOES {
        client.assert_echo(16_000);
    }
    capture.signal(Signal::CONT);
    let output = finish(&capture);
    let numbers: Vec<usize> = output.split([' ', ':']).filter_map(|word| word.parse().ok()).collect();
    assert!(matches!(numbers[..], [kept, missed] if missed > 0 && kept + missed == 2 * ECHOES), "{output}");
}

#[test]
fn it_stops_by_itself_and_leaves_a_whole_file() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let _echo = router.echo("");
    let client = router.client();
    assert!(start_capture(&router, "--duration 10ms").wait_for_exit().unwrap().success());
    let (small, _) = start_capture_to(&router, "small", "--max-size 1kB");
    let (outlasting, path) = start_capture_to(&router, "rest", "");
    client.assert_echo(1000);
    small.wait_for_output("captured 1 packets\nstopped at --max-size").unwrap();
    router.take_over("");
    outlasting.wait_for_output("has been replaced").unwrap();
    assert!(outlasting.wait_for_exit().unwrap().success());
    assert_eq!(tshark(&path, &["udp.length", "udp.checksum.status"]), ["1008 1"; 2]);
}

#[test]
fn mistakes_are_errors_and_readers_that_die_free_their_slots() {
    let router = TestRouter::start(Setup::Socket, "");
    let spawn = |words: &[&str]| Process::spawn(router.net64([&["capture"], words].concat())).unwrap();
    assert_fails_saying(&spawn(&["tcp port 80"]), &["\"tcp\" is no test"]);
    assert_fails_saying(&spawn(&["-w", "/nonexistent/file"]), &["cannot write /nonexistent/file"]);
    assert_fails_saying(&spawn(&["-w", "/dev/full"]), &["No space left"]);
    let running = [(); 4].map(|()| start_capture(&router, ""));
    assert_fails_saying(&spawn(&[]), &["4 captures are running"]);
    drop(running);
    start_capture(&router, "");
}
