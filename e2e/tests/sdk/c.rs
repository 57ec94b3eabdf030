//! C and C++ programs, built as their authors would: against the installed library, with pkg-config.

use std::process::Command;

use net64_e2e::{Setup, TestRouter, recv_from, succeed};
use net64_testbed::{Process, free_udp_port};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::only_sending::across_routers;

const CRATE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../node/c");
const STRICT: &str = "-Wall -Wextra -Wpedantic -Werror";
const SHARED: &str = "$(pkg-config --cflags --libs net64) -Wl,-rpath,$PWD/lib";
const STATIC: &str = "$(pkg-config --cflags net64) -Wl,-Bstatic -L lib -lnet64 -Wl,-Bdynamic,--as-needed $(pkg-config --static --libs net64)";

/// Installs the library in a new folder, and runs a compiler there to build the file `program`.
fn build(line: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let libraries = std::env::current_exe().unwrap().with_file_name("");
    succeed(Command::new(format!("{CRATE}/install.sh")).arg(libraries).arg(folder.path()));
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{line} {STRICT} -o program")]).current_dir(&folder).env("CRATE", CRATE);
    succeed(shell.env("PKG_CONFIG_PATH", folder.path().join("lib/pkgconfig")));
    folder
}

fn start(router: &TestRouter, folder: &TempDir, arguments: &[&str]) -> Process {
    let mut command = Command::new(folder.path().join("program"));
    command.args(arguments).env("NET64_CONTROL", &router.control).env_remove("LD_LIBRARY_PATH");
    Process::spawn(command).unwrap()
}

fn routers() -> impl Iterator<Item = TestRouter> {
    [Setup::Socket, Setup::Xdp].into_iter().filter(|setup| setup.can_run()).map(|setup| TestRouter::start(setup, ""))
}

#[test]
fn the_c_example_echoes_and_calls_its_master_with_the_shared_library() {
    let folder = build(&format!(r#"cc -std=c11 "$CRATE/examples/echo.c" {SHARED}"#));
    for router in routers() {
        let master = router.unconnected_socket(false);
        let address = master.local_addr().unwrap();
        let _echo = start(
            &router,
            &folder,
            &[&router.port.to_string(), &address.ip().to_string(), &address.port().to_string()],
        );
        assert_eq!(recv_from(&master), (b"heartbeat".to_vec(), (router.server_ip(false), router.port).into()));
        for ipv6 in [false, true] {
            let client = router.client_over(ipv6);
            client.assert_echoes([0, 1, 1400, 16_000]);
        }
    }
}

#[test]
fn the_cpp_example_broadcasts_and_hands_off_with_the_static_library() {
    let folder = build(&format!(r#"c++ -std=c++17 "$CRATE/examples/rooms.cpp" {STATIC}"#));
    std::fs::remove_dir_all(folder.path().join("lib")).unwrap();
    for router in routers() {
        let open = |name| {
            let room = start(&router, &folder, &[name]);
            room.wait_for_output("is open").unwrap();
            room
        };
        let _hall = open("hall");
        let ann = router.client();
        let bob = router.client();
        ann.send(b"hello");
        assert_eq!(ann.recv(), b"hall #1: hello");
        bob.send(b"hi");
        assert_eq!([ann.recv(), bob.recv()], [b"hall #1: hi"; 2]);
        let _garden = open("garden");
        bob.send(b"go garden");
        assert_eq!(bob.recv(), b"garden #2: came in");
        bob.send(b"alone");
        assert_eq!(bob.recv(), b"garden #3: alone");
    }
}

#[test]
fn misuse_gets_an_error_and_every_call_does_what_the_header_says() {
    let folder = build(&format!(r#"cc -std=c11 -D_POSIX_C_SOURCE=200809L "$CRATE/tests/calls.c" {SHARED}"#));
    let router = TestRouter::start(Setup::Socket, "");
    let program = start(&router, &folder, &[]);
    assert!(program.wait_for_exit().unwrap().success());
    assert!(program.output().trim() == env!("CARGO_PKG_VERSION"));
}

#[test]
fn the_conformance_program_passes_behind_a_router_and_standalone() {
    let folder = build(&format!(r#"cc -std=c11 -D_POSIX_C_SOURCE=200809L "$CRATE/tests/conformance.c" {SHARED}"#));
    let [port, other_port] = [(); 2].map(|()| free_udp_port().to_string());
    succeed(Command::new(folder.path().join("program")).args([&port, &other_port]).env("NET64_STANDALONE", "1"));

    let router = TestRouter::start(Setup::Socket, &format!("--port {other_port}"));
    let program = start(&router, &folder, &[&router.port.to_string(), &other_port, "router"]);
    assert!(program.wait_for_exit().unwrap().success(), "{}", program.output());
}

#[test]
fn threads_and_signals_affect_a_waiting_receive_as_on_a_kernel_socket() {
    let folder = build(&format!(r#"cc -std=c11 -D_GNU_SOURCE -pthread "$CRATE/tests/waiting.c" {SHARED}"#));
    let router = TestRouter::start(Setup::Socket, "");
    let [kernel, net64] = ["kernel", "net64"].map(|kind| start(&router, &folder, &[kind])).map(|program| {
        assert!(program.wait_for_exit().unwrap().success(), "{}", program.output());
        program.output()
    });
    assert_eq!(net64, kernel);
    assert_eq!(kernel.matches("Interrupted").count(), 2, "{kernel}");
}

#[test]
fn a_program_that_only_sends_follows_every_change_of_router() {
    let folder = build(&format!(r#"cc -std=c11 -D_POSIX_C_SOURCE=200809L "$CRATE/tests/heartbeat.c" {SHARED}"#));
    let other_port = free_udp_port().to_string();
    let flags = format!("--port {other_port}");
    let mut router = TestRouter::start(Setup::Socket, &flags);
    let master = router.unconnected_socket(false);
    let program = start(&router, &folder, &[&master.local_addr().unwrap().port().to_string(), &other_port]);
    program.wait_for_output("attached").unwrap();

    across_routers(&mut router, &Setup::Socket.flags(&flags), || {
        program.signal(Signal::USR1);
        let mut heard = [recv_from(&master).0, recv_from(&master).0];
        heard.sort();
        assert_eq!(heard, [b"events", b"socket"]);
    });
}
