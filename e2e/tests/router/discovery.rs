//! Router and node find each other with no flags.

use net64_e2e::{assert_fails_saying, succeed, until};
use net64_testbed::Process;

use crate::machine::{DEVELOPER, Machine, OTHER_USER};

#[test]
fn a_users_node_finds_that_users_router() {
    let Some(machine) = Machine::new() else { return };
    let _router = machine.spawn(DEVELOPER, "net64 router");
    let echo = machine.spawn(DEVELOPER, "net64 echo");
    echo.wait_for_output("echoing on port 7777").unwrap();
    machine.assert_echoes_and_shows(&echo);
    machine.spawn(OTHER_USER, "net64 echo").wait_for_output("waiting for").unwrap();
}

#[test]
fn a_users_node_waits_for_and_finds_a_router_under_sudo_which_is_closed_to_others() {
    let Some(machine) = Machine::new() else { return };
    let echo = machine.spawn(DEVELOPER, "net64 echo");
    echo.wait_for_output("waiting for").unwrap();
    let _router = machine.sudo_router("");
    echo.wait_for_output("echoing on port 7777").unwrap();
    machine.assert_echoes_and_shows(&echo);
    machine.spawn(OTHER_USER, "net64 echo").wait_for_output("closed to this user: see --allow-user").unwrap();
    assert_fails_saying(&machine.spawn(OTHER_USER, "net64 echo --control /run/net64/control"), &["--allow-user"]);
    assert_fails_saying(&machine.spawn(OTHER_USER, "net64 status"), &["sudo"]);
}

#[test]
fn what_a_killed_router_of_roots_left_behind_does_not_stop_a_users_node() {
    let Some(machine) = Machine::new() else { return };
    machine.spawn(0, "net64 router").wait_for_output("serving").unwrap();
    let echo = machine.spawn(DEVELOPER, "net64 echo");
    echo.wait_for_output("waiting for").unwrap();
    let _router = machine.spawn(DEVELOPER, "net64 router");
    echo.wait_for_output("echoing").unwrap();
}

#[test]
fn a_named_user_may_attach_and_nothing_more() {
    let Some(machine) = Machine::new() else { return };
    let _router = machine.sudo_router(&format!("--allow-user {OTHER_USER}"));
    let echo = machine.spawn(OTHER_USER, "net64 echo");
    echo.wait_for_output("echoing").unwrap();
    machine.assert_echoes_and_shows(&echo);
    assert_fails_saying(&machine.spawn(OTHER_USER, "net64 status"), &["sudo"]);
    assert_fails_saying(&machine.spawn(OTHER_USER + 1, "net64 echo"), &[&format!("--allow-user {}", OTHER_USER + 1)]);
}

#[test]
fn a_default_folder_that_another_user_made_is_not_trusted() {
    let Some(machine) = Machine::new() else { return };
    let flags = format!("--control /tmp/net64-{DEVELOPER}/control --allow-user {DEVELOPER}");
    let squatter = machine.spawn(OTHER_USER, &format!("net64 router {flags}"));
    squatter.wait_for_output("serving").unwrap();
    machine.spawn(DEVELOPER, "net64 echo").wait_for_output("waiting for").unwrap();
    assert_fails_saying(&machine.spawn(DEVELOPER, "net64 router"), &["belongs to another user"]);
}

mod readme {
    include!("../../../node/examples/echo.rs");

    pub fn run() -> Result<(), Error> {
        main()
    }
}

/// The test starts a copy of itself to be the example's process.
#[test]
fn the_readme_shows_the_echo_example_and_it_serves() {
    const ROLE: &str = "NET64_TEST_BE_THE_EXAMPLE";
    if std::env::var_os(ROLE).is_some() {
        return readme::run().unwrap();
    }
    assert!(include_str!("../../../README.md").contains(include_str!("../../../node/examples/echo.rs")));

    let Some(machine) = Machine::new() else { return };
    machine.install(&std::env::current_exe().unwrap(), "tests");
    let mut example = machine.command(DEVELOPER, "tests the_readme_shows_the_echo_example");
    example.env(ROLE, "1");
    let example = Process::spawn(example).unwrap();
    let _router = machine.sudo_router("");
    let is_attached = || succeed(&mut machine.command(0, "net64 status")).contains("1 of 8");
    until("the example to attach", is_attached);
    machine.assert_echoes_and_shows(&example);
}
