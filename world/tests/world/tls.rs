//! TLS to PostgreSQL. The right outcome of each case is the one that `psql`, and so libpq, gets.

use std::path::Path;

use net64_testbed::wait_until;
use net64_world::store::{Database, Fault};
use net64_world::wire::Secret;
use net64_world_harness::{PostgresServer, SEED};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::spawn;

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outcome {
    Refused,
    Plain,
    Encrypted,
}

fn outcome_for_psql(url: &str) -> Outcome {
    let mut psql = PostgresServer::psql();
    let output = psql.args([url, "--command", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"]).output();
    match output.unwrap().stdout.trim_ascii() {
        b"t" => Outcome::Encrypted,
        b"f" => Outcome::Plain,
        _ => Outcome::Refused,
    }
}

fn outcome_for_store(server: &PostgresServer, url: &str) -> Outcome {
    let name = format!("store{}", fastrand::u64(..));
    let _database =
        match Database::connect(&format!("{url} application_name={name}"), SEED, spawn(1.0), &Secret::random()) {
            Ok(connected) => connected,
            Err(error) => {
                assert_eq!(Fault::of(&error), Fault::Permanent, "{url}: {error:#}");
                return Outcome::Refused;
            }
        };
    let query = format!(
        "SELECT count(*) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE ssl AND application_name = '{name}'"
    );
    if server.count(&query) == 1 { Outcome::Encrypted } else { Outcome::Plain }
}

/// Tries every mode with these options. The store must fare as psql does, and the outcomes must be `expected`, which has
/// a letter for each mode: `-` for refused, `p` for plain and `E` for encrypted.
#[track_caller]
fn check(server: &PostgresServer, options: &str, expected: &str) {
    let letter_for = |mode| {
        let url =
            format!("hostaddr=127.0.0.1 port={} user=world dbname=postgres sslmode={mode} {options}", server.port);
        let outcome = outcome_for_store(server, &url);
        assert_eq!(outcome, outcome_for_psql(&url), "{url}");
        match outcome {
            Outcome::Refused => '-',
            Outcome::Plain => 'p',
            Outcome::Encrypted => 'E',
        }
    };
    assert_eq!(String::from_iter(MODES.map(letter_for)), expected, "{options}");
}

fn parameters(common_name: &str, other_names: &[&str]) -> CertificateParams {
    let mut parameters = CertificateParams::new(Vec::from_iter(other_names.iter().map(|&name| name.into()))).unwrap();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters
}

/// Makes an authority, and writes its certificate to a file.
fn authority(name: &str, file: &Path) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = parameters(name, &[]);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
    std::fs::write(file, authority.pem()).unwrap();
    authority
}

/// Gives the server a certificate, and lets in the connections of this kind, as `pg_hba.conf` names it.
fn configure(server: &PostgresServer, certificate: &str, key: &KeyPair, kind: &str) {
    server.write_file("server.crt", certificate);
    server.write_file("server.key", &key.serialize_pem());
    server.write_file("pg_hba.conf", &format!("local all all trust\n{kind} all all 127.0.0.1/32 trust\n"));

    let loaded_at = || server.count("SELECT (extract(epoch FROM pg_conf_load_time()) * 1e6)::BIGINT");
    let before = loaded_at();
    let mut admin = server.client();
    admin.batch_execute("ALTER SYSTEM SET ssl = on").unwrap();
    admin.batch_execute("SELECT pg_reload_conf()").unwrap();
    wait_until("the server to reload", || (loaded_at() > before).then_some(())).unwrap();
}

#[test]
fn each_sslmode_does_what_it_does_in_libpq() {
    let server = PostgresServer::start();
    let folder = tempfile::TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    let trusting = |name, host| format!("host={host} sslrootcert={}", path(name).display());
    let ours = authority("ours", &path("ours"));
    authority("other", &path("other"));
    let key = KeyPair::generate().unwrap();
    let issue = |parameters: CertificateParams| parameters.signed_by(&key, &ours).unwrap().pem();

    check(&server, &trusting("ours", "db.test"), "ppp---");

    let certificate = issue(parameters("ignored.test", &["db.test", "127.0.0.1"]));
    configure(&server, &certificate, &key, "host");
    check(&server, &trusting("ours", "db.test"), "ppEEEE");
    check(&server, &trusting("ours", "127.0.0.1"), "ppEEEE");
    check(&server, &trusting("ours", "ignored.test"), "ppEEE-");
    check(&server, &trusting("other", "db.test"), "ppp---");
    if !std::env::home_dir().unwrap().join(".postgresql/root.crt").exists() {
        check(&server, "host=db.test", "ppEE--");
    }

    configure(&server, &certificate, &key, "hostssl");
    check(&server, &trusting("ours", "db.test"), "-EEEEE");
    configure(&server, &certificate, &key, "hostnossl");
    check(&server, &trusting("ours", "db.test"), "ppp---");

    let mut expired = parameters("db.test", &["db.test"]);
    expired.not_after = rcgen::date_time_ymd(2001, 1, 1);
    configure(&server, &issue(expired), &key, "host");
    check(&server, &trusting("ours", "db.test"), "ppp---");

    // PostgreSQL's manual has people make a certificate that is its own root, with the host as its common name.
    let own_root = authority("db.test", &path("own"));
    configure(&server, &own_root.pem(), own_root.key(), "host");
    check(&server, &trusting("own", "db.test"), "ppEEEE");
    check(&server, &trusting("own", "other.test"), "ppEEE-");
    check(&server, &trusting("ours", "db.test"), "ppp---");

    let url = format!(
        "postgres://world@db.test:{}/postgres?hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={}",
        server.port,
        path("own").display()
    );
    Database::connect(&url, SEED, spawn(1.0), &Secret::random()).unwrap();
    assert_eq!(outcome_for_store(&server, &format!("{} sslmode=verify-full", server.url())), Outcome::Plain);

    std::fs::write(path("empty"), "no certificate").unwrap();
    for (options, reason) in [
        ("sslmode=sure".to_owned(), "give disable, allow"),
        ("sslrootcert=system sslmode=require".to_owned(), "needs sslmode=verify-full"),
        ("sslrootcert=system".to_owned(), "invalid peer certificate"),
        (format!("sslmode=require sslrootcert={}", path("missing").display()), "cannot read the root certificates"),
        (format!("sslmode=require sslrootcert={}", path("empty").display()), "has no certificate"),
    ] {
        let url = format!("host=127.0.0.1 port={} user=world dbname=postgres password=hush {options}", server.port);
        let error = format!("{:#}", Database::connect(&url, SEED, spawn(1.0), &Secret::random()).err().unwrap());
        assert!(error.contains(reason) && !error.contains("hush"), "{error}");
    }
}
