//! `net64 top`, in tmux.

use std::os::unix::net::UnixStream;
use std::process::Command;

use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying, kill, programs, succeed, until};
use net64_node::Node;
use net64_testbed::{Process, wait_until};

/// A tmux server of the test's own.
struct Terminal<'a> {
    sandbox: &'a Sandbox,
    _server: Process,
}

impl<'a> Terminal<'a> {
    fn command(sandbox: &Sandbox) -> Command {
        let mut command = Command::new("tmux");
        command.args(["-u", "-f", "/dev/null", "-S"]).arg(sandbox.path("tmux")).env_remove("TMUX");
        command.env("NET64_CONTROL", &sandbox.control).env("SHELL", "/bin/sh");
        command
    }

    fn open(sandbox: &'a Sandbox, script: &str) -> Self {
        let mut server = Self::command(sandbox);
        server.arg("-D");
        let terminal = Self { sandbox, _server: Process::spawn(server).unwrap() };
        // The socket's file exists a moment before tmux listens there.
        until("tmux", || UnixStream::connect(sandbox.path("tmux")).is_ok());
        terminal.tmux(&["-N", "new-session", "-d", "-x", "80", "-y", "24", script]);
        terminal
    }

    fn tmux(&self, words: &[&str]) -> String {
        succeed(Self::command(self.sandbox).args(words))
    }

    fn wait_for(&self, holds: impl Fn(&str) -> bool) -> String {
        let screen = || self.tmux(&["capture-pane", "-p"]);
        let matching = || {
            let screen = screen();
            holds(&screen).then_some(screen)
        };
        wait_until("the screen", matching).unwrap_or_else(|_| panic!("{}", screen()))
    }
}

#[test]
fn it_follows_a_router_in_a_real_terminal_and_gives_that_back() {
    let setup = if Setup::XdpThreads.can_run() { Setup::XdpThreads } else { Setup::Socket };
    let mut router = TestRouter::start(setup, "--length 0-1 --max-nodes 20 --node-frames 64");
    let _nodes: Vec<_> = (0..20).map(|n| router.node().name(format!("\x1b]2;{n}\x07")).attach().unwrap()).collect();
    let net64 = programs::net64();
    let terminal = Terminal::open(&router.sandbox, &format!("{net64} top -d 100ms; echo ended with $?; cat"));

    terminal.wait_for(|screen| screen.contains("nodes 1-") && screen.contains(&setup.backend().to_string()));
    router.deliver(&router.client(), 123);
    let screen =
        terminal.wait_for(|screen| screen.lines().any(|line| line.contains("length") && line.ends_with(" 123")));
    assert!(screen.contains("\\u{1b}]2;0"), "{screen}");
    assert!(terminal.tmux(&["display", "-p", "#{pane_title}"]).trim().parse::<u8>().is_err());

    terminal.tmux(&["send-keys", "PageDown", "PageDown"]);
    terminal.wait_for(|screen| screen.contains("-20 of 20"));
    terminal.tmux(&["send-keys", "s"]);
    terminal.wait_for(|screen| screen.contains("by packets"));
    terminal.tmux(&["resize-window", "-x", "5", "-y", "2"]);
    terminal.wait_for(|screen| screen.starts_with("net64\n"));
    terminal.tmux(&["resize-window", "-x", "120", "-y", "50"]);
    terminal.wait_for(|screen| screen.contains("20 of at most 20 nodes"));

    kill(&router.process);
    terminal.wait_for(|screen| screen.contains("no router answers"));
    router.process = router.sandbox.spawn_router("--backend socket --max-nodes 21 --node-frames 64");
    terminal.wait_for(|screen| screen.contains("of at most 21 nodes"));
    terminal.tmux(&["send-keys", "q"]);
    terminal.wait_for(|screen| screen.contains("ended with 0"));
    assert_eq!(terminal.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
}

#[test]
fn run_and_top_end_when_their_terminal_closes() {
    let sandbox = Sandbox::new(None);
    let net64 = programs::net64();
    let script = format!(
        "{net64} run --port {} -- {net64} echo >/dev/null 2>&1 & until {net64} status >/dev/null 2>&1; do :; done; exec {net64} top",
        sandbox.port
    );
    let terminal = Terminal::open(&sandbox, &script);
    terminal.wait_for(|screen| screen.contains("serving"));
    let top = format!("/proc/{}/cmdline", terminal.tmux(&["display", "-p", "#{pane_pid}"]).trim());
    // Half of an escape sequence leaves `top` in the middle of a read when the terminal closes.
    terminal.tmux(&["send-keys", "-H", "1b", "5b"]);
    let _node = Node::builder().control(&sandbox.control).name("latecomer").attach().unwrap();
    terminal.wait_for(|screen| screen.contains("latecomer"));
    drop(terminal);
    let have_ended = || !sandbox.control.exists() && std::fs::read(&top).unwrap_or_default().is_empty();
    until("both to end", have_ended);
}

#[test]
fn without_a_terminal_it_prints_one_screen() {
    let router = TestRouter::start(Setup::Socket, "");
    let _node = router.node().name(crate::HOSTILE_NAME).attach().unwrap();
    let screen = succeed(&mut router.net64(["top", "-d", "100ms"]));
    assert!(screen.contains("serving"), "{screen}");
    assert!(screen.contains("\\u{202e}z"), "{screen}");
    crate::assert_inert(&screen);
    assert_fails_saying(&Process::spawn(Sandbox::new(None).net64(["top"])).unwrap(), &["no router answers"]);
}
