//! The rules that `NET64_BLESS` cannot lift, because they compare the checkout with its history.

use std::collections::BTreeSet;
use std::fs;

use net64_abi::control::VERSION;
use net64_surface::{RELEASES_FILE, Release, checkout, git_text, without_parameter_names};

/// The commit that made the first release final. Before it, the line of 0.1.0 was a draft.
const FIRST_RELEASE_FINAL: &str = "2b275631a74848a3388e68f194e5a9c5d9b960a2";

const PROTOCOL_SNAPSHOT: &str = "surface/snapshots/protocol.txt";

/// The heading in the changelog under which a removal must be explained.
const UPGRADE_STEPS: &str = "### Upgrade steps";

#[test]
fn a_release_is_never_changed_or_removed() {
    let later_commits = commits(&[&format!("{FIRST_RELEASE_FINAL}..HEAD"), "--", RELEASES_FILE]);

    // The first line that was ever committed for a version is the one that counts.
    let mut expected = Release::parse_list(&file_at(FIRST_RELEASE_FINAL, RELEASES_FILE)).unwrap();
    for commit in later_commits {
        // A list that does not parse has failed this test, so it has released nothing.
        for release in Release::parse_list(&file_at(&commit, RELEASES_FILE)).unwrap_or_default() {
            if expected.iter().all(|earlier| earlier.version != release.version) {
                expected.push(release);
            }
        }
    }

    let listed = Release::all().unwrap();
    assert!(
        listed.starts_with(&expected),
        "a release's line in {RELEASES_FILE} is final, so add a new version instead. The list must start with {expected:#?}"
    );
    let versions = BTreeSet::from_iter(listed.iter().map(|release| &release.version));
    assert_eq!(versions.len(), listed.len(), "{RELEASES_FILE} has a version twice");
}

#[test]
fn a_released_line_goes_only_with_an_upgrade_step() {
    let changelog = file_now("CHANGELOG.md");
    let explained = explained_removals(&changelog);

    let mut unexplained = String::new();
    for release in Release::all().unwrap() {
        let paths = git_text(&["ls-tree", "--name-only", &release.commit, "surface/snapshots/"]).unwrap();
        assert!(!paths.is_empty(), "release {} has no snapshots", release.version);

        for path in paths.lines() {
            let name = path.trim_start_matches("surface/snapshots/").trim_end_matches(".txt");
            let current = file_now(path);
            for line in promised_lines(&release, name, &file_at(&release.commit, path)) {
                let removal = format!("{name}: {line}");
                if !has_line(&current, &line) && !explained.contains(removal.as_str()) {
                    unexplained += &format!("<!-- removes {removal} -->\n");
                }
            }
        }
    }

    assert!(
        unexplained.is_empty(),
        "Something that was released is gone from its snapshot. Put it back, unless users gain by the break. If they do, add a list \
         item under \"{UPGRADE_STEPS}\" in CHANGELOG.md that tells them what to do, and put these lines beneath it:\n{unexplained}"
    );
}

#[test]
fn a_value_of_the_node_protocol_changes_only_with_its_version() {
    let current = file_now(PROTOCOL_SNAPSHOT);
    let version_line = version_line(VERSION);

    // The commit that first recorded this version fixes its values. A release also fixes what had been added by then.
    let mut baselines = commits(&["-G", &format!("^{version_line}$"), "--", PROTOCOL_SNAPSHOT]);
    baselines.truncate(1);
    for release in Release::all().unwrap() {
        assert!(release.protocol_version().unwrap() <= VERSION, "{} has a later protocol", release.version);
        baselines.push(release.commit);
    }

    for commit in baselines {
        let baseline = file_at(&commit, PROTOCOL_SNAPSHOT);
        if has_line(&baseline, &version_line) {
            let changed = Vec::from_iter(baseline.lines().filter(|line| !has_line(&current, line)));
            assert!(
                changed.is_empty(),
                "Version {VERSION} of the node protocol had these lines in {commit}. Put them back, or raise VERSION in \
                 abi/src/control.rs so that the router refuses older nodes: {changed:#?}"
            );
        }
    }
}

#[test]
fn a_removal_counts_only_beneath_an_upgrade_step() {
    let changelog = "
### Fixed
- A fault.
  <!-- removes log: under_another_heading -->
### Upgrade steps
<!-- removes log: before_any_step -->
- Look for `new` in the log.
  <!-- removes log: old -->
  <!-- removes command-net64: net64 top --old is optional -->
## 0.1.0
<!-- removes log: in_the_next_section -->
";
    let removals = Vec::from_iter(explained_removals(changelog));
    assert_eq!(removals, ["command-net64: net64 top --old is optional", "log: old"]);
}

/// Returns the lines of one of a release's snapshots that may go only with an upgrade step.
fn promised_lines(release: &Release, name: &str, snapshot: &str) -> Vec<String> {
    match name {
        // A new version refuses the release's nodes whatever else has changed, so one upgrade step covers it all.
        "protocol" => vec![version_line(release.protocol_version().unwrap())],
        // The snapshot of 0.1.0 has the names of parameters, which are no promise.
        "c" => snapshot.lines().map(without_parameter_names).collect(),
        _ => snapshot.lines().map(String::from).collect(),
    }
}

/// Returns the `SNAPSHOT: LINE` of each `<!-- removes SNAPSHOT: LINE -->` that follows a list item under [`UPGRADE_STEPS`].
fn explained_removals(changelog: &str) -> BTreeSet<&str> {
    let mut removals = BTreeSet::new();
    let mut is_in_upgrade_steps = false;
    let mut follows_step = false;

    for line in changelog.lines() {
        if line.starts_with('#') {
            is_in_upgrade_steps = line == UPGRADE_STEPS;
            follows_step = false;
        } else if line.starts_with("- ") {
            follows_step = is_in_upgrade_steps;
        } else if follows_step
            && let Some(comment) = line.trim().strip_prefix("<!-- removes ")
            && let Some(removal) = comment.strip_suffix(" -->")
        {
            removals.insert(removal);
        }
    }
    removals
}

fn version_line(version: u16) -> String {
    format!("version = {version}")
}

fn has_line(text: &str, wanted: &str) -> bool {
    text.lines().any(|line| line == wanted)
}

/// Returns the commits that `git log` finds with these arguments, oldest first.
fn commits(arguments: &[&str]) -> Vec<String> {
    let log = git_text(&[&["log", "--reverse", "--format=%H"], arguments].concat()).unwrap();
    log.lines().map(String::from).collect()
}

fn file_at(commit: &str, path: &str) -> String {
    git_text(&["show", &format!("{commit}:{path}")]).unwrap()
}

/// Reads a file of the checkout. A file that has been deleted has no lines.
fn file_now(path: &str) -> String {
    fs::read_to_string(checkout().join(path)).unwrap_or_default()
}
