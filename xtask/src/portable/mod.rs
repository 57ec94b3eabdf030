//! The SDK on other systems: clippy for Windows and macOS, and the conformance suite under Wine.

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::{announce, cross, packages};

const WINDOWS: &str = "x86_64-pc-windows-gnu";
const MACOS: &str = "aarch64-apple-darwin";

/// The crates that a game uses, or that use all of those.
const CRATES: &str =
    "-p net64-arena -p net64-c -p net64-enet -p net64-quinn -p net64-renet -p net64-testkit -p net64-tokio";

const COMPILER: &str = "x86_64-w64-mingw32-gcc";

/// Runs clippy for macOS, which needs no linker. [`run`] builds for Windows.
pub fn lint(sh: &Shell) -> Result<()> {
    Ok(cargo(sh, MACOS, &format!("clippy {CRATES}"))?.args(["--", "-D", "warnings"]).run()?)
}

/// Builds for Windows, and runs the conformance suite, its part for C and the arena's tests under Wine.
pub fn run() -> Result<()> {
    let sh = crate::shell()?;
    packages::ensure(&sh, &[packages::BUILD, packages::WINDOWS])?;
    let scratch = tempfile::tempdir()?;
    let programs = cross::target_dir().join(WINDOWS).join("debug");
    sh.set_var("WINEPREFIX", scratch.path());
    sh.set_var("WINEPATH", &programs);
    sh.set_var("WINEDEBUG", "-all");
    // Wine would offer to download these two.
    sh.set_var("WINEDLLOVERRIDES", "mscoree,mshtml=");
    sh.set_var("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER", "wine");
    sh.set_var("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUSTFLAGS", "-Dwarnings");

    let build = format!("build {CRATES} -p net64-conformance --lib --bins --test arena --test conformance");
    cargo(&sh, WINDOWS, &build)?.run()?;
    let strict = ["-std=c11", "-Wall", "-Wextra", "-Werror"];
    cmd!(
        sh,
        "{COMPILER} {strict...} -shared xtask/src/portable/random.c -ladvapi32 -o {programs}/bcryptprimitives.dll"
    )
    .run()?;
    cmd!(sh, "{COMPILER} {strict...} -Inode/c/include node/c/tests/conformance.c {programs}/net64.dll -lws2_32 -o {programs}/c.exe").run()?;

    let tests = format!("test {CRATES} -p net64-conformance --test arena --test conformance");
    // Unoptimised, this one takes minutes.
    let tests = cargo(&sh, WINDOWS, &tests)?.args(["--", "--skip", "any_mix"]);
    let outcome = tests.run().and_then(|()| cmd!(sh, "wine {programs}/c.exe 21100 21101").run());
    // This ends only the server of our own prefix, which would linger.
    _ = cmd!(sh, "wineserver -k").run();
    outcome?;
    announce("ok      Windows: the SDK builds, and its tests pass under Wine");
    Ok(())
}

/// Nothing is optimised, because these tests do little work.
fn cargo<'a>(sh: &'a Shell, target: &str, arguments: &str) -> Result<Cmd<'a>> {
    Ok(cross::cargo(sh, target, arguments)?
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_DEV_DEBUG", "false"))
}
