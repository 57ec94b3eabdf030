//! Which rules of real rulesets are reported.

use net64_testbed::Process;
use serde_json::Value;

use super::{NET64, Server, succeed};

impl Server {
    /// Runs a program with `text` as its input.
    fn load(&self, program: &str, args: &str, text: &str) {
        let path = self.folder.path().join("rules");
        std::fs::write(&path, text).unwrap();
        succeed(self.command(program, args).stdin(std::fs::File::open(path).unwrap()));
    }

    /// Returns the findings about the firewall that are not `ok`.
    fn complaints(&self, flags: &str) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.run(NET64, &format!("doctor --json {flags}"))).unwrap();
        let findings = report["findings"].as_array().unwrap().iter();
        findings.filter(|finding| finding["topic"] == "firewall" && finding["level"] != "ok").cloned().collect()
    }

    fn texts(&self, flags: &str) -> Vec<String> {
        self.complaints(flags).iter().map(|finding| finding["text"].as_str().unwrap().to_owned()).collect()
    }

    /// Checks the findings about rules that are each in a chain `c0`, `c1` and so on. Each case is a rule, and what
    /// the doctor should say that it does, or nothing.
    fn assert_reported(&self, cases: &[(&str, &str)]) {
        let texts = self.texts("--port 7777,27000-27099");
        for (index, (rule, expected)) in cases.iter().enumerate() {
            let said = texts.iter().filter(|text| text.contains(&format!(" chain c{index}, handle ")));
            let said = said.map(|text| text.split_once(": the rule ").unwrap().1.split_once(", but").unwrap().0);
            assert_eq!(Vec::from_iter(said).join("; "), *expected, "{rule}");
        }
        assert_eq!(texts.len(), cases.iter().filter(|(_, expected)| !expected.is_empty()).count(), "{texts:#?}");
    }
}

const RATE: &str = "limits a rate";
const LATE_SET: &str = "uses a set that changes without notice";

/// Each rule is preceded by the hook of its chain.
const NFT_CASES: &[(&str, &str)] = &[
    ("input udp dport 7777 limit rate over 100/second drop", RATE),
    ("input udp dport 27050-28000 limit name slow accept", RATE),
    ("input udp dport { 53, 27099 } meter each { ip saddr limit rate over 9/second } drop", RATE),
    ("input ip saddr @limited drop", RATE),
    ("input meta l4proto . th dport { tcp . 22, udp . 7777 } limit rate 9/second accept", RATE),
    ("input ip protocol . th dport { tcp . 22, udp . 7000-8000 } limit rate 9/second accept", RATE),
    ("output udp sport 7777 quota over 1 mbytes drop", "applies a quota"),
    ("prerouting udp length > 1000 drop", "matches the length"),
    ("postrouting meta length > 1000 meta mark set 1", "matches the length"),
    ("input udp dport 7777 @th,64,32 0xffffffff drop", "matches the payload"),
    ("input ip ttl < 5 drop", "matches the TTL"),
    ("input ip6 hoplimit { 1, 2 } drop", "matches the TTL"),
    ("prerouting udp dport 7777 ip dscp set cs1", "rewrites the TOS of a received packet"),
    ("output udp sport 7777 @th,64,8 set 1", "rewrites the payload"),
    ("output udp sport 7777 meta skuid 1000 drop", "matches a socket's user or cgroup"),
    ("input ip6 dscp ef accept", "matches the TOS"),
    ("input ether saddr 02:00:00:00:00:07 drop", "matches a MAC address"),
    ("input numgen random mod 10 0 drop", "picks packets at random or in turn"),
    ("input meta hour \"01:00\"-\"02:00\" drop", "matches the time"),
    ("input ct bytes > 1000000 drop", "matches a connection's count of packets or bytes"),
    ("input iifname \"serv*\" udp dport 7777 log accept", "logs packets"),
    ("input udp dport 7777 limit rate 1/second log", "logs packets"),
    ("input udp dport 7777 counter name players accept", "counts packets"),
    ("output udp sport 7777 counter", "counts packets"),
    ("input ip saddr @knocked accept", LATE_SET),
    ("input ip saddr != @expiring drop", LATE_SET),
    ("input udp dport 7777 counter accept", ""),
    ("input ip saddr @expiring drop", ""),
    ("input tcp dport 1234 add @knocked { ip saddr }", ""),
    ("input ip saddr 198.51.100.7 counter name players log drop", ""),
    ("input ip saddr 198.51.100.7 jump log_and_drop", ""),
    ("input tcp dport 7777 limit rate 1/second accept", ""),
    ("input limit rate 1/second tcp flags syn accept", ""),
    ("input icmp type echo-request limit rate 1/second accept", ""),
    ("input ip6 nexthdr icmpv6 ip6 hoplimit 255 accept", ""),
    ("input udp dport { 53, 5000-6000 } limit rate 1/second accept", ""),
    ("input udp dport != 7000-30000 log", ""),
    ("input udp sport 67 udp dport 68 log", ""),
    ("input udp sport 123 udp length > 100 drop", ""),
    ("input meta l4proto . th dport { tcp . 7777, udp . 53 } limit rate 9/second accept", ""),
    ("input udp dport 7777 ct state new limit rate over 9/second drop", ""),
    ("input ct state vmap { established : accept, new : jump limits }", ""),
    ("input iif lo jump limits", ""),
    ("input iifname \"docker0\" jump limits", ""),
    ("input meta pkttype broadcast limit rate over 1/second drop", ""),
    ("forward udp dport 7777 limit rate over 1/second drop", ""),
    ("output udp sport 53 quota over 1 mbytes drop", ""),
    ("postrouting udp sport 7777 ip dscp set ef ip ttl set 9", ""),
];

