//! A program cannot tell: the same calls give the same results on a kernel socket and under the library.

use std::process::Command;

use net64_e2e::{Sandbox, Setup, TestRouter, drops};
use net64_testbed::Process;

use crate::kit::{compile, exec, xdp_router};

/// Runs a program that is its own client, until it has succeeded. Returns what it printed.
#[track_caller]
fn run(sandbox: &Sandbox, mut command: Command) -> String {
    let mut sleep = sandbox.client_command("sleep");
    sleep.arg("600");
    let on_client = Process::spawn(sleep).unwrap();
    command.env("CLIENT_NET", format!("/proc/{}/ns/net", on_client.pid()));
    let process = Process::spawn(command).unwrap();
    assert!(process.wait_for_exit().unwrap().success(), "{}", process.output());
    process.output()
}

#[track_caller]
fn run_on_kernel(program: &str, argument: &str) -> String {
    let sandbox = Sandbox::new(Setup::Xdp.network());
    let mut command = sandbox.server_command(program);
    command.arg(argument);
    run(&sandbox, command)
}

#[track_caller]
fn run_under_library(router: &TestRouter, words: &[&str]) -> String {
    let mut command = exec(router, words);
    command.env("UNDER_NET64", "1");
    run(router, command)
}

/// Runs a scenario on the kernel, which shows that it expects the right results, and then under the library. `complaint` is
/// part of what the user must be told, or empty if that is nothing.
fn compare(scenario: &str, complaint: &str) {
    let Some(router) = xdp_router() else { return };
    let program = compile(&router, "scenarios", &[]);
    run_on_kernel(&program, scenario);
    let output = run_under_library(&router, &[&program, scenario]);
    assert!(output.contains(complaint) && output.is_empty() == complaint.is_empty(), "{output}");
}

macro_rules! scenarios {
    ($($name:ident $(: $complaint:literal)?,)*) => {$(
        #[test]
        fn $name() {
            compare(stringify!($name), concat!($($complaint)?));
        }
    )*};
}

scenarios! {
    time_outs,
    signals,
    cancelling,
    shutting_down,
    threads,
    joining_a_waiting_epoll,
    an_unread_port_holds_up_no_other,
    other_addresses: "port 7778 is not accelerated or guarded: the router serves none of its addresses",
    interrupting_an_unserved_port: "port 9999 is not accelerated",
    sending,
    connected,
    reusing_a_port,
    closing_and_binding_again,
    duplicating,
    forking,
    forking_for_each_datagram,
    forking_for_each_client,
    passing_the_socket: "a socket that it passes to another process",
    executing_while_connected,
    jumping_out_of_a_handler,
    a_signal_beside_a_busy_port,
    ending_the_main_thread_first,
    daemonising,
    executing,
    timestamps: "the program uses IP_RECVTTL",
    hearing_of_errors: "the program uses IP_RECVERR",
    escaping_the_library: "an epoll set that it has not changed through the C library",
}

#[test]
fn reusing_a_port_in_several_processes() {
    let Some(router) = xdp_router() else { return };
    let program = compile(&router, "scenarios", &[]);
    run_on_kernel(&program, "reusing_a_port_in_several_processes");
    run_under_library(&router, &[&program, "reusing_a_port_in_several_processes"]);
}

#[test]
fn the_router_sends_with_the_programs_hop_limit() {
    let Some(router) = xdp_router() else { return };
    let program = compile(&router, "scenarios", &[]);
    run_on_kernel(&program, "hop_limits");
    assert_eq!(run_under_library(&router, &[&program, "hop_limits"]), "");
    // Those are the replies with the limits that the program began with.
    let packets = router.status().packets;
    assert!(packets.sent >= 100 && packets.sent_by.xdp > 0, "{packets:?}");
}

#[test]
fn a_look_at_an_empty_socket_makes_no_system_call() {
    let Some(router) = xdp_router() else { return };
    let program = compile(&router, "scenarios", &[]);
    let trace = run_under_library(&router, &["strace", &program, "looking_at_an_empty_socket"]);
    let marked: Vec<_> = trace.lines().skip_while(|line| !line.starts_with("getppid")).collect();
    assert!(marked[1].starts_with("getppid"), "{:#?}", &marked[..marked.len().min(10)]);
}

/// `NET64_SEEDS=1000` tries more seeds.
#[test]
fn random_sequences_of_calls_give_what_the_kernel_gives() {
    let Some(router) = xdp_router() else { return };
    let program = compile(&router, "random", &[]);
    for seed in 0..std::env::var("NET64_SEEDS").map_or(6, |seeds| seeds.parse().unwrap()) {
        let kernel = run_on_kernel(&program, &seed.to_string());
        let library = run_under_library(&router, &[&program, &seed.to_string()]);
        let steps = Vec::from_iter(kernel.lines());
        for (step, library) in library.lines().enumerate() {
            assert_eq!(steps[step], library, "seed {seed}, after:\n{}", steps[..step].join("\n"));
        }
        assert_eq!(kernel.len(), library.len());
    }
    let status = router.status();
    assert!(status.packets.received_by.xdp > 100 && status.packets.sent_by.xdp > 100, "{:?}", status.packets);
    assert_eq!(drops(&status), []);
}
