//! Runs the ring's loom models, and shows that they can fail by weakening each memory ordering in turn.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use xshell::{Cmd, Shell, cmd};

const CRATE: &str = "shm-ring";

/// Weakenings that no model catches, each as this task prints it (less the line number), with the reason why.
const EXCUSED: &[(&str, &str)] = &[];

/// Runs the loom models on the checkout.
pub fn models() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(crate::root());
    Ok(cargo_test(&sh).run()?)
}

/// Fails unless every weakening of the shipped source is either caught by a model or excused.
pub fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let sh = Shell::new()?;
    sh.change_dir(scratch.path());
    let mutants = copy_crate(&sh)?;
    ensure!(!mutants.is_empty(), "found no memory ordering in {CRATE}/src");

    build(&sh).context("the models do not compile")?;
    let models = quickest_first(&sh)?;
    let mut survivors = Vec::new();
    for mutant in &mutants {
        let label = &mutant.label;
        let line = mutant.line;
        let original = sh.read_file(&mutant.file)?;
        sh.write_file(&mutant.file, &mutant.source)?;
        build(&sh).with_context(|| format!("this weakening does not compile: {label}"))?;
        match first_failure(&sh, &models)? {
            Some(model) => println!("caught    {label} (line {line})\n          by {model}"),
            None => {
                println!("SURVIVED  {label} (line {line})");
                survivors.push(label.as_str());
            }
        }
        sh.write_file(&mutant.file, original)?;
    }

    judge(&survivors, EXCUSED)?;
    println!("{} weakenings: {} caught, {} excused", mutants.len(), mutants.len() - survivors.len(), survivors.len());
    Ok(())
}

/// Prepares the command that runs the models. `--cfg loom` rebuilds every dependency, so it has a target directory of
/// its own.
fn cargo_test(sh: &Shell) -> Cmd<'_> {
    let target = crate::target_dir().join("loom");
    cmd!(sh, "cargo test --package {CRATE} --lib --target-dir {target}")
        .env("RUSTFLAGS", "--cfg loom")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
}

fn build(sh: &Shell) -> Result<()> {
    let output = cargo_test(sh).arg("--no-run").quiet().ignore_status().output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Runs one model, and returns whether it passed. Each gets a process of its own, because one that fails may abort it.
fn passes(sh: &Shell, model: &str) -> Result<bool> {
    let run = cargo_test(sh).args(["--", "--exact", model]).env("RUST_BACKTRACE", "0");
    let output = run.quiet().ignore_status().output()?;
    let started = String::from_utf8_lossy(&output.stdout).contains("running 1 test");
    ensure!(started, "{model} did not start: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output.status.success())
}

/// Checks that every model passes on the unchanged source, and orders them so that a mutant is caught soon.
fn quickest_first(sh: &Shell) -> Result<Vec<String>> {
    let listing = cargo_test(sh).args(["--", "--list", "models::"]).quiet().ignore_stderr().read()?;
    let mut timed = Vec::new();
    for model in listing.lines().filter_map(|line| line.strip_suffix(": test")) {
        let start = Instant::now();
        ensure!(passes(sh, model)?, "{model} fails before anything is weakened");
        timed.push((start.elapsed(), model.to_owned()));
    }
    timed.sort();
    Ok(timed.into_iter().map(|(_, model)| model).collect())
}

fn first_failure<'a>(sh: &Shell, models: &'a [String]) -> Result<Option<&'a str>> {
    for model in models {
        if !passes(sh, model)? {
            return Ok(Some(model));
        }
    }
    Ok(None)
}

fn judge(survivors: &[&str], excused: &[(&str, &str)]) -> Result<()> {
    for survivor in survivors {
        let Some((_, reason)) = excused.iter().find(|(label, _)| label == survivor) else {
            bail!(
                "no model catches {survivor:?}: add a model that does, use the weaker ordering, \
                 or give the reason in `EXCUSED` in xtask/src/weaken.rs"
            );
        };
        println!("excused   {survivor}\n          because {reason}");
    }
    if let Some((stale, _)) = excused.iter().find(|(label, _)| !survivors.contains(label)) {
        bail!("{stale:?} is caught now, or gone: remove it from `EXCUSED` in xtask/src/weaken.rs");
    }
    Ok(())
}

