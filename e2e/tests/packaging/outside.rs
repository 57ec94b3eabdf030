//! What a user has who has no checkout: a git URL, cargo, and a program to run.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use net64_e2e::{programs, succeed};
use net64_testbed::{Process, has_privileges};
use tempfile::TempDir;

/// Returns a folder that outlives the run, so that the next one need not build everything again.
pub fn kept_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("packaging").join(name)
}

/// Prepares a cargo command that runs in `folder`, and does not use the checkout's target folder.
pub fn cargo(folder: &Path) -> Command {
    let mut cargo = programs::cargo();
    cargo.current_dir(folder).env_remove("CARGO_TARGET_DIR");
    cargo
}

/// The URL of a repository of the checkout's files as they are now, committed or not.
pub static GIT_URL: LazyLock<String> = LazyLock::new(|| {
    let repository = kept_folder("net64.git");
    _ = fs::remove_dir_all(&repository);
    fs::create_dir_all(&repository).unwrap();
    let git = |arguments: &str| {
        let mut git = Command::new("git");
        git.current_dir(programs::checkout()).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        // The same files make the same commit, which cargo then has in its cache.
        for role in ["AUTHOR", "COMMITTER"] {
            for (field, value) in [("NAME", "Net64"), ("EMAIL", "tests@net64.example"), ("DATE", "@0 +0000")] {
                git.env(format!("GIT_{role}_{field}"), value);
            }
        }
        succeed(git.env("GIT_DIR", &repository).args(arguments.split(' ')));
    };
    git("init --bare");
    git("--work-tree=. add --all");
    git("--work-tree=. commit --message=Snapshot");
    format!("file://{}", repository.display())
});

/// Runs `net64 demo` in an empty folder and with an empty environment. It fails if no echo comes back.
pub fn assert_runs_the_demo(net64: &Path) {
    assert!(!net64.starts_with(programs::checkout()));
    let folder = TempDir::new().unwrap();
    let mut command = Command::new(net64);
    command.args(["demo", "--duration", "1s"]).current_dir(&folder).env_clear();
    let demo = Process::spawn(command).unwrap();
    assert!(demo.wait_for_exit().unwrap().success());
    let report = demo.output();
    println!("{report}");
    assert!(report.contains("\nlatency"));
    assert!(report.contains("backend   xdp-") == has_privileges());
}
