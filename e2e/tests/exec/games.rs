//! Real game servers, joined by their real clients.
//!
//! All of them run in namespaces that have no route out, with their master servers turned off and no name service.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use net64_e2e::{Setup, TestRouter, drops, programs, succeed, until};
use net64_testbed::{Process, wait_until};

use crate::kit::{FLAGS, wait_for_xdp, xdp_router};

/// Debian keeps games out of root's path.
const GAMES: &str = "/usr/games";

/// Turns a command for `unshare` into one that runs `words` with a home of its own, and looks names up only in files.
fn offline(router: &TestRouter, mut unshare: Command, words: &[&str]) -> Process {
    let home = router.path("");
    fs::write(home.join("nsswitch.conf"), "passwd: files\nhosts: files\n").unwrap();
    unshare.args(["--mount", "sh", "-ec", r#"mount --bind nsswitch.conf /etc/nsswitch.conf; exec "$@""#, "sh"]);
    unshare.args(words).current_dir(&home).env("HOME", &home).env_remove("XDG_DATA_HOME").env_remove("XDG_CONFIG_HOME");
    unshare.env("PATH", format!("{}:{GAMES}", std::env::var("PATH").unwrap()));
    unshare.envs([("DISPLAY", ":9"), ("SDL_AUDIODRIVER", "dummy"), ("LP_NUM_THREADS", "0")]);
    Process::spawn(unshare).unwrap()
}

fn start_server(router: &TestRouter, words: &[&str]) -> Process {
    offline(router, router.server_command("unshare"), &[&[programs::net64(), "exec", "--"], words].concat())
}

/// Starts a client, and the X server that it draws on. That has only an abstract socket, which stays in the namespace.
fn start_client(router: &TestRouter, words: &[&str]) -> [Process; 2] {
    let mut xvfb = router.client_command("Xvfb");
    xvfb.args([":9", "-screen", "0", "320x240x24", "-nolock", "-nolisten", "unix", "-displayfd", "1"]);
    let screen = Process::spawn(xvfb).unwrap();
    screen.wait_for_output("9\n").unwrap();
    [offline(router, router.client_command("unshare"), words), screen]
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
    client.send(&[b"\xff\xff\xff\xff", request.as_bytes()].concat());
    String::from_utf8_lossy(&client.recv()).into_owned()
}

#[test]
fn openarena() {
    let Some(mut router) = xdp_router() else { return };
    let settings = "+set dedicated 1 +set net_port 7777 +set net_port6 7777 +set rconPassword secret +set bot_enable 0";
    let no_masters: String = (1..=5).map(|number| format!("set sv_master{number} \"\"\n")).collect();
    fs::create_dir_all(router.path(".openarena/baseoa")).unwrap();
    fs::write(router.path(".openarena/baseoa/autoexec.cfg"), no_masters).unwrap();
    let line = format!("openarena-server {settings} +map oa_dm1");
    let server = start_server(&router, &Vec::from_iter(line.split(' ')));
    server.wait_for_output("InitGame").unwrap();

    let line = format!(
        "openarena +set cl_renderer opengl1 +set cl_motd 0 +set r_norefresh 1 +set r_mode 0 +set r_picmip 8 +set s_initsound 0 \
         +set com_maxfps 30 +set com_introplayed 1 +connect {}",
        router.address()
    );
    let _client = start_client(&router, &Vec::from_iter(line.split(' ')));
    play_on(&mut router, &server, ["ClientBegin: 0", "ClientDisconnect"], |router| {
        let players = ask_quake(router, "rcon secret status");
        assert!(players.contains(&router.client_host().ipv4.to_string()), "{players}");
        ask_quake(router, "rcon secret map oa_dm2");
    });
    assert!(ask_quake(&router, "getstatus").contains("\\mapname\\oa_dm2"));
}

/// Runs a server on the Teeworlds engine with Teeworlds's client, and changes the level from its TCP console.
fn play_teeworlds(program: &str, data: &str, [first_map, change_level]: [&str; 2]) {
    const ENTERED: &str = "player has entered the game";
    let Some(mut router) = xdp_router() else { return };
    let settings = format!(
        "sv_register 0\nsv_port 7777\nsv_map {first_map}\nec_bindaddr \"\"\nec_port 7777\nec_password secret\n"
    );
    fs::write(router.path("autoexec_server.cfg"), settings).unwrap();
    let folders = format!("add_path $CURRENTDIR\nadd_path {data}\nadd_path /usr/share/games/teeworlds/data\n");
    fs::write(router.path("storage.cfg"), folders).unwrap();
    let masters: String = (1..=4).map(|number| format!("master{number}.teeworlds.com 127.0.0.1:8283\n")).collect();
    fs::write(router.path("masters.cfg"), masters).unwrap();
    let server = start_server(&router, &["stdbuf", "-oL", program, "-f", "autoexec_server.cfg"]);
    until("the server's port", || !router.status().nodes.is_empty());

    let connect = format!("connect {}", router.address());
    let settings = "cl_version_server 127.0.0.1; cl_show_welcome 0; snd_enable 0; gfx_fullscreen 0; gfx_screen_width 320; \
                    gfx_screen_height 240; gfx_limitfps 1; gfx_maxfps 30; cl_cpu_throttle 20; cl_show_menu_map 0";
    let _client = start_client(&router, &["teeworlds", settings, &connect]);
    play_on(&mut router, &server, [ENTERED, "leave player"], |router| {
        let mut console = router.on_server(|| TcpStream::connect("127.0.0.1:7777")).unwrap();
        write!(console, "secret\n{change_level}\n").unwrap();
        // The server would drop a console that had gone, and its command with it.
        wait_for_count(&server, ENTERED, 2);
    });
    assert!(server.output().contains(&format!("{}:", router.client_host().ipv4)), "{}", server.output());
}

#[test]
fn teeworlds() {
    play_teeworlds("teeworlds-server", "/usr/share/games/teeworlds/data", ["dm1", "sv_map dm2; reload"]);
}

#[test]
fn ddnet() {
    play_teeworlds("DDNet-Server", "/usr/share/games/ddnet/data", ["Tutorial", "change_map LearnToPlay"]);
}
