//! `--file`, from the smallest feed to one that is too long.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::process::Command;

use net64_e2e::{Players, ScriptedNode, Setup, TestRouter, assert_fails_saying, programs, succeed};
use net64_testbed::Process;

use super::{assert_denied, assert_refused, assert_succeeds_saying, net64};

#[test]
fn a_feed_is_read_however_it_was_saved_and_leaves_allow_entries_alone() {
    let router = TestRouter::start(Setup::Socket, "");
    let path = router.path("feed");
    let from_file = format!("deny --file {}", path.display());
    let table = "Range;Why\r\n192.0.2.0/25;café\r\n203.0.113.9;spam\r\n";
    let utf16 = Vec::from_iter(format!("\u{feff}{table}").encode_utf16().flat_map(u16::to_le_bytes));
    let latin1 = Vec::from_iter(table.chars().map(|character| character as u8));
    let json = br#"{"data": [{"net": "192.0.2.0/25"}, {"net": "203.0.113.9"}]}"#;
    fs::write(&path, json).unwrap();
    let gzipped = Command::new("gzip").arg("--stdout").arg(&path).output().unwrap().stdout;

    net64(&router, "allow 203.0.113.9");
    for bytes in [table.as_bytes(), &utf16, &latin1, json, &gzipped] {
        fs::write(&path, bytes).unwrap();
        assert_succeeds_saying(&router, &from_file, "203.0.113.9/32 stays on the allow list");
        assert_eq!(net64(&router, "deny"), "192.0.2.0/25\n");
        net64(&router, &format!("{from_file} --remove"));
    }
    assert_eq!(net64(&router, "allow"), "203.0.113.9/32\n");

    fs::write(&path, &gzipped[..gzipped.len() - 4]).unwrap();
    assert_refused(&router, &from_file, &["cannot read"]);
    fs::write(&path, "192.0.2.1\n192.0.2.8,192.0.2.15\n").unwrap();
    assert_refused(&router, &from_file, &["line 2", "ambiguous"]);
    assert_eq!(net64(&router, "deny"), "");
}

#[test]
fn a_printed_list_is_read_back_with_its_ports_and_times() {
    let router = TestRouter::start(Setup::Socket, "");
    net64(&router, &format!("allow --metered 192.0.2.0/24 --port {} --for 1h", router.port));
    // The permanent entry comes first, because it would replace a temporary one.
    net64(&router, "allow --metered 192.0.2.7");
    net64(&router, "allow 192.0.2.7 --for 2h");
    let printed = net64(&router, "allow");
    assert_eq!(printed.lines().count(), 3, "{printed}");

    let path = router.path("printed");
    fs::write(&path, format!("{printed}192.0.2.9 # net64: until=2001-01-01T00:00:00Z\n")).unwrap();
    net64(&router, &format!("allow --remove --file {}", path.display()));
    assert_eq!(net64(&router, "allow"), "");
    net64(&router, &format!("allow --file {}", path.display()));
    assert_eq!(net64(&router, "allow"), printed);
}

#[test]
fn both_printed_lists_are_read_back_with_a_temporary_ban_of_an_allowed_range() {
    let [old, new] = [(); 2].map(|()| TestRouter::start(Setup::Socket, ""));
    net64(&old, "allow 192.0.2.7");
    net64(&old, "deny 192.0.2.7 --for 1h");
    for list in ["deny", "allow"] {
        let path = new.path(list);
        fs::write(&path, net64(&old, list)).unwrap();
        net64(&new, &format!("{list} --file {}", path.display()));
    }
    for list in ["deny", "allow"] {
        assert!(net64(&new, list).contains("192.0.2.7"));
        assert_eq!(net64(&new, list), net64(&old, list));
    }
}

#[test]
fn a_feed_never_shortens_a_ban_and_a_range_that_is_named_beside_it_gets_its_terms() {
    let mut router = TestRouter::start(Setup::Socket, "");
    let path = router.path("feed");
    fs::write(&path, "192.0.2.1\n").unwrap();
    let from_file = format!("--file {}", path.display());
    net64(&router, "deny 192.0.2.1 --for 30d");
    let month = net64(&router, "deny");

    net64(&router, &format!("deny {from_file} --for 1h"));
    assert_eq!(net64(&router, "deny"), month);
    router.exit_and_restart("");
    assert_eq!(net64(&router, "deny"), month);
    net64(&router, &format!("deny {from_file} --for 40d"));
    assert!(net64(&router, "deny") > month);
    net64(&router, &format!("deny 192.0.2.1 {from_file} --for 1h"));
    assert!(net64(&router, "deny") < month);

    net64(&router, "allow 192.0.2.1 192.0.2.2");
    net64(&router, &format!("deny 192.0.2.2 {from_file}"));
    assert_eq!([net64(&router, "deny"), net64(&router, "allow")], ["192.0.2.2/32\n", "192.0.2.1/32\n"]);
}

#[test]
fn an_endless_file_is_refused_in_bounded_memory() {
    for source in ["yes 192.0.2.1", "yes '# nothing'", "cat /dev/zero", "gzip -1 </dev/zero"] {
        let mut command = Command::new("sh");
        let script = format!("{source} | (ulimit -d 200000 && exec \"$0\" deny --file -)");
        command.args(["-c", &script, programs::net64()]).env("NET64_CONTROL", "/nonexistent/control");
        assert_fails_saying(&Process::spawn(command).unwrap(), &["over 64 MiB"]);
    }
}

#[test]
fn half_a_million_addresses_are_taken_and_kept_and_are_no_part_of_a_takeovers_pause() {
    let setup = if Setup::Xdp.can_run() { Setup::Xdp } else { Setup::Socket };
    let mut router = TestRouter::start(setup, "");
    let _node = ScriptedNode::in_pool(&router, router.port);
    let path = router.path("feed");
    let from_file = format!("deny --file {}", path.display());
    let feed = |numbers: std::ops::Range<u32>| {
        String::from_iter(numbers.map(|number| format!("{}/32\n", Ipv4Addr::from_bits(0x0a00_0000 + 7 * number))))
    };

    fs::write(&path, feed(0..500_001)).unwrap();
    assert_refused(&router, &from_file, &["line 500001", "500000 ranges"]);
    fs::write(&path, feed(0..500_000)).unwrap();
    net64(&router, &from_file);
    fs::write(&path, feed(500_000..530_000)).unwrap();
    assert_refused(&router, &from_file, &["524287 ranges in all"]);

    // All that the pause has to carry is the old router's answer to this step.
    let mut caller = BufReader::new(UnixStream::connect(router.control.with_added_extension("admin")).unwrap());
    let mut answer = String::new();
    for step in [r#"{"request":"takeover"}"#, r#""lists""#, r#""release""#, r#""pause""#] {
        writeln!(caller.get_mut(), "{step}").unwrap();
        answer.clear();
        caller.read_line(&mut answer).unwrap();
    }
    assert!(answer.contains("generations") && answer.len() < 2000, "{answer}");
    drop(caller);
    router.wait_for("its backend", |status| status.backend == setup.backend());

    let players = Players::join(&router, router.port, 1);
    players.lose_nothing_during(|| router.take_over(&setup.flags("")));
    net64(&router, "deny ::/0");
    assert_denied(&router, &router.client_over(true), 10);
    assert!(succeed(&mut router.net64(["deny"])) == feed(0..500_000) + "::/0\n");
}
