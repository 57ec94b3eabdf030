//! `play` and `watch`, in tmux.

use std::os::unix::net::UnixStream;

use net64_e2e::{programs, until};
use net64_testbed::{Process, wait_until};

use crate::folder::WorldFolder;

struct Terminal<'a> {
    folder: &'a WorldFolder,
    _server: Process,
}

impl<'a> Terminal<'a> {
    const TMUX: &'static str = "-u -f /dev/null -S tmux";

    fn open(folder: &'a WorldFolder, variables: &str, words: &str) -> Self {
        let terminal =
            Self { folder, _server: Process::spawn(folder.command("tmux", &format!("{} -D", Self::TMUX))).unwrap() };
        // The socket's file exists a moment before tmux listens there.
        until("tmux", || UnixStream::connect(folder.path("tmux")).is_ok());
        let world = programs::world();
        let script = format!(
            "stty -g >before; env {variables} {world} {words}; code=$?; stty -g | cmp - before && echo ended with $code; cat"
        );
        terminal.tmux(&["-N", "new-session", "-d", "-x", "100", "-y", "30", "sh", "-c", &script]);
        terminal
    }

    fn tmux(&self, words: &[&str]) -> String {
        let output = self.folder.command("tmux", Self::TMUX).args(words).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Waits until the screen meets a condition, and returns it with its colours.
    fn wait_for(&self, holds: impl Fn(&str) -> bool) -> String {
        let screen = || self.tmux(&["capture-pane", "-p"]);
        wait_until("the screen", || holds(&screen()).then_some(())).unwrap_or_else(|_| panic!("{}", screen()));
        self.tmux(&["capture-pane", "-p", "-e"])
    }

    fn press(&self, key: &str, then: &str) {
        self.tmux(&["send-keys", key]);
        self.wait_for(|screen| screen.contains(then));
    }

    fn assert_fills(&self, columns: usize, rows: usize) -> String {
        self.tmux(&["resize-window", "-x", &columns.to_string(), "-y", &rows.to_string()]);
        self.wait_for(|screen| screen.matches('▀').count() == columns * rows.saturating_sub(2))
    }

    fn assert_is_given_back(&self, code: u8) {
        self.wait_for(|screen| screen.contains(&format!("ended with {code}")));
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"]), "0 1\n");
    }
}

#[test]
fn a_person_plays_in_true_colour_until_the_character_logs_in_elsewhere() {
    let folder = WorldFolder::new();
    let _world = folder.serve("--shards 2 --spread 0");
    let ticket = folder.spawn("ticket bot0 --ttl 5m");
    assert!(ticket.wait_for_exit().unwrap().success());

    let terminal = Terminal::open(
        &folder,
        "COLORTERM=truecolor",
        &format!("play --server 127.0.0.1:{} --ticket {}", folder.port, ticket.output().trim()),
    );

    terminal.wait_for(|screen| screen.contains("Idle") && screen.contains("items 3/8"));
    terminal.press("p", "items 2/8");
    // Picking up is refused if the item has yet to be seen, so the key is pressed until it works.
    terminal.wait_for(|screen| {
        let is_picked_up = screen.contains("items 3/8");
        if !is_picked_up {
            terminal.tmux(&["send-keys", "e"]);
        }
        is_picked_up
    });

    terminal.press("w", "Moving");
    terminal.press("f", "Flying");
    let screen = terminal.assert_fills(120, 40);
    assert!(screen.contains("38;2;"));
    assert!(screen.contains("255;255;255"));
    terminal.assert_fills(1, 1);
    terminal.assert_fills(80, 24);

    let _bot = folder.bots("1");
    terminal.assert_is_given_back(1);
    terminal.wait_for(|screen| screen.replace('\n', "").contains("logged in elsewhere"));
}

#[test]
fn an_operator_watches_in_256_colours() {
    let folder = WorldFolder::new();
    let _world = folder.serve("--shards 3 --spawn -60,179.999");
    let _bots = folder.bots("12");
    let terminal = Terminal::open(&folder, "-u COLORTERM TERM=xterm-256color", "watch");
    terminal.wait_for(|screen| screen.contains("12 players") && screen.contains("■ 2:"));
    terminal.press("g", "179.99");
    terminal.press("+", "5.3 m a pixel");
    let screen = terminal.assert_fills(90, 25);
    assert!(screen.contains("38;5;"));
    assert!(!screen.contains("38;2;"));
    terminal.tmux(&["send-keys", "q"]);
    terminal.assert_is_given_back(0);
}
