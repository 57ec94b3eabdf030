//! `net64 load --replay`, with captures that the tests write.

mod build;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::io::Write;
use std::net::{SocketAddr, UdpSocket};
use std::process::{Command, Output};
use std::time::Duration;
use std::{fs, thread};

use build::*;
use flate2::Compression;
use flate2::write::GzEncoder;
use net64_testbed::{Network, Process, free_udp_port, privileged};
use serde_json::Value;
use tempfile::TempDir;

const NET64: &str = env!("CARGO_BIN_EXE_net64");

/// Runs `load --replay` on a capture, in a file whose name says nothing of its format.
fn replay(mut command: Command, capture: &[u8], args: &str) -> Output {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("capture.txt");
    fs::write(&path, capture).unwrap();
    command.args(["load", "--replay"]).arg(path).args(args.split_whitespace()).output().unwrap()
}

/// Plays a capture at a server that replies with `answer`. Returns the command's output, and what the server heard from
/// each client.
fn play(capture: &[u8], flags: &str, answer: fn(&[u8]) -> &[u8]) -> (Output, Vec<Vec<Vec<u8>>>) {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    let args = format!("{} {flags}", socket.local_addr().unwrap());

    thread::scope(|scope| {
        let client = scope.spawn(|| replay(Command::new(NET64), capture, &args));
        let mut heard = HashMap::<_, Vec<_>>::new();
        let mut buffer = vec![0; 1 << 16];
        while !client.is_finished() {
            if let Ok((length, sender)) = socket.recv_from(&mut buffer) {
                heard.entry(sender).or_default().push(buffer[..length].to_vec());
                socket.send_to(answer(&buffer[..length]), sender).unwrap();
            }
        }
        let mut heard = Vec::from_iter(heard.into_values());
        for payloads in &mut heard {
            payloads.sort();
        }
        heard.sort();
        (client.join().unwrap(), heard)
    })
}