#[test]
fn a_rule_of_nft_is_reported_if_it_needs_each_packet_of_a_served_port() {
    let Some(server) = Server::new(1) else { return };
    let mut ruleset = "
        table inet t {
            limit slow { rate 9/second; }
            counter players { }
            set limited { type ipv4_addr; limit rate over 9/second; }
            set knocked { type ipv4_addr; flags dynamic; }
            set expiring { type ipv4_addr; flags timeout; }
            chain limits { limit rate over 1/second drop; }
            chain log_and_drop { limit rate 1/second log; reject; }
            chain translating { type nat hook prerouting priority 0; numgen inc mod 2 0 udp dport 7777 redirect; }
        }
        table inet asleep {
            flags dormant
            chain c { type filter hook input priority 0; log; }
        }
        table netdev elsewhere {
            chain c { type filter hook ingress device lo priority 0; log; }
        }\n"
    .to_owned();
    for (index, (case, _)) in NFT_CASES.iter().enumerate() {
        let (hook, rule) = case.split_once(' ').unwrap();
        ruleset += &format!("add chain inet t c{index} {{ type filter hook {hook} priority 0; }}\n");
        ruleset += &format!("add rule inet t c{index} {rule}\n");
    }
    server.load("nft", "-f -", &ruleset);
    server.assert_reported(NFT_CASES);

    let on_the_interface = "
        flush ruleset
        table netdev t {
            chain c0 { type filter hook ingress device server0 priority 0; vlan id 7 drop; }
            chain c1 { type filter hook egress device server0 priority 0; udp sport 7777 dup to lo; }
        }";
    server.load("nft", "-f -", on_the_interface);
    server.assert_reported(&[("vlan", "matches a VLAN"), ("dup", "copies packets")]);
}

const IPTABLES_CASES: &[(&str, &str)] = &[
    ("-p udp --dport 7777 -m hashlimit --hashlimit-above 9/s --hashlimit-name each -j DROP", RATE),
    ("-p udp -m multiport --dports 53,27090:27200 -m limit --limit 9/s -j ACCEPT", RATE),
    ("-p udp -m conntrack ! --ctstate NEW -m length --length 0:32 -j DROP", "matches the length"),
    ("-p udp -m comment --comment query -m string --algo bm --string TSource -j REJECT", "matches the payload"),
    ("-m ttl --ttl-lt 5 -j DROP", "matches the TTL"),
    ("-m statistic --mode random --probability 0.1 -j DROP", "picks packets at random or in turn"),
    ("-s 198.51.100.7 -j NFQUEUE", "queues packets to a program"),
    ("-p udp --dport 7777 -j LOG", "logs packets"),
    ("-p udp --dport 7777", "counts packets"),
    ("-p udp --dport 7777 -s 198.51.100.7 -j ACCEPT", ""),
    ("-p udp --dport 7778:8000 -j LOG", ""),
    ("-p udp -m multiport --dports 53,8000:9000 -j LOG", ""),
    ("-p udp -m multiport ! --dports 7777,27000:27099 -j LOG", ""),
    ("-p udp -m state --state NEW -m recent --update --seconds 9 --hitcount 9 -j DROP", ""),
    ("-m conntrack --ctstate INVALID,UNTRACKED -j LOG", ""),
    ("-m pkttype --pkt-type broadcast -j LOG", ""),
    ("-p tcp --dport 22 -m limit --limit 9/s -j ACCEPT", ""),
    ("-i docker+ -j LOG", ""),
];

