//! Shell completions and manual pages.

use std::process::Command;

use net64_e2e::{Sandbox, succeed};

#[test]
fn bash_completes_commands_flags_and_values() {
    let sandbox = Sandbox::new(None);
    let script = succeed(&mut sandbox.net64(["completions", "bash"]));
    let path = sandbox.path("net64.bash");
    std::fs::write(&path, script).unwrap();
    let complete = |line: &str| {
        let call = r#"source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _net64 net64 "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        succeed(Command::new("bash").args(["-c", call]).arg(&path).args(line.split(' ')))
    };
    assert_eq!(
        ["net64 ki", "net64 run --max-s", "net64 router --backend x"].map(complete),
        ["kick\n", "--max-sessions\n", "xdp\n"]
    );
}

#[test]
fn every_command_has_a_man_page() {
    let sandbox = Sandbox::new(None);
    let folder = sandbox.path("man1");
    succeed(sandbox.net64(["man"]).arg(&folder));
    let help = succeed(&mut sandbox.net64(["--help"]));
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let has_page = |command: &&str| folder.join(format!("net64-{command}.1")).exists();
    let (with, without): (Vec<_>, Vec<_>) = commands.partition(has_page);
    assert!(with.contains(&"capture"));
    assert_eq!(without, vec!["help"]);
    assert!(std::fs::read_to_string(folder.join("net64-router.1")).unwrap().contains(r"\-\-max\-nodes"));
}