fn json(output: &Output) -> Value {
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn assert_says(text: &[u8], words: &str) {
    let text = String::from_utf8_lossy(text);
    assert!(text.contains(words), "expected {words:?} in: {text}");
}

#[test]
fn each_flow_has_a_client_and_the_addresses_in_the_file_get_nothing() {
    let bystander = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = bystander.local_addr().unwrap().port();
    let packets = [(1, port, "a"), (2, port, "b"), (port, 1, "c"), (2, port, "b")];
    let file = File::of(RAW, &packets.map(|(from, to, text)| ipv4(UDP, 0, 0, &udp(from, to, text.as_bytes()))));
    let (output, heard) = play(&file.bytes, "--linger 50s", |payload| payload);
    assert_says(&output.stdout, "intact    4 of 4 datagrams");
    assert_eq!(heard, [[b"a", b"c"], [b"b", b"b"]]);
    bystander.set_nonblocking(true).unwrap();
    assert_eq!(bystander.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_server_must_be_named() {
    // With no capture to play, a regression here cannot send anything either.
    let output = replay(Command::new(NET64), b"", "");
    assert_eq!(output.status.code(), Some(1));
    assert_says(&output.stderr, "name the server");
}

#[test]
fn a_cut_off_file_gives_its_whole_packets_and_warnings() {
    let packet = datagram(1, b"snapped");
    let file = File::of(RAW, &[datagram(1, b"whole")]).record([0, 0], &packet, 30).record([0, 0], &packet, 35);
    let (output, heard) = play(&file.bytes[..file.bytes.len() - 1], "--linger 50s --json", |payload| payload);
    assert_eq!(heard, [[b"whole"]]);
    assert_eq!(json(&output)["capture"]["skipped"]["snapped"], 1);
    assert_says(&output.stderr, "the file is cut off");
    assert_says(&output.stderr, "snap length");
}

#[test]
fn an_altered_reply_is_not_intact() {
    let file = File::of(RAW, &[datagram(1, b"ok"), datagram(1, b"too long")]);
    let report = json(&play(&file.bytes, "--linger 3s --json", |payload| &payload[..2]).0);
    assert_eq!(["received", "lost", "invalid"].map(|kind| &report["packets"][kind]), [1; 3]);
}

#[test]
fn a_gzipped_capture_of_a_ppp_link_is_played_even_if_its_end_is_missing() {
    let frames = [b"one", b"two"].map(|payload| [&[0xff, 3, 0, 0x21], &datagram(1, payload)[..]].concat());
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&File::of(9, &frames).bytes).unwrap();
    let packed = encoder.finish().unwrap();

    for missing in [0, 4] {
        let (output, _) = play(&packed[..packed.len() - missing], "--linger 50s --json", |payload| payload);
        assert_eq!(json(&output)["packets"]["received"], 2);
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("cut off"), missing > 0);
    }
}

#[test]
fn the_time_limit_ends_a_long_capture_and_says_what_is_left() {
    let file = File::of(RAW, &vec![datagram(1, b"tick"); 1000]);
    let (output, _) = play(&file.bytes, "--rate 1 --duration 2s --linger 50s --json", |payload| payload);
    assert_eq!(json(&output)["capture"]["unplayed"], 998);
    assert_says(&output.stderr, "998 datagrams were not played");
}

#[test]
fn a_file_with_nothing_to_play_is_an_error_that_says_why() {
    let tcp = File::of(RAW, &[ipv4(6, 0, 0, &[0; 20])]);
    let wifi = File::of(105, &[vec![0; 40]]);
    let files: [(&[u8], _); 6] = [
        (b"", "is empty"),
        (b"hello, world", "neither pcap nor pcapng"),
        (b"\x1f\x8b\x08\0", "cannot read the capture"),
        (&tcp.bytes[..10], "cut off"),
        (&tcp.bytes, "no UDP datagram to play among its 1 packets"),
        (&wifi.bytes, "link type 105"),
    ];

    for (bytes, words) in files {
        let (output, heard) = play(bytes, "", |payload| payload);
        assert_eq!(output.status.code(), Some(1));
        assert_eq!(heard.len(), 0);
        assert_says(&output.stderr, words);
    }
}

fn assert_intact_through_router(network: Option<&Network>, flags: &str, server: SocketAddr) {
    let folder = TempDir::new().unwrap();
    let start = |args: &str, ready| {
        let mut command = network.map_or_else(|| Command::new(NET64), |net| net.server.namespace.command(NET64));
        command.args(args.split_whitespace()).env("NET64_CONTROL", folder.path().join("control"));
        let process = Process::spawn(command).unwrap();
        process.wait_for_output(ready).unwrap();
        process
    };
    let _router = start(&format!("router --port {} {flags}", server.port()), "serving");
    let _echo = start("echo", "echoing");

    let mut packets = Vec::from_iter([0, 1, 1472, 1473].map(|size| datagram(size, &vec![1; size.into()])));
    packets.extend(fragments(true, UDP, 1, &udp(1, 2, &[2; 9000]), 1232));
    let mut file = File::default().section(true).interface(ETHERNET, 0, 9, 0);
    for ip in &packets {
        file = file.packet(0, 0, &ethernet(&[0x8100], ip));
    }
    let client = network.map_or_else(|| Command::new(NET64), |network| network.client.namespace.command(NET64));
    let report = json(&replay(client, &file.bytes, &format!("{server} --linger 50s --json")));
    assert_eq!([&report["capture"]["datagrams"], &report["clients"], &report["packets"]["received"]], [5; 3]);
}

#[test]
fn a_capture_comes_back_intact_through_sockets() {
    assert_intact_through_router(None, "--backend socket", ([127, 0, 0, 1], free_udp_port()).into());
}

#[test]
fn a_capture_comes_back_intact_through_io_uring() {
    assert_intact_through_router(None, "--backend io-uring", ([127, 0, 0, 1], free_udp_port()).into());
}

#[test]
fn a_capture_comes_back_intact_through_xdp() {
    if privileged("XDP on a veth pair") {
        let network = Network::new(1).unwrap();
        assert_intact_through_router(
            Some(&network),
            "--backend xdp --iface server0",
            (network.server.ipv4, 7777).into(),
        );
    }
}
