//! Settings from flags, variables and a file, and `net64 config`.

use net64_e2e::{Sandbox, assert_fails_saying, succeed};
use net64_router::status::Status;
use net64_testbed::{Process, free_udp_port};

/// Has `net64 config --check` read a file, and returns its output or its complaint.
fn check(sandbox: &Sandbox, bytes: impl AsRef<[u8]>) -> Result<String, String> {
    let output = sandbox.net64(["config", "--check"]).arg(sandbox.write_settings(bytes)).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

#[test]
fn flags_overrule_variables_which_overrule_the_file() {
    let sandbox = Sandbox::new(None);
    let other_port = free_udp_port();
    let file = sandbox.write_settings(format!(
        "control = 'control'\nport = [{other_port}]\nmax-nodes = 3\nmax-sessions = 30\nmax-pending = 3\nbusy-poll = true"
    ));
    let mut command = sandbox.net64(["router", "--max-nodes", "5", "--busy-poll=no"]);

    command.env("NET64_CONTROL", "").env("NET64_CONFIG", file).env("NET64_MAX_NODES", "4");
    command
        .env("NET64_MAX_SESSIONS", "40")
        .env("NET64_MAX_PENDING", "")
        .env("NET64_PORT", format!("{}, 9", sandbox.port));
    let router = Process::spawn(command).unwrap();
    router.wait_for_output("serving").unwrap();

    // The control path is beside the file, wherever the router was started.
    let Status { max_nodes, sessions, ports, .. } = Status::fetch(Some(&sandbox.control)).unwrap();
    assert_eq!(max_nodes, 5);
    assert_eq!(sessions.max, 40);
    assert_eq!(sessions.max_pending, 3);
    assert_eq!(ports, [sandbox.port.to_string(), "9".to_owned()]);
}

#[test]
fn the_printed_default_sets_nothing_has_every_flag_and_is_valid_line_by_line() {
    let sandbox = Sandbox::new(None);
    let default = succeed(&mut sandbox.net64(["config"]));
    assert_eq!(check(&sandbox, &default).unwrap(), "The file is valid.\n");

    let is_setting = |line: &&str| !line.is_empty() && !line.starts_with([' ', '#']);
    let lines: Vec<_> = default.lines().filter_map(|line| line.strip_prefix('#').filter(is_setting)).collect();
    let all = check(&sandbox, lines.join("\n")).unwrap();
    let help = succeed(&mut sandbox.net64(["router", "-h"]));
    let flags = help.lines().filter_map(|line| line.strip_prefix("      --")?.split([' ', '[']).next());
    let flags: Vec<_> = flags.collect();

    assert!(flags.len() > 30);
    for flag in flags {
        assert!(all.contains(&format!("{flag}: ")), "{flag}: {all}");
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_its_fix() {
    let sandbox = Sandbox::new(None);
    for (line, fix) in [
        ("prot = 7777", "did you mean `port`?"),
        ("max_nodes = 4", "did you mean `max-nodes`?"),
        ("zzz = 4", "`net64 config` prints them all"),
        ("backend = 'sockets'", "did you mean \"socket\"?"),
        ("idle-timeout = 30", "with its unit, such as 500ms"),
        ("idle-timeout = 30s", "write idle-timeout = \"30s\""),
        ("deny = [10.0.0.0/8, ::1]", "write deny = [\"10.0.0.0/8\", \"::1\"]"),
        ("inherit = Yes", "write inherit = true"),
        ("inherit = 'maybe'", "give true or false"),
        ("metrics = true", "as in metrics = \"127.0.0.1:9464\""),
        ("iface = ['a', 'b']", "takes no array"),
        ("iface = ''", "leave the line out"),
        ("port = []", "at least one port"),
        ("port = [7777, 70000]", "from 1 to 65535"),
        ("max-nodes = 300", "from 1 to 256"),
        ("max-sessions = 1.5", "a whole number"),
        ("vouch-budget = '3 parsecs'", "such as 64kB"),
        ("deny = '10.0.0.1/8'", "give 10.0.0.0/8 or 10.0.0.1"),
        ("busy-poll = true", "name one with --iface"),
        ("wait = 'sleep'", "repeats an earlier line"),
        ("[guard]", "only [pool.PORT] and [confine.USER] are"),
        ("confine = 'alice'", "such as [confine.alice]"),
        ("confine.alice.ports = 7777", "did you mean `port`?"),
        ("confine.alice.port = 9", "which no --port allows"),
        ("confine.alice.port = []", "takes no array"),
        ("confine.alice.pools = 'none'", "give true or false"),
        ("confine.alice.max-nodes = -1", "from 1 to 256"),
        ("confine.alice.loops = 1", "move it above the first [confine] table"),
        ("[pool.http]", "write [pool.7777]"),
        ("pool.7777.loops = 1", "move it above the first [pool] table"),
        ("pool.7777.idle-timout = '1s'", "did you mean `idle-timeout`?"),
        ("pool.9.inherit = true", "which no --port allows"),
        ("\"\\u001b[2J\" = 1", "\\u{1b}[2J"),
    ] {
        let error = check(&sandbox, format!("# A comment\nwait = 'spin'\n{line}\n")).unwrap_err();
        assert!(error.contains("net64.toml, line 3: "), "{error}");
        assert!(error.contains(fix), "{error}");
        assert!(error.lines().count() == 1, "{error}");
    }
    assert_eq!(check(&sandbox, "prot = 1\nloops = 1\nwait = 2").unwrap_err().lines().count(), 2);

    let mut router = sandbox.net64(["router"]);
    router.env("NET64_IDLE_TIMEOUT", "soon");
    assert_fails_saying(&Process::spawn(router).unwrap(), &["NET64_IDLE_TIMEOUT", "with its unit"]);
    let mut router = sandbox.net64(["router"]);
    router.env("NET64_MAXNODES", "3");
    assert_fails_saying(&Process::spawn(router).unwrap(), &["did you mean NET64_MAX_NODES?"]);

    for (path, reason) in [("/nonexistent.toml", "No such file"), ("/dev/zero", "not a regular file")] {
        assert_fails_saying(&sandbox.spawn_router(&format!("--config {path}")), &[path, reason]);
    }
}

#[test]
fn a_huge_file_is_refused_without_being_checked_to_its_end_and_long_lists_are_taken() {
    let sandbox = Sandbox::new(None);
    let lines = |count: u32, line: fn(u32) -> String| String::from_iter((1..=count).map(line));
    for (text, reason) in [
        (" ".repeat(9 << 20), "over 8 MiB"),
        (format!("port = [{}]", "1,".repeat(3_000_000)), "values or lines"),
        (format!("pin = '{}1'", "1,".repeat(500_000)), "over 8192 values"),
        (lines(60_000, |port| format!("pool.{port}.inherit = true\n")), "over 8192 values"),
        (lines(100_000, |number| format!("key{number} = 1\n")), "no setting \"key10\""),
        (format!("{} = 1", "k".repeat(1 << 20)), "no setting"),
        (format!("wait = '{}'", "k".repeat(1 << 20)), "cannot be"),
    ] {
        let error = check(&sandbox, text).unwrap_err();
        assert!(error.len() < 2000 && error.contains(reason), "{reason}: {error:.2000}");
    }

    let ranges = lines(70_000, |number| format!("'10.{}.{}.{}',\n", number >> 16, number >> 8 & 255, number & 255));
    assert!(check(&sandbox, format!("deny = [{ranges}]")).unwrap().contains("\"10.1.17.112\""));
}

#[test]
fn a_file_reads_the_same_however_an_editor_saved_it() {
    let sandbox = Sandbox::new(None);
    let text = "# café\nmax-sessions = 10_000\nlength = '8-1.2kB'\n\n[pool.7777]\nvouch-budget = '1MiB/s'\n";
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1: Vec<u8> = text.chars().map(|character| character as u8).collect();
    let expected = check(&sandbox, text).unwrap();
    assert!(expected.contains("max-sessions: \"10000\""), "{expected}");
    assert!(expected.contains("7777:vouch-budget=1MiB/s"), "{expected}");
    for bytes in [windows.clone().into_bytes(), utf16, latin1] {
        assert_eq!(check(&sandbox, bytes).unwrap(), expected);
    }
    assert!(check(&sandbox, windows + "prot = 1\r\n").unwrap_err().contains("line 7"));
}

#[test]
fn no_damage_to_a_file_causes_a_panic_or_reaches_the_terminal() {
    let sandbox = Sandbox::new(None);
    let sound = "port = [7777, '8-9']\ninherit = true\ndeny = ['::1']\n[pool.7777]\nidle-timeout = \"2m\"\n".as_bytes();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = sound.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let likely = *random.choice(b"\n\r=[]'\"#.,{\x1b").unwrap();
            bytes[at] = if random.bool() { random.u8(..) } else { likely };
        }
        crate::assert_inert(&check(&sandbox, bytes).unwrap_or_else(|error| error));
    }
}
