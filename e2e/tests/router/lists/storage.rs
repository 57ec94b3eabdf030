//! The list file: what it keeps, and what happens when it cannot be written or read.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use net64_e2e::{Sandbox, Setup, TestRouter, kill, on_every_backend, until};
use net64_surface::fixture;

use super::{assert_denied, assert_refused, assert_succeeds_saying, net64, spawn};

on_every_backend!(bans_outlive_a_stop_and_a_reboot_and_expire_meanwhile);

/// Returns the path of the list file of a sandbox's router.
fn list_file(sandbox: &Sandbox) -> PathBuf {
    let control = sandbox.path("").canonicalize().unwrap().join("control");
    sandbox.path("state").join(control.to_str().unwrap()[1..].replace('/', "+")).join("lists")
}

/// Starts a router on a list file with these bytes.
fn start_on(bytes: impl AsRef<[u8]>) -> TestRouter {
    let sandbox = Sandbox::new(None);
    let path = list_file(&sandbox);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    sandbox.start_router("--backend socket")
}

/// Kills the router, and removes its files beside the control path, as a power cut would.
fn cut_power(router: &TestRouter) {
    kill(&router.process);
    for file in fs::read_dir(router.path("")).unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with("control") {
            fs::remove_file(file.path()).unwrap();
        }
    }
}

fn bans_outlive_a_stop_and_a_reboot_and_expire_meanwhile(setup: Setup) {
    let mut router = TestRouter::start(setup, "");
    assert!(!router.path("state").exists(), "there is nothing to keep yet");
    let ip = router.client().address().ip();
    net64(&router, &format!("deny {ip} --port {} --for 1h", router.port));
    net64(&router, "deny 198.51.100.0/24 198.51.100.7");
    net64(&router, "deny --remove 198.51.100.7");
    net64(&router, "allow --metered 2001:db8:1::/48");
    let lists = |router: &TestRouter| [net64(router, "deny"), net64(router, "allow")];
    let before = lists(&router);
    assert_eq!(before.each_ref().map(|list| list.lines().count()), [2, 1]);

    router.exit_and_restart(&setup.flags(""));
    assert_eq!(lists(&router), before);

    net64(&router, "deny 203.0.113.1 --for 500ms");
    let over = SystemTime::now() + Duration::from_millis(1500);
    cut_power(&router);
    until("the ban's time to be over", || SystemTime::now() > over);
    router.crash_and_restart(&setup.flags(""));
    assert_eq!(lists(&router), before);
    let _echo = router.echo("");
    assert_denied(&router, &router.client(), 10);
}

#[test]
fn routers_with_different_control_paths_share_no_bans() {
    let mut first = TestRouter::start(Setup::Socket, "");
    net64(&first, "deny 198.51.100.1");
    let mut second = TestRouter::start(Setup::Socket, &format!("--state-dir {}", first.path("state").display()));
    net64(&second, "deny 198.51.100.2");

    // Another spelling of a path is the same path.
    std::os::unix::fs::symlink(first.path(""), first.path("link")).unwrap();
    first.exit_and_restart(&format!("--control {}", first.path("link/./control").display()));
    second.exit_and_restart(&format!("--state-dir {}", first.path("state").display()));
    assert_eq!([net64(&first, "deny"), net64(&second, "deny")], ["198.51.100.1/32\n", "198.51.100.2/32\n"]);
}

#[test]
fn a_change_that_cannot_be_saved_is_an_error_unless_it_is_forced() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let _echo = router.echo("");
    let client = router.client();
    client.assert_echo(10);
    fs::write(router.path("state"), "in the way").unwrap();

    for line in ["deny 127.0.0.1", "allow 127.0.0.1", "kick --deny 127.0.0.1"] {
        assert_refused(&router, line, &["could not be saved", "state", "--state-dir"]);
    }
    assert_eq!(net64(&router, "deny") + &net64(&router, "allow"), "");
    client.assert_echo(11);

    for line in ["kick --deny --force 127.0.0.1", "deny --force 127.0.0.1"] {
        assert_succeeds_saying(&router, line, "will end with the router");
    }
    assert_denied(&router, &client, 10);

    // The next change that can be saved takes the forced one along.
    fs::remove_file(router.path("state")).unwrap();
    net64(&router, "deny 198.51.100.1");
    router.exit_and_restart("");
    assert_eq!(net64(&router, "deny"), "127.0.0.1/32\n198.51.100.1/32\n");
}

