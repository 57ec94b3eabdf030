//! What the router keeps of its privileges, and nodes that share nothing with it but a socket.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use net64_e2e::{
    Players, Sandbox, ScriptedNode, Setup, TestRouter, assert_fails_saying, kill, on_every_backend, programs, run_on,
    succeed,
};
use net64_testbed::{Process, kernel_needs_perfmon, privileged};
use rustix::thread::CapabilitySet;

use crate::machine::{DEVELOPER, Machine, OTHER_USER};
use crate::usage::field;

const SERVICE: u32 = 43_000;

on_every_backend!(the_router_keeps_only_what_it_needs, nodes_of_another_user_in_other_namespaces_outlive_everything);

/// Makes a sandbox whose control path is in a folder that the router makes, where other users can reach it.
fn open_sandbox(setup: Setup) -> Option<Sandbox> {
    let mut sandbox = privileged("other users").then(|| Sandbox::new(setup.network()))?;
    let folder = sandbox.control.parent().unwrap();
    fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    sandbox.control = folder.join("run/control");
    Some(sandbox)
}

fn the_router_keeps_only_what_it_needs(setup: Setup) {
    for (user, flags) in [(0, String::new()), (SERVICE, format!("--user {SERVICE}"))] {
        let Some(sandbox) = open_sandbox(setup) else { return };
        let router = sandbox.start_router(&setup.flags(&flags));
        let _echo = router.echo("");
        router.client().assert_echo(10);
        for task in fs::read_dir(format!("/proc/{}/task", router.process.pid())).unwrap().flatten() {
            let status = fs::read_to_string(task.path().join("status")).unwrap();
            let set = |name| CapabilitySet::from_bits_retain(u64::from_str_radix(&field(&status, name), 16).unwrap());
            let most = match field(&status, "Name").as_str() {
                "net64" if setup.is_xdp() => {
                    CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::IPC_LOCK
                }
                "net64" => CapabilitySet::NET_ADMIN,
                _ => CapabilitySet::empty(),
            };
            assert!(most.contains(set("CapPrm")), "{status}");
            assert!((set("CapBnd") | set("CapInh") | set("CapAmb")).is_empty(), "{status}");
            assert_eq!(field(&status, "Uid"), [user; 4].map(|it| it.to_string()).join("\t"));
            assert_eq!(field(&status, "NoNewPrivs"), "1");
        }
        // All that the router does later still works.
        succeed(&mut router.net64(["deny", "198.51.100.0/24"]));
        if setup.is_xdp() {
            run_on(router.server(), "ip link set server0 down");
            router.wait_for("the link to be down", |status| status.backend != setup.backend());
            run_on(router.server(), "ip link set server0 up");
            router.assert_echoes_by_xdp(&router.client());
        }
    }
}

fn nodes_of_another_user_in_other_namespaces_outlive_everything(setup: Setup) {
    let Some(sandbox) = open_sandbox(setup) else { return };
    let flags = setup.flags(&format!("--user {SERVICE} --allow-user {OTHER_USER} --inherit"));
    let mut router = sandbox.start_router(&flags);
    let program = router.control.parent().unwrap().with_file_name("node");

    succeed(Command::new("install").arg(programs::scripted_node()).arg(&program));
    let contained = |router: &TestRouter| {
        let mut command = Command::new("unshare");
        command.args("--pid --mount-proc --net --ipc --kill-child setpriv --pdeathsig keep --clear-groups".split(' '));
        command
            .args([format!("--reuid={OTHER_USER}"), format!("--regid={OTHER_USER}")])
            .arg(&program)
            .args(["pool", "0"]);
        command.env("NET64_CONTROL", &router.control);
        ScriptedNode::spawn(command)
    };

    let survivor = contained(&router);
    let victim = contained(&router);
    let mut players = Players::join(&router, router.port, 8);
    players.lose_nothing_during(|| router.take_over(&flags));
    players.keep_their_sessions_during(|| router.crash_and_restart(&flags));

    let orphans = players.keep_those_of(&survivor);
    kill(&victim.process);
    router.wait_for("its frames", |status| status.nodes.len() + status.nodes_leaving == 1);
    for (client, before) in orphans.clients.iter().zip(&orphans.answers) {
        let now = client.ask();
        assert_eq!(now.node, survivor.id);
        assert_eq!(now.session, before.session);
        assert!(now.inherited);
    }
    assert_fails_saying(
        &router.spawn_router(&setup.flags("--takeover")),
        &[&format!("runs as user {SERVICE}"), "--user"],
    );
}

#[test]
fn attaching_grants_no_administration_and_administration_no_takeover() {
    let Some(machine) = Machine::new() else { return };
    let operator = 44_000;
    let _router = machine.sudo_router(&format!("--allow-user {OTHER_USER} --allow-admin {operator}"));
    machine.spawn(OTHER_USER, "net64 echo").wait_for_output("echoing").unwrap();
    for line in ["net64 status", "net64 deny ::/0", "net64 drain echo"] {
        assert_fails_saying(&machine.spawn(OTHER_USER, line), &["--allow-admin"]);
    }
    assert_fails_saying(&machine.spawn(operator, "net64 echo"), &["--allow-user"]);

    for user in [operator, DEVELOPER] {
        succeed(&mut machine.command(user, "net64 deny 198.51.100.1"));
        assert_fails_saying(
            &machine.spawn(user, "net64 router --takeover --control /run/net64/control"),
            &["cannot write"],
        );
    }
    assert_fails_saying(
        &machine.spawn(0, "net64 router --user 45000 --control /tmp/control"),
        &["a folder of its own"],
    );
    let files = fs::read_dir(format!("/proc/{}/root/run/net64", machine.init.pid())).unwrap().flatten();
    assert!(files.map(|file| file.metadata().unwrap()).all(|it| !it.is_file() || it.permissions().mode() & 0o077 == 0));
}

#[test]
fn an_ordinary_user_with_the_named_capabilities_runs_xdp() {
    let Some(sandbox) = open_sandbox(Setup::Xdp) else { return };
    let folder = sandbox.control.parent().unwrap();
    succeed(Command::new("install").args(["-d", "-o", &SERVICE.to_string()]).arg(folder));
    succeed(Command::new("install").arg(programs::net64()).arg(folder));
    let perfmon = if kernel_needs_perfmon() { ",+perfmon" } else { "" };
    let granted = &format!("+bpf,+net_admin,+net_raw,+ipc_lock{perfmon}");
    let mut command = sandbox.server().namespace.command("setpriv");
    command.args(["--pdeathsig", "keep", "--clear-groups", "--inh-caps", granted, "--ambient-caps", granted]);
    command.args([format!("--reuid={SERVICE}"), format!("--regid={SERVICE}")]).arg(folder.join("net64"));
    command.args(["router", "--iface", "server0", "--backend", "xdp"]).env("NET64_CONTROL", &sandbox.control);
    let router = TestRouter { process: Process::spawn(command).unwrap(), sandbox };
    router.process.wait_for_output("serving").unwrap();
    let _echo = router.echo("");
    router.assert_echoes_by_xdp(&router.client());
}
