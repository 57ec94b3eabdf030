//! The settings that trade one cost for another.

use std::fs;
use std::time::{Duration, Instant};

use net64_e2e::{Sandbox, Setup, TestRouter, assert_fails_saying, drops, on_every_setup, open_session, until};
use net64_node::{Event, Inbox};

on_every_setup!(a_napping_router_loses_nothing_and_keeps_the_order);

/// Returns one field of the status of each of the router's threads whose name starts with `prefix`, in the order of
/// their names.
fn thread_fields(router: &TestRouter, prefix: &str, field: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{}/task", router.process.pid())).unwrap().flatten();
    let mut statuses: Vec<_> = tasks.flat_map(|task| fs::read_to_string(task.path().join("status"))).collect();
    statuses.sort();
    let chosen = statuses.iter().filter(|status| status.starts_with(&format!("Name:\t{prefix}")));
    chosen
        .flat_map(|status| status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned())))
        .collect()
}

/// Returns whether a receive loop is in the system call that only a nap makes.
fn is_napping(router: &TestRouter) -> bool {
    let tasks = fs::read_dir(format!("/proc/{}/task", router.process.pid())).unwrap().flatten();
    let read = |task: &fs::DirEntry, file| fs::read_to_string(task.path().join(file)).unwrap_or_default();
    let mut loops = tasks.filter(|task| read(task, "comm").starts_with("net64-loop"));
    loops.any(|task| read(&task, "syscall").starts_with(&format!("{} ", libc::SYS_ppoll)))
}

/// Reads as a game with a slow tick does, and returns the numbers in the packets.
fn tick(inbox: &mut Inbox) -> Vec<u32> {
    std::thread::sleep(Duration::from_millis(200));
    let batch = inbox.try_recv().unwrap();
    let number = |event| match event {
        Event::Packet { payload, .. } => payload.try_into().ok().map(u32::from_ne_bytes),
        _ => None,
    };
    batch.iter().filter_map(number).collect()
}

fn a_napping_router_loses_nothing_and_keeps_the_order(setup: Setup) {
    let router = TestRouter::start(setup, "--coalesce 10ms --session-rate 1000000 --pending-timeout off");
    let (mut inbox, mut out) = router.attach();
    let client = router.client();
    let session = open_session(&client, &mut inbox, b"hello");
    let mut sent = 0_u32;
    let mut received = Vec::new();

    until("the router to nap", || {
        received.extend(tick(&mut inbox));
        for _ in 0..100 {
            client.send(&sent.to_ne_bytes());
            sent += 1;
            std::thread::yield_now();
            if is_napping(&router) {
                return true;
            }
        }
        false
    });

    // The last ten arrive during the nap, or just after it, and nothing follows that would wake the router for them.
    for number in sent..sent + 10 {
        client.send(&number.to_ne_bytes());
    }
    out.send(session, b"reply").unwrap();
    out.flush();
    assert_eq!(client.recv(), b"reply");

    until("the last packets", || {
        received.extend(tick(&mut inbox));
        received.len() >= sent as usize + 10
    });
    assert_eq!(received, Vec::from_iter(0..sent + 10));
    assert_eq!(drops(&router.status()), []);
}

#[test]
fn a_router_never_naps_on_a_node_that_waits_or_when_told_not_to() {
    for (flags, waits) in [("--coalesce 10ms", true), ("--coalesce off", false), ("--coalesce 10ms --wait spin", false)]
    {
        let router = TestRouter::start(Setup::Socket, &format!("{flags} --session-rate 1000000"));
        let (mut inbox, _out) = router.attach();
        let client = router.client();
        tick(&mut inbox);
        tick(&mut inbox);
        if waits {
            drop(inbox.recv_until(Instant::now()).unwrap());
        }
        for _ in 0..200 {
            client.send(b"dense");
            std::thread::yield_now();
            assert!(!is_napping(&router), "{flags}");
        }
    }
}

#[test]
fn pinned_threads_take_the_cores_in_order_and_the_control_thread_stays_free() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let mut cores = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    let first = cores.next().unwrap();
    let second = cores.next().unwrap_or(first);
    let router = TestRouter::start(Setup::SocketThreads, &format!("--pin {second},{first},{first}"));
    let _echo = router.echo("");
    router.client().assert_echo(64);

    let field = "Cpus_allowed_list:";
    let packet_threads = ["net64-loop", "net64-tx"].map(|prefix| thread_fields(&router, prefix, field)).concat();
    assert_eq!(packet_threads, [second, first, first, second].map(|core| core.to_string()));
    let ours = fs::read_to_string("/proc/thread-self/status").unwrap();
    assert!(ours.contains(&format!("{field}\t{}\n", thread_fields(&router, "net64\n", field)[0])));
}

#[test]
fn bad_tuning_is_refused_with_its_cure() {
    let sandbox = Sandbox::new(None);
    for (flags, words) in [
        ("--pin 100000", &["cannot pin to core 100000", "may run only on"][..]),
        ("--coalesce 1s", &["at most 10ms"]),
        ("--xdp-filter /none --iface lo --backend io-uring", &["--xdp-filter", "XDP"]),
        ("--busy-poll", &["--iface"]),
        ("--busy-poll --iface lo --backend socket", &["--busy-poll", "XDP"]),
    ] {
        assert_fails_saying(&sandbox.spawn_router(flags), words);
    }
}
