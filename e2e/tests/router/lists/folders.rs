//! Where each kind of user's router keeps its lists, when it is not told.

use net64_e2e::{assert_fails_saying, succeed};
use net64_testbed::Process;
use rustix::process::Signal;

use crate::machine::{DEVELOPER, Machine};

const SERVICE: u32 = 43_000;

/// Runs a router as `user` with these variables while it denies `address`, and returns the deny list.
#[track_caller]
fn deny(machine: &Machine, user: u32, flags: &str, variables: &[(&str, &str)], address: &str) -> String {
    let mut command = machine.command(user, format!("net64 router {flags}").trim());
    command.envs(variables.iter().copied());
    let router = Process::spawn(command).unwrap();
    router.wait_for_output("serving").unwrap();
    succeed(&mut machine.command(user, &format!("net64 deny {address}")));
    let list = succeed(&mut machine.command(user, "net64 deny"));
    router.signal(Signal::TERM);
    assert!(router.wait_for_exit().unwrap().success());
    list.replace("/32\n", " ")
}

#[test]
fn roots_router_keeps_its_bans_whichever_user_it_becomes() {
    let Some(machine) = Machine::new() else { return };
    let as_service = format!("--user {SERVICE}");
    assert_eq!(deny(&machine, 0, "", &[], "192.0.2.1"), "192.0.2.1 ");
    assert_eq!(deny(&machine, 0, &as_service, &[], "192.0.2.2"), "192.0.2.1 192.0.2.2 ");
    assert_eq!(deny(&machine, 0, "", &[], "192.0.2.3"), "192.0.2.1 192.0.2.2 192.0.2.3 ");
    machine.shell("test -s /var/lib/net64/run+net64+control/lists");
    assert_eq!(machine.shell("stat -c %a /var/lib/net64/*"), "700\n");
}

#[test]
fn a_service_finds_the_bans_that_were_made_while_root_stood_in_for_it() {
    let Some(machine) = Machine::new() else { return };
    machine.shell(&format!("install -d -o {SERVICE} /var/lib/net64 /run/net64"));
    let unit = [("STATE_DIRECTORY", "/var/lib/net64"), ("NET64_CONTROL", "/run/net64/control")];
    assert_eq!(deny(&machine, 0, "--control /run/net64/control", &[], "192.0.2.1"), "192.0.2.1 ");

    let as_service = |line| {
        let mut command = machine.command(SERVICE, line);
        command.envs(unit);
        command
    };
    let router = Process::spawn(as_service("net64 router")).unwrap();
    router.wait_for_output("serving").unwrap();
    succeed(&mut as_service("net64 deny 192.0.2.2"));
    assert_eq!(succeed(&mut as_service("net64 deny")), "192.0.2.1/32\n192.0.2.2/32\n");
}

#[test]
fn a_users_router_keeps_its_bans_at_home_and_says_so_if_it_cannot() {
    let Some(machine) = Machine::new() else { return };
    machine.shell(&format!("install -d -o {DEVELOPER} /var/lib/home /var/lib/xdg"));
    let home = ("HOME", "/var/lib/home");
    assert_eq!(deny(&machine, DEVELOPER, "", &[home], "192.0.2.1"), "192.0.2.1 ");
    assert_eq!(deny(&machine, DEVELOPER, "", &[home], "192.0.2.2"), "192.0.2.1 192.0.2.2 ");
    assert_eq!(deny(&machine, DEVELOPER, "", &[home, ("XDG_STATE_HOME", "/var/lib/xdg")], "192.0.2.3"), "192.0.2.3 ");
    machine.shell("ls /var/lib/home/.local/state/net64/*/lists /var/lib/xdg/net64/*/lists");

    machine.shell("mount -o remount,ro /var/lib");
    for (home, reason) in [("/var/lib/home", "Read-only"), ("/var/lib/missing", "cannot make"), ("", "no home")] {
        let mut command = machine.command(DEVELOPER, "net64 router");
        command.env("HOME", home);
        let router = Process::spawn(command).unwrap();
        router.wait_for_output("serving").unwrap();
        assert_fails_saying(&machine.spawn(DEVELOPER, "net64 deny 192.0.2.4"), &[reason, "--state-dir"]);
    }
}

#[test]
fn a_ban_that_does_not_fit_the_disk_is_an_error_and_costs_no_earlier_ban() {
    let Some(machine) = Machine::new() else { return };
    machine.shell("mount -o remount,size=16k /var/lib; seq -f 2001:db8::%g 9999 > /run/feed");
    let router = machine.sudo_router("");
    succeed(&mut machine.command(0, "net64 deny 192.0.2.1"));
    assert_fails_saying(&machine.spawn(0, "net64 deny --file /run/feed"), &["No space left"]);
    assert_eq!(succeed(&mut machine.command(0, "net64 deny")), "192.0.2.1/32\n");
    drop(router);
    assert_eq!(deny(&machine, 0, "", &[], "192.0.2.2"), "192.0.2.1 192.0.2.2 ");
}
