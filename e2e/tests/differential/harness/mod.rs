//! Runs a scenario with each kind of server, and compares the results.

mod client;
pub mod craft;
mod endpoint;
mod firewall;
mod kernel_socket;
mod lab;
mod node;
mod preloaded;
mod router;
mod seen;
mod server;
mod wire;

use std::fmt::Debug;
use std::thread;

use net64_e2e::guest;
use net64_testbed::privileged;

pub use self::client::Client;
pub use self::endpoint::Kind;
pub use self::firewall::Chain;
pub use self::lab::{Family, Lab, PORT};
pub use self::router::Router;
pub use self::seen::{Contents, Payload, Seen, answered, answered_with, sent_to, unanswered, unheard};
pub use self::server::Server;

/// Runs a scenario over IPv4 and over IPv6, with each kind of server. Each run must return what the kernel socket's
/// does.
pub fn compare<T: Debug + PartialEq + Send>(scenario: impl Fn(&Lab) -> T + Sync) {
    compare_over(&[Family::Ipv4, Family::Ipv6], scenario);
}

/// Runs a scenario over these families, with each kind of server. Each run must return what the kernel socket's does.
pub fn compare_over<T: Debug + PartialEq + Send>(families: &[Family], scenario: impl Fn(&Lab) -> T + Sync) {
    if !privileged("the differential suite") {
        return;
    }
    let kinds = Kind::all();
    let runs: Vec<_> = families.iter().flat_map(|&family| kinds.iter().map(move |&kind| (family, kind))).collect();
    // A guest has one pair of NICs, so its runs take turns.
    let at_once = if guest::is_guest() { 1 } else { runs.len() };
    let results: Vec<_> = runs.chunks(at_once).flat_map(|runs| run_all(runs, &scenario)).collect();

    let mut faults = Vec::new();
    for (family, results) in families.iter().zip(results.chunks(kinds.len())) {
        let kernel = &results[0];
        for (kind, result) in kinds.iter().zip(results) {
            match (kernel, result) {
                (_, None) => faults.push(format!("{kind:?} over {family:?} panicked")),
                (Some(kernel), Some(result)) if kernel != result => {
                    faults.push(format!("{kind:?} over {family:?} differs:\n{}", difference(kernel, result)));
                }
                _ => {}
            }
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

/// Makes all the runs at once, each in a lab of its own. A run that panics gives `None`.
fn run_all<T: Send>(runs: &[(Family, Kind)], scenario: &(impl Fn(&Lab) -> T + Sync)) -> Vec<Option<T>> {
    thread::scope(|scope| {
        let start = |&(family, kind): &(Family, Kind)| {
            let thread = thread::Builder::new().name(format!("{kind:?} over {family:?}"));
            thread.spawn_scoped(scope, move || scenario(&Lab::new(family, kind))).unwrap()
        };
        let threads: Vec<_> = runs.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().ok()).collect()
    })
}

/// Shows two results, and the first lines in which they differ.
fn difference(kernel: &impl Debug, other: &impl Debug) -> String {
    let kernel_lines = format!("{kernel:#?}");
    let other_lines = format!("{other:#?}");
    let pairs = kernel_lines.lines().zip(other_lines.lines()).filter(|(kernel, other)| kernel != other);
    let lines: String =
        pairs.take(3).map(|(kernel, other)| format!("-{}\n+{}\n", kernel.trim(), other.trim())).collect();
    format!("{lines}the kernel socket: {kernel:?}\nthis server:       {other:?}\n")
}

#[test]
fn a_result_that_is_not_the_kernels_fails() {
    if !privileged("the differential suite") {
        return;
    }
    let panic = std::panic::catch_unwind(|| compare(|lab| lab.kind == Kind::IoUring)).unwrap_err();
    let message = panic.downcast::<String>().unwrap();
    assert_eq!(message.matches("differs").count(), 2, "{message}");
    assert!(message.contains("IoUring over Ipv6 differs") && message.contains("-false\n+true"), "{message}");
}
