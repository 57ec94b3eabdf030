//! The `net64` binary has no async runtime, no TLS and no database.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use net64_e2e::{programs, succeed};
use tempfile::TempDir;

use crate::outside::cargo;

/// The crates of each forbidden kind. A name stands for its family too: `openssl` for `openssl-sys`, and `rustls` for
/// `hyper-rustls`.
const FORBIDDEN: [(&str, &str); 3] = [
    (
        "an async runtime",
        "tokio async-std async-executor async-global-executor async-io async-task futures-executor smol actix-rt \
         glommio monoio compio embassy-executor pollster",
    ),
    ("TLS", "tls rustls openssl boring mbedtls wolfssl gnutls schannel security-framework aws-lc webpki"),
    (
        "a database",
        "sqlite sqlite3 libsqlite3 rusqlite libsql turso sqlx diesel sea-orm postgres pq-sys mysql mysqlclient odbc \
         mongodb redis rocksdb librocksdb leveldb lmdb libmdbx heed sled redb fjall duckdb libduckdb surrealdb",
    ),
];

/// Returns the forbidden crates that could be linked into `package`, with any of its features.
fn forbidden_in(workspace: &Path, package: &str) -> BTreeSet<(String, &'static str)> {
    let mut tree = cargo(workspace);
    tree.args(["tree", "--package", package, "--all-features", "--edges", "normal,no-proc-macro", "--prefix", "none"]);
    let judge = |line: &str| {
        let name = line.split(' ').next()?;
        let words = format!("-{}-", name.replace('_', "-"));
        let is_in = |families: &str| families.split(' ').any(|family| words.contains(&format!("-{family}-")));
        FORBIDDEN.iter().find(|(_, families)| is_in(families)).map(|&(kind, _)| (name.to_owned(), kind))
    };
    succeed(&mut tree).lines().filter_map(judge).collect()
}

#[test]
fn the_binary_has_no_async_runtime_tls_or_database() {
    let found = forbidden_in(programs::checkout(), "net64");
    assert!(found.is_empty(), "{found:?}: `cargo tree -p net64 -e normal -i NAME` shows what brings one in");
}

#[test]
fn the_tests_of_the_binary_need_no_async_runtime_or_adapter_library() {
    let mut tree = cargo(programs::checkout());
    tree.args(["tree", "--package", "net64", "--edges", "normal,build,dev", "--prefix", "none"]);
    for line in succeed(&mut tree).lines() {
        let name = line.split(' ').next().unwrap();
        assert!(!["quinn", "renet", "rusty_enet", "tokio"].contains(&name), "a test that needs {name} belongs in e2e/");
    }
}

#[test]
fn the_check_finds_the_runtime_of_the_quinn_adapter() {
    assert!(forbidden_in(programs::checkout(), "net64-quinn").contains(&("tokio".into(), "an async runtime")));
}

#[test]
fn the_check_sees_through_other_crates_renaming_and_features_and_leaves_tests_alone() {
    let folder = TempDir::new().unwrap();
    let make = |name: &str, rest: &str| {
        let at = folder.path().join(name);
        fs::create_dir_all(at.join("src")).unwrap();
        fs::write(at.join("src/lib.rs"), "").unwrap();
        fs::write(at.join("Cargo.toml"), format!("[package]\nname = '{name}'\nedition = '2024'\n{rest}")).unwrap();
    };

    for name in ["smol", "openssl-sys", "rusqlite", "tokio", "sledge"] {
        make(name, "");
    }
    make("web", "[dependencies]\nopenssl-sys.path = '../openssl-sys'");

    make(
        "program",
        "[dependencies]
         web.path = '../web'
         sledge.path = '../sledge'
         tasks = { package = 'smol', path = '../smol' }
         rusqlite = { path = '../rusqlite', optional = true }
         [dev-dependencies]
         tokio.path = '../tokio'",
    );

    let expected = [("openssl-sys", "TLS"), ("rusqlite", "a database"), ("smol", "an async runtime")];
    let expected = BTreeSet::from(expected.map(|(name, kind)| (name.to_owned(), kind)));
    assert_eq!(forbidden_in(&folder.path().join("program"), "program"), expected);
}
