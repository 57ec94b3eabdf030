//! Joining a cluster: host numbers, the directory, and etcd's authentication.

use net64_cluster_rig::{Etcd, Lan, SWITCH};
use net64_e2e::until;
use net64_testbed::Process;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::agent::Agent;
use crate::{assert_exits_with_error, new_lan};

#[test]
fn status_shows_hosts_nodes_and_links_and_a_number_that_is_in_use_is_refused() {
    let Some(lan) = new_lan() else { return };
    let _etcd = Etcd::start(&lan);
    let hosts = lan.cluster(2);
    let agent = Agent::start(&hosts[1], "harbour");
    let row = format!("{:<20}   7777  harbour", agent.id.to_string());
    until("the node's row", || hosts[0].status("").contains(&row));

    let mut twin = lan.host(3);
    twin.start_router_as(2);
    assert_exits_with_error(twin.start_gateway("", ""), "host number 2 is in use by 192.0.2.2:7900");
    assert_exits_with_error(
        &Process::spawn(twin.command("net64-cluster", "status")).unwrap(),
        "no `net64-cluster run` answers",
    );
    let second = Process::spawn(hosts[0].command("net64-cluster", "run --config cluster-1.toml")).unwrap();
    assert_exits_with_error(&second, "has a net64-cluster already");

    let status: serde_json::Value = serde_json::from_str(&hosts[0].status("--json")).unwrap();
    let mut example = status.clone();
    // The keys of `pools` are ports and nodes, and only another host has a link.
    example["hosts"] = [status["hosts"][1].clone()].as_slice().into();
    example["hosts"][0]["pools"] = serde_json::Value::Null;
    net64_surface::compare("json-net64-cluster", net64_surface::fields("status", &example)).unwrap();
    let other = &status["hosts"][1];
    assert_eq!(status["host"], 1);
    assert_eq!(other["address"], "192.0.2.2:7900");
    assert!(other["link"]["bytes_received"].as_u64() > Some(0));
    assert!(other["pools"]["7777"][agent.id.to_string()] == "harbour");
    assert!(!hosts[0].gateway().output().contains("is down"));
}

#[test]
fn a_host_that_is_not_in_the_directory_gets_no_link() {
    let Some(lan) = new_lan() else { return };
    let etcd = Etcd::start(&lan);
    let mut hosts = [lan.host(1), lan.host(2)];
    for host in &mut hosts {
        host.start_router();
    }
    hosts[1].start_gateway("", "").wait_for_output("is registered").unwrap();
    // The first host is in another cluster, whose directory has all that the second publishes.
    etcd.ctl(&format!("put /other/hosts/2 {}", etcd.ctl("get /net64/hosts/2 --print-value-only")));
    hosts[0].start_gateway("", "prefix = '/other'").wait_for_output("cannot reach host 2").unwrap();
    assert!(hosts.iter().all(|host| !host.gateway().output().contains("is up")));
}

fn write_certificates(lan: &Lan) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    std::fs::write(lan.path("ca.pem"), authority.pem()).unwrap();
    for name in ["etcd", "host"] {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([SWITCH.to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
        std::fs::write(lan.path(&format!("{name}.pem")), certificate.pem()).unwrap();
        std::fs::write(lan.path(&format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

#[test]
fn etcd_can_ask_for_a_certificate_and_a_password() {
    let Some(lan) = new_lan() else { return };
    write_certificates(&lan);
    let start = || {
        let flags =
            "--cert-file=etcd.pem --key-file=etcd.key --trusted-ca-file=ca.pem --client-cert-auth --bcrypt-cost=4";
        Etcd::start_with(&lan, "https", flags, "--cacert=ca.pem --cert=host.pem --key=host.key")
    };

    let etcd = start();
    let users = "user add root:root; user add net64:sesame; role add net64; user grant-role net64 net64";
    for words in format!("{users}; role grant-permission net64 --prefix readwrite /net64/; auth enable").split(';') {
        etcd.ctl(words);
    }
    let mut host = lan.host(1);
    host.start_router();
    let anonymous = format!("endpoints = ['https://{SWITCH}:2379']\nca-file = 'ca.pem'");
    let settings = format!(
        "{anonymous}\ncert-file = 'host.pem'\nkey-file = 'host.key'\nuser = 'net64'\npassword-file = 'password'"
    );
    host.start_gateway("", &anonymous).wait_for_output("cannot use etcd").unwrap();
    host.gateway = None;
    std::fs::write(lan.path("password"), "wrong\n").unwrap();
    assert_exits_with_error(host.start_gateway("", &settings), "authentication failed");
    std::fs::write(lan.path("password"), "sesame\r\n").unwrap();
    assert_exits_with_error(host.start_gateway("", &format!("{settings}\nprefix = '/other/'")), "permission denied");

    host.start_gateway("", &settings);
    let agent = Agent::start(&host, "owner");
    agent.claim("before");
    agent.wait_for_owner("before", Some(agent.id));
    // etcd's tokens end with its process.
    drop(etcd);
    let _etcd = start();
    agent.claim("after");
    agent.wait_for_owner("after", Some(agent.id));
}
