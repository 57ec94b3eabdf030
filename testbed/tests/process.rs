//! Child processes, and what is shared between processes: ports and the record of skips.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use net64_testbed::{Process, free_udp_port, privileged, wait_until};
use rustix::process::Signal;
use rustix::thread::{CapabilitySet, CapabilitySets};

/// The variable that is set for a copy of this program that plays the child's part in one test.
const AS_CHILD: &str = "NET64_TESTBED_CHILD";

fn shell(script: &str) -> Process {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    Process::spawn(command).unwrap()
}

/// Prepares to run the calling test again, in the child's part.
fn this_test_as_child() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(AS_CHILD, "1");
    command
}

fn number_in_brackets(process: &Process) -> u32 {
    process.wait_for_output("]").unwrap();
    process.output().split(['[', ']']).nth(1).unwrap().parse().unwrap()
}

#[test]
fn both_streams_and_the_exit_status_are_collected() {
    let process = shell("echo out; echo err >&2; exit 3");
    assert_eq!(process.wait_for_exit().unwrap().code(), Some(3));
    assert_eq!(process.output(), "out\nerr\n");
}

#[test]
fn waiting_for_words_that_never_came_fails_with_those_that_did() {
    let error = shell("echo $((6 * 7))").wait_for_output("ready").unwrap_err().to_string();
    assert!(error.contains("without printing \"ready\"") && error.contains("42"), "{error}");
}

#[test]
fn dropping_a_process_kills_and_reaps_it() {
    let process = shell("exec sleep 600");
    let entry = format!("/proc/{}", process.pid());
    assert!(Path::new(&entry).exists());
    drop(process);
    assert!(!Path::new(&entry).exists());
}

#[test]
fn a_process_outlives_the_thread_that_asked_for_it() {
    let (process, thread_id) = thread::spawn(|| (shell("exec sleep 600"), rustix::thread::gettid())).join().unwrap();
    let entry = format!("/proc/self/task/{}", thread_id.as_raw_nonzero());
    wait_until("the thread to vanish", || (!Path::new(&entry).exists()).then_some(())).unwrap();
    process.signal(Signal::TERM);
    assert_eq!(process.wait_for_exit().unwrap().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn a_process_dies_with_a_parent_that_is_killed() {
    if env::var_os(AS_CHILD).is_some() {
        let sleeper = shell("exec sleep 600");
        println!("[{}]", sleeper.pid());
        sleeper.wait_for_exit().unwrap();
        return;
    }
    let parent = Process::spawn(this_test_as_child()).unwrap();
    let stat = format!("/proc/{}/stat", number_in_brackets(&parent));
    let alive = || fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "));
    assert!(alive());
    parent.signal(Signal::KILL);
    wait_until("the orphan to die", || (!alive()).then_some(())).unwrap();
}

#[test]
fn a_free_port_is_given_out_once_and_is_not_ephemeral() {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap();
    let bounds: Vec<u16> = range.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let ports = [free_udp_port(), free_udp_port()];
    assert_ne!(ports[0], ports[1]);
    for port in ports {
        assert!(!(bounds[0]..=bounds[1]).contains(&port));
        std::net::UdpSocket::bind(("127.0.0.1", port)).unwrap();
    }
}

#[test]
fn a_skip_is_announced_and_recorded_or_else_forbidden() {
    if env::var_os(AS_CHILD).is_some() {
        let none = CapabilitySet::empty();
        rustix::thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
            .unwrap();
        assert!(!privileged("a trial"));
        return;
    }
    let log = tempfile::NamedTempFile::new().unwrap();
    let run = |required| {
        let mut command = this_test_as_child();
        command.env("NET64_SKIP_LOG", log.path()).env("NET64_REQUIRE_PRIVILEGES", required);
        let process = Process::spawn(command).unwrap();
        (process.wait_for_exit().unwrap().success(), process.output())
    };
    let line = "SKIPPED a_skip_is_announced_and_recorded_or_else_forbidden (a trial)";

    let (passed, output) = run("0");
    assert!(passed && output.contains(line), "{output}");
    assert!(fs::read_to_string(log.path()).unwrap().starts_with(line));

    let (passed, output) = run("1");
    assert!(!passed && output.contains("forbids skipping"), "{output}");
}