#[test]
fn a_takeover_brings_the_lists_to_another_state_folder_and_a_ban_waits_for_it() {
    let mut router = TestRouter::start(Setup::Socket, "");
    net64(&router, "deny 198.51.100.1");

    // The test plays a new router that has had the offer, and then fails.
    let mut caller = BufReader::new(UnixStream::connect(router.control.with_added_extension("admin")).unwrap());
    writeln!(caller.get_mut(), r#"{{"request":"takeover"}}"#).unwrap();
    caller.read_line(&mut String::new()).unwrap();
    let ban = spawn(&router, "deny 198.51.100.2");
    for _ in 0..5 {
        assert_eq!(net64(&router, "deny"), "198.51.100.1/32\n");
    }
    drop(caller);
    assert!(ban.wait_for_exit().unwrap().success());

    let elsewhere = format!("--state-dir {}", router.path("elsewhere").display());
    router.take_over(&elsewhere);
    router.exit_and_restart(&elsewhere);
    assert_eq!(net64(&router, "deny"), "198.51.100.1/32\n198.51.100.2/32\n");
}

#[test]
fn a_takeover_brings_no_removed_ban_back_from_an_old_state_folder() {
    let mut router = TestRouter::start(Setup::Socket, "");
    net64(&router, "deny 198.51.100.1 198.51.100.2");
    for (removed, left) in [("198.51.100.1", "198.51.100.2/32\n"), ("198.51.100.2", "")] {
        router.take_over(&format!("--state-dir {}", router.path("elsewhere").display()));
        net64(&router, &format!("deny --remove {removed}"));
        router.take_over("");
        assert_eq!(net64(&router, "deny"), left);
        router.exit_and_restart("");
        assert_eq!(net64(&router, "deny"), left);
    }
}

#[test]
fn a_takeover_keeps_the_entries_of_a_file_that_the_old_router_could_not_read() {
    for unreadable in ["{\"version\":2}\n", "{\"version\":1}\n?\n"] {
        let mut router = start_on(unreadable);
        fs::write(list_file(&router), fs::read(fixture("lists-1/lists")).unwrap()).unwrap();
        router.take_over("");
        assert_eq!(net64(&router, "deny"), STORED_DENY);
    }
}

#[test]
fn a_router_that_would_lose_the_lists_may_not_take_over() {
    let router = TestRouter::start(Setup::Socket, "");
    net64(&router, "deny 198.51.100.2 --for 1h");

    let mut caller = UnixStream::connect(router.control.with_added_extension("admin")).unwrap();
    caller.write_all(b"{\"request\":\"takeover\"}\n\"release\"\n").unwrap();
    router.process.wait_for_output("of an earlier release").unwrap();
    assert!(net64(&router, "deny").starts_with("198.51.100.2/32"));
}

#[test]
fn a_damaged_byte_costs_only_a_few_ranges_of_a_feed() {
    let mut router = TestRouter::start(Setup::Socket, "");
    net64(&router, "deny 192.0.2.1");
    let feed = router.path("feed");
    fs::write(&feed, String::from_iter((1..=2000).map(|host| format!("2001:db8::{host}\n")))).unwrap();
    net64(&router, &format!("deny --file {}", feed.display()));

    let sound = fs::read_to_string(list_file(&router)).unwrap();
    fs::write(list_file(&router), sound.replace("::1000/", "::1000?")).unwrap();
    router.exit_and_restart("");
    assert_eq!(net64(&router, "deny").lines().count(), 2001 - 256);
}

#[test]
fn the_file_does_not_grow_with_changes_that_cancel_out() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let ranges = String::from_iter((0..=255).map(|host| format!(" 198.51.100.{host}")));
    net64(&router, "deny 192.0.2.1");
    for _ in 0..10 {
        net64(&router, &format!("deny {ranges}"));
        net64(&router, &format!("deny --remove {ranges}"));
    }
    assert!(fs::metadata(list_file(&router)).unwrap().len() < 10 * ranges.len() as u64);
    router.exit_and_restart("");
    assert_eq!(net64(&router, "deny"), "192.0.2.1/32\n");
}

const STORED_DENY: &str = "192.0.2.7/32 # net64: until=2200-01-01T00:00:00Z\n198.51.100.0/24\n\
                           203.0.113.9/32 # net64: port=7777\n2001:db8:bad::/48\n";

#[test]
fn a_list_file_of_version_1_opens_whole() {
    let router = start_on(fs::read(fixture("lists-1/lists")).unwrap());
    assert_eq!(net64(&router, "deny"), STORED_DENY);
    assert_eq!(net64(&router, "allow"), "192.0.2.7/32\n198.51.100.128/25 # metered\n");
}

#[test]
fn a_change_that_a_crash_cut_short_is_left_out_and_damage_costs_only_its_line() {
    let sound = fs::read_to_string(fixture("lists-1/lists")).unwrap();
    let cut_short = format!("{sound}{{\"add\":[{{\"terms\":{{\"listing\":\"deny\"}},\"ranges\":[\"10.0.0.0/8\"");
    let damaged = sound.replacen('\n', "\n\0\0\0\n", 1);

    for (bytes, is_damaged) in [(cut_short, false), (damaged, true)] {
        let mut router = start_on(&bytes);
        assert_eq!(router.process.output().contains("damaged at line 2"), is_damaged);
        net64(&router, "deny 2001:db8:f00::/48");
        router.exit_and_restart("");
        assert!(!router.process.output().contains("damaged"));
        assert_eq!(net64(&router, "deny"), format!("{STORED_DENY}2001:db8:f00::/48\n"));
        assert_eq!(fs::read_to_string(list_file(&router).with_extension("damaged")).ok(), is_damaged.then_some(bytes));
    }
}

#[test]
fn a_file_of_a_later_version_is_never_replaced() {
    let bytes = "{\"version\":2}\nsomething new\n";
    let router = start_on(bytes);
    assert!(router.process.output().contains("it is of version 2"));
    assert_refused(&router, "deny 192.0.2.1", &["could not read"]);
    assert_eq!(fs::read_to_string(list_file(&router)).unwrap(), bytes);
}