/// Makes the shell's directory a workspace that holds a copy of the crate alone, and returns the mutants of that.
fn copy_crate(sh: &Shell) -> Result<Vec<Mutant>> {
    let root = crate::root();
    let manifest = sh.read_file(root.join("Cargo.toml"))?;
    let inherited = manifest.find("[workspace.").context("the root Cargo.toml has no `[workspace.*]` table")?;
    let workspace = format!("[workspace]\nresolver = \"3\"\nmembers = [\"{CRATE}\"]\n\n{}", &manifest[inherited..]);

    // The copy shares the checkout's built dependencies. A profile of its own gives its binary another name, or Cargo
    // would take the last mutant for an up-to-date build of the checkout.
    sh.write_file("Cargo.toml", format!("{workspace}\n[profile.dev.package.{CRATE}]\ndebug = false\n"))?;
    sh.copy_file(root.join("Cargo.lock"), "Cargo.lock")?;

    let sources = Path::new(CRATE).join("src");
    let mut mutants = Vec::new();
    for path in crate::files_under(&root.join(CRATE))? {
        let file = path.strip_prefix(&root)?;
        let contents = fs::read(&path)?;
        sh.write_file(file, &contents)?;
        let is_rust = file.extension().is_some_and(|extension| extension == "rs");
        if is_rust && file.starts_with(&sources) && !file.starts_with(sources.join("models")) {
            mutants.extend(mutants_of(file, str::from_utf8(&contents)?));
        }
    }
    Ok(mutants)
}

/// A source file with one ordering made one step weaker.
struct Mutant {
    file: PathBuf,
    line: usize,
    /// Names the change without its line number, so that an excuse survives edits elsewhere.
    label: String,
    source: String,
}

/// Each ordering that can be weakened, and what is one step below it.
const WEAKER: [(&str, &str); 5] = [
    ("SeqCst", "AcqRel"),
    ("AcqRel", "Acquire"),
    ("AcqRel", "Release"),
    ("Acquire", "Relaxed"),
    ("Release", "Relaxed"),
];

fn mutants_of(file: &Path, source: &str) -> Vec<Mutant> {
    let mut mutants = Vec::new();
    let mut line_start = 0;
    let mut function = "";

    for (index, line) in source.split_inclusive('\n').enumerate() {
        let code = line.split_once("//").map_or(line, |(code, _)| code).trim_end();
        if let Some(at) = whole_words(code, "fn").next() {
            function = code[at..].split(['(', '<']).next().unwrap_or_default();
        }
        for (strong, weak) in WEAKER {
            for column in whole_words(code, strong) {
                let mut source = source.to_owned();
                // There is no relaxed fence, so the step below the weakest is none at all.
                if weak == "Relaxed" && code.contains("fence(") {
                    source.replace_range(line_start..line_start + code.len(), "");
                } else {
                    source.replace_range(line_start + column..line_start + column + strong.len(), weak);
                }
                let label = format!("{}, {function}: {strong} to {weak} in `{}`", file.display(), code.trim_start());
                mutants.push(Mutant { file: file.to_owned(), line: index + 1, label, source });
            }
        }
        line_start += line.len();
    }
    mutants
}

fn whole_words(code: &str, word: &str) -> impl Iterator<Item = usize> {
    let in_name = |c: char| c.is_alphanumeric() || c == '_';
    let columns = code.match_indices(word).map(|(column, _)| column);
    columns.filter(move |&at| !code[..at].ends_with(in_name) && !code[at + word.len()..].starts_with(in_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weakened(source: &str) -> Vec<String> {
        mutants_of(Path::new("a.rs"), source).into_iter().map(|mutant| mutant.source).collect()
    }

    #[test]
    fn each_ordering_on_a_line_is_weakened_alone() {
        assert_eq!(
            weakened("f();\ncas(Ordering::AcqRel, Acquire);\n"),
            [
                "f();\ncas(Ordering::Acquire, Acquire);\n",
                "f();\ncas(Ordering::Release, Acquire);\n",
                "f();\ncas(Ordering::AcqRel, Relaxed);\n"
            ]
        );
    }

    #[test]
    fn the_weakest_fence_is_removed() {
        assert_eq!(weakened("fence(SeqCst);\n"), ["fence(AcqRel);\n"]);
        assert_eq!(weakened("f();\n    fence(Release);\ng();\n"), ["f();\n\ng();\n"]);
    }

    #[test]
    fn equal_lines_in_two_functions_have_different_labels() {
        let mutants =
            mutants_of(Path::new("a.rs"), "fn one() {\n  fence(SeqCst);\n}\nfn two<T>() {\n  fence(SeqCst);\n}");
        assert_eq!(mutants[0].label, "a.rs, fn one: SeqCst to AcqRel in `fence(SeqCst);`");
        assert_eq!(mutants[1].label, "a.rs, fn two: SeqCst to AcqRel in `fence(SeqCst);`");
    }

    #[test]
    fn comments_and_longer_names_are_left_alone() {
        assert!(weakened("/// Acquire\nload(Relaxed); // not SeqCst\nReleased(PreRelease);\n").is_empty());
    }

    #[test]
    fn a_survivor_needs_an_excuse_and_an_excuse_needs_a_survivor() {
        assert!(judge(&["a"], &[("a", "reason")]).is_ok());
        assert!(judge(&["a"], &[]).unwrap_err().to_string().contains("no model catches"));
        assert!(judge(&[], &[("a", "reason")]).unwrap_err().to_string().contains("remove it"));
    }
}