#[test]
fn a_rule_of_iptables_is_reported_if_it_needs_each_packet_of_a_served_port() {
    let Some(server) = Server::new(1) else { return };
    let mut ruleset = "*filter\n".to_owned();
    for (index, (rule, _)) in IPTABLES_CASES.iter().enumerate() {
        ruleset += &format!("-N c{index}\n-A INPUT -j c{index}\n-A c{index} {rule}\n");
    }
    server.load("iptables-nft-restore", "", &(ruleset + "COMMIT\n"));
    server.assert_reported(IPTABLES_CASES);
}

#[test]
fn rules_that_only_new_flows_reach_are_fine_until_tracking_is_switched_off() {
    let Some(server) = Server::new(1) else { return };
    let usual = "
        table inet t {
            chain input {
                type filter hook input priority 0; policy drop;
                ct state established,related accept
                udp dport 7777 limit rate 100/second accept
                limit rate 3/minute log
            }
        }";
    server.load("nft", "-f -", usual);
    assert_eq!(server.texts(""), [""; 0]);
    let closed = "table inet t, chain input lets no client in to UDP port 7778: open the port";
    assert_eq!(server.texts("--port 7777,7778"), [closed]);

    server.run("nft", "add chain inet t raw { type filter hook prerouting priority raw; udp dport 7777 notrack; }");
    let [finding] = &server.complaints("")[..] else { panic!("{:?}", server.texts("")) };
    assert_eq!(finding["level"], "warning");
    let text = finding["text"].as_str().unwrap();
    assert!(text.ends_with("Use --session-rate and --source-budget, or --backend socket"), "{text}");

    // The command shows the rule under the handle that the text gives.
    let handle = text.split_once("handle ").unwrap().1.split_once(':').unwrap().0;
    let listing = server.run("nft", finding["command"].as_str().unwrap().strip_prefix("sudo nft").unwrap());
    let line = listing.lines().find(|line| line.ends_with(&format!("# handle {handle}"))).unwrap();
    assert!(line.contains("limit rate 100/second"), "{listing}");
}

#[test]
fn the_ports_are_those_of_the_running_router() {
    let Some(server) = Server::new(1) else { return };
    server.run("nft", "table inet t { chain c { type filter hook input priority 0; udp dport 27015 log; }; }");
    assert_eq!(server.texts("").len(), 0);
    let router = Process::spawn(server.command(NET64, "router --port 27015 --backend socket")).unwrap();
    router.wait_for_output("serving").unwrap();
    assert_eq!(server.texts("").len(), 1);
}

#[test]
fn a_chains_name_stays_text() {
    let Some(server) = Server::new(1) else { return };
    let name = "x;$(y)\u{202e}";
    server.load(
        "iptables-nft-restore",
        "",
        &format!("*filter\n-N {name}\n-A INPUT -j {name}\n-A {name} -j LOG\nCOMMIT\n"),
    );
    assert_eq!(server.complaints("")[0]["command"], "sudo nft --handle list ruleset");
    let report = server.run(NET64, "doctor");
    assert!(report.contains(r"chain x;$(y)\u{202e}, handle"), "{report}");
}

#[test]
fn legacy_tables_are_said_to_be_unread() {
    let Some(server) = Server::new(1) else { return };
    // Newer kernels can be built without them.
    if server.command("iptables-legacy", "-w -A INPUT -j ACCEPT").status().unwrap().success() {
        assert!(server.texts("")[0].starts_with("legacy iptables is in use (filter)"));
    } else {
        assert_eq!(server.texts(""), [""; 0]);
    }
}
