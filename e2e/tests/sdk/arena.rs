//! `net64 deploy` and `net64 drain` under live players, with the arena as the game.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use net64_arena::client::Bot;
use net64_e2e::{
    Sandbox, SetOnDrop, Setup, TestRouter, assert_fails_saying, on_every_backend, programs, recv_from, succeed, until,
};
use net64_router::status::Status;
use net64_testbed::{Process, free_udp_port, wait_until};
use rustix::process::Signal;

on_every_backend!(a_rolling_deploy_loses_no_step);

const BOTS: usize = 24;

/// Has bots play in four rooms during `work`. Then checks that their rooms have taken every step that they sent.
fn under_players(sandbox: &Sandbox, work: impl FnOnce()) {
    let (is_over, playing) = (AtomicBool::new(false), AtomicU64::new(0));
    let clients = [(); BOTS].map(|()| sandbox.client());
    let play = |number: usize, socket: &std::net::UdpSocket| {
        let name = format!("bot {number}");
        let (mut bot, mut buffer) = (Bot::new(&format!("room {}", number % 4), &name), [0; 2048]);
        socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
        // One step for each view, so that a slow machine slows the bot with the server.
        let mut receive = |bot: &mut Bot| {
            let answer = socket.recv(&mut buffer).ok().and_then(|len| bot.receive(&buffer[..len]));
            answer.inspect(|answer| _ = socket.send(&answer[..]).unwrap());
        };
        while !is_over.load(Relaxed) {
            socket.send(&bot.tick()).unwrap();
            receive(&mut bot);
            playing.fetch_or(u64::from(bot.view.is_some()) << number, Relaxed);
        }
        until("every step to be taken", || {
            receive(&mut bot);
            let players = &bot.view.as_ref().unwrap().players;
            players.len() == BOTS / 4 && players.iter().any(|it| it.name == name && it.steps == bot.steps_sent)
        });
    };
    std::thread::scope(|scope| {
        let _end = SetOnDrop(&is_over);
        for (number, client) in clients.iter().enumerate() {
            scope.spawn(move || play(number, &client.0));
        }
        until("all to play", || playing.load(Relaxed).count_ones() as usize == BOTS);
        work();
    });
}

/// Starts `net64 run` with two nodes, which run the sandbox's link `game`.
fn run(sandbox: &Sandbox, flags: &str) -> Process {
    let ports = [sandbox.port, free_udp_port()].map(|port| port.to_string());
    install(sandbox, programs::arena());
    let mut command = sandbox.net64(["run", "--copies", "2", "--port", &ports[0], "--port", &ports[1]]);
    command.args(flags.split_whitespace()).arg("--").arg(sandbox.path("game"));
    command.args(["serve", "--port", &ports[0], "--query-port", &ports[1]]);
    let run = Process::spawn(command).unwrap();
    pids(sandbox);
    run
}

fn install(sandbox: &Sandbox, program: &str) {
    _ = fs::remove_file(sandbox.path("game"));
    symlink(program, sandbox.path("game")).unwrap();
}

/// Waits until there are two nodes, and returns their processes.
fn pids(sandbox: &Sandbox) -> [u32; 2] {
    let pids = |status: Status| Vec::from_iter(status.nodes.iter().map(|node| node.pid)).try_into().ok();
    wait_until("two nodes", || pids(Status::fetch(Some(&sandbox.control)).ok()?)).unwrap()
}

fn a_rolling_deploy_loses_no_step(setup: Setup) {
    let sandbox = Sandbox::new(setup.network());
    let _run = run(&sandbox, &setup.flags(""));
    let old = pids(&sandbox);
    under_players(&sandbox, || {
        let deploy = Process::spawn(sandbox.net64(["deploy"])).unwrap();
        assert!(deploy.wait_for_exit().unwrap().success(), "{}", deploy.output());
        assert_eq!(deploy.output().matches("has been replaced").count(), 2, "{}", deploy.output());
        assert!(pids(&sandbox).iter().all(|pid| !old.contains(pid)));
    });
}

#[test]
fn a_build_that_fails_or_never_attaches_changes_nothing_and_a_signal_deploys_the_next() {
    let sandbox = Sandbox::new(None);
    let run = run(&sandbox, "");
    let old = pids(&sandbox);
    let deploy = |flags: &[&str]| Process::spawn(sandbox.net64(["deploy"].iter().chain(flags))).unwrap();
    under_players(&sandbox, || {
        install(&sandbox, "/bin/false");
        assert_fails_saying(&deploy(&[]), &["the new build of", "the old one goes on"]);
        install(&sandbox, "/nowhere");
        assert_fails_saying(&deploy(&[]), &["No such file"]);

        let idler = sandbox.path("idler");
        succeed(
            std::process::Command::new("sh")
                .args(["-c", r#"printf '#!/bin/sh\nsleep 60' >$0; chmod +x $0"#])
                .arg(&idler),
        );
        install(&sandbox, idler.to_str().unwrap());
        assert_fails_saying(&deploy(&["--start-timeout", "300ms"]), &["was not ready within 300ms"]);
        assert_fails_saying(&deploy(&["--node", "2"]), &["there is no node 2"]);
        assert_eq!(pids(&sandbox), old);

        install(&sandbox, programs::arena());
        run.signal(Signal::USR2);
        until("both to be replaced", || run.output().matches("has been replaced").count() == 2);
        assert!(pids(&sandbox).iter().all(|pid| !old.contains(pid)));
    });
}

#[test]
fn draining_until_empty_waits_for_players_and_not_for_a_heartbeat_or_a_browser() {
    let query_port = free_udp_port();
    let router = TestRouter::start(Setup::Socket, &format!("--port {query_port}"));
    let master = router.unconnected_socket(false);
    let serve = || {
        let mut command = router.server_command(programs::arena());
        let flags =
            format!("serve --port {} --query-port {query_port} --master {}", router.port, master.local_addr().unwrap());
        command.args(flags.split(' ')).env("NET64_CONTROL", &router.control);
        Process::spawn(command).unwrap()
    };
    let old = serve();
    master.send_to(b"listed", recv_from(&master).1).unwrap();

    let mut new = None;
    under_players(&router, || {
        router.client_of_port(query_port).send(b"rooms?");
        let drain = Process::spawn(router.net64(["drain", "--until-empty", &old.pid().to_string()])).unwrap();
        drain.wait_for_output(&format!("{BOTS} ")).unwrap();
        assert!(drain.exit_status().is_none(), "{}", drain.output());
        new = Some(serve());
        assert!(drain.wait_for_exit().unwrap().success(), "{}", drain.output());
    });
}

#[test]
fn the_arena_and_its_bot_run_with_no_router() {
    let [port, query_port] = [(); 2].map(|()| free_udp_port().to_string());
    let sandbox = Sandbox::new(None);
    let mut serve = sandbox.server_command(programs::arena());
    serve.args(["serve", "--port", &port, "--query-port", &query_port]).env("NET64_STANDALONE", "1");
    let _server = Process::spawn(serve).unwrap();
    let mut bot = sandbox.client_command(programs::arena());
    bot.args(["bot", "hall", "ann", "--server", &format!("127.0.0.1:{port}")]);
    Process::spawn(bot).unwrap().wait_for_output(r#"[("ann", "#).unwrap();
}
