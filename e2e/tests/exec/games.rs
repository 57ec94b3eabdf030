//! Real game servers, joined by their real clients.

use std::io::Write;
use std::net::TcpStream;

use net64_e2e::{Setup, TestRouter, drops, programs, succeed};
use net64_testbed::games::{self, Home, PASSWORD};
use net64_testbed::{Process, wait_until};

use crate::kit::{FLAGS, wait_for_xdp, xdp_router};

/// Starts a server under `net64 exec`, and a client once that has printed `ready`. Returns them, and the client's screen.
fn start(router: &TestRouter, server: &[String], ready: &str, client: &[String]) -> (Process, [Process; 2]) {
    let home = Home::new(&router.path("")).unwrap();
    let control = router.path("control");
    let exec = [programs::net64(), "exec", "--control", control.to_str().unwrap(), "--"].map(str::to_owned);
    let server = Process::spawn(home.command(&router.server().namespace, &[&exec, server].concat())).unwrap();
    server.wait_for_output(ready).unwrap();
    (server, home.start_client(&router.client_host().namespace, client).unwrap())
}

#[track_caller]
fn wait_for_count(server: &Process, text: &str, count: usize) {
    let outcome = wait_until(text, || (server.output().matches(text).count() >= count).then_some(()));
    assert!(outcome.is_ok(), "fewer than {count} of {text:?} in: {}", server.output());
}

/// Follows a player, who has `entered` once, through a change of level and a takeover. `left` is what the server would say if
/// it lost the player.
fn play_on(router: &mut TestRouter, server: &Process, [entered, left]: [&str; 2], change_level: impl Fn(&TestRouter)) {
    wait_for_count(server, entered, 1);
    wait_for_xdp(router, 20);
    change_level(router);
    wait_for_count(server, entered, 2);
    let player = || {
        let sessions = succeed(&mut router.net64(["sessions"]));
        sessions
            .lines()
            .find(|line| line.contains("established"))
            .map(|line| line.split(' ').next().unwrap().to_owned())
    };
    let session = wait_until("the player to be established", player).unwrap();
    assert_eq!(drops(&router.status()), []);

    router.take_over(&Setup::Xdp.flags(FLAGS));
    wait_for_xdp(router, 40);
    assert!(succeed(&mut router.net64(["sessions", &session])).contains("established"));
    assert_eq!(drops(&router.status()), []);
    assert!(!server.output().contains(left) && !server.output().contains("net64:"), "{}", server.output());
}

/// Sends a request that needs no connection to a server on the Quake 3 engine, and returns its answer.
fn ask_quake(router: &TestRouter, request: &str) -> String {
    let client = router.client();
    client.send(&games::quake_request(request));
    String::from_utf8_lossy(&client.recv()).into_owned()
}

#[test]
fn openarena() {
    let Some(mut router) = xdp_router() else { return };
    let client = games::openarena_client(router.address());
    let (server, _client) = start(&router, &games::openarena_server(7777), "InitGame", &client);
    play_on(&mut router, &server, ["ClientBegin: 0", "ClientDisconnect"], |router| {
        let players = ask_quake(router, &format!("rcon {PASSWORD} status"));
        assert!(players.contains(&router.client_host().ipv4.to_string()), "{players}");
        ask_quake(router, &format!("rcon {PASSWORD} map oa_dm2"));
    });
    assert!(ask_quake(&router, "getstatus").contains("\\mapname\\oa_dm2"));
}

/// Runs a server on the Teeworlds engine with Teeworlds's client, and changes the level from its TCP console.
fn play_teeworlds(program: &str, [first_map, change_level]: [&str; 2]) {
    const ENTERED: &str = "player has entered the game";
    let Some(mut router) = xdp_router() else { return };
    let server = games::teeworlds_server(program, 7777, &format!("sv_map {first_map}"));
    let (server, _client) = start(&router, &server, "server name is", &games::teeworlds_client(router.address()));
    play_on(&mut router, &server, [ENTERED, "leave player"], |router| {
        let mut console = router.on_server(|| TcpStream::connect("127.0.0.1:7777")).unwrap();
        write!(console, "{PASSWORD}\n{change_level}\n").unwrap();
        // The server would drop a console that had gone, and its command with it.
        wait_for_count(&server, ENTERED, 2);
    });
    assert!(server.output().contains(&format!("{}:", router.client_host().ipv4)), "{}", server.output());
}

#[test]
fn teeworlds() {
    play_teeworlds("teeworlds-server", ["dm1", "sv_map dm2; reload"]);
}

#[test]
fn ddnet() {
    play_teeworlds("DDNet-Server", ["Tutorial", "change_map LearnToPlay"]);
}
