//! Each alert, raised by the fault that it is for.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use net64_e2e::{Sandbox, SetOnDrop, Setup, TestRouter, freeze, kill, run_on, succeed, until};
use net64_testbed::wait_until;
use rustix::process::Signal;
use serde_json::Value;

use crate::FILES;
use crate::prometheus::Prometheus;

#[test]
fn promtool_accepts_the_rules_and_their_timing() {
    for arguments in ["check rules --lint-fatal alerts.yml", "test rules alerts.test.yml"] {
        succeed(Command::new("promtool").args(arguments.split(' ')).current_dir(FILES));
    }
}

/// The rules that Prometheus has loaded, and those of them that have yet to be raised.
struct Alerts {
    prometheus: Prometheus,
    rules: Vec<Value>,
    not_raised: BTreeSet<String>,
}

impl Alerts {
    fn new(sandbox: &Sandbox) -> Self {
        let prometheus = Prometheus::start(sandbox);
        let rules = prometheus.get(sandbox, "rules")["groups"][0]["rules"].as_array().unwrap().clone();
        let not_raised = rules.iter().map(|rule| rule["name"].as_str().unwrap().to_owned()).collect();
        Self { prometheus, rules, not_raised }
    }

    /// Waits until the alert is pending or firing. How long it stays pending is for `alerts.test.yml`.
    fn expect(&mut self, sandbox: &Sandbox, name: &str) {
        let is_raised = || {
            let alerts = self.prometheus.get(sandbox, "alerts")["alerts"].take();
            alerts.as_array()?.iter().find(|alert| alert["labels"]["alertname"] == name).cloned()
        };
        let alert = wait_until(name, is_raised).unwrap();
        // A label that is not there leaves a gap.
        let summary = alert["annotations"]["summary"].as_str().unwrap();
        assert!(summary.contains(&self.prometheus.target.to_string()), "{summary}");
        assert!(!summary.contains("  "), "{summary:?}");
        assert!(!summary.ends_with(' '), "{summary:?}");
        self.not_raised.remove(name);
    }

    /// Waits until this router, and no earlier one, has been scraped twice.
    fn wait_for_scrapes(&self, router: &TestRouter) {
        // JSON does not keep the last digit of a float.
        let started = router.status().started - 0.001;
        let query = format!("count_over_time((process_start_time_seconds > {started})[1m:500ms]) > 1");
        self.prometheus.wait_for_series(router, &query);
    }
}

#[test]
fn no_alert_is_raised_on_a_healthy_router_and_each_is_by_its_fault() {
    let setup = Setup::Xdp;
    if !setup.can_run() {
        return;
    }
    let sandbox = Sandbox::new(setup.network());
    let mut alerts = Alerts::new(&sandbox);
    let settings = sandbox.path("net64.toml");
    fs::write(&settings, "max-sessions = 100").unwrap();
    let flags = format!("--config {} --metrics {} --stall-timeout 2s", settings.display(), alerts.prometheus.target);
    let flags = setup.flags(&flags);
    let mut router = sandbox.start_router(&flags);
    let node = router.echo("");
    let client = router.client();
    router.assert_echoes_by_xdp(&client);
    alerts
        .prometheus
        .wait_for_series(&router, "rate(net64_packets_received_total[2m]) and on () net64_node_sessions == 1");

    for rule in &alerts.rules {
        assert_eq!(
            alerts.prometheus.query(&router, rule["query"].as_str().unwrap()),
            [] as [Value; 0],
            "{}",
            rule["name"]
        );
    }

    fs::write(&settings, "no-such-key = 1").unwrap();
    router.process.signal(Signal::HUP);
    alerts.expect(&router, "Net64ReloadFailed");
    fs::write(&settings, "").unwrap();

    // XDP cannot carry a flow that the host translates.
    let rule = format!("udp dport 7000 redirect to :{}", router.port);
    run_on(
        router.server(),
        &format!("nft 'table ip t {{ chain c {{ type nat hook prerouting priority 0; {rule}; }}; }}'"),
    );
    let (translated, is_over) = (router.client_of_port(7000), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = SetOnDrop(&is_over);
        scope.spawn(|| until("the alert", || translated.try_echo() & is_over.load(Ordering::Relaxed)));
        alerts.expect(&router, "Net64FastPathFault");
    });

    let crowd: Vec<_> = (0..95).map(|_| router.client()).collect();
    for player in &crowd {
        player.assert_echo(8);
    }
    alerts.expect(&router, "Net64SessionsNearLimit");

    // The crowd sends more than the node's inbox holds, and then more than the router's ring.
    freeze(&node);
    for player in crowd.iter().take(50) {
        router.deliver(player, 100);
    }
    alerts.expect(&router, "Net64NodesOverloaded");
    alerts.expect(&router, "Net64NodeStalled");
    node.signal(Signal::CONT);
    alerts.expect(&router, "Net64NodeSlow");
    freeze(&router.process);

    for player in &crowd {
        for _ in 0..100 {
            player.send(b"burst");
        }
    }
    router.process.signal(Signal::CONT);
    alerts.expect(&router, "Net64RouterOverloaded");

    for _ in 0..3 {
        router.crash_and_restart(&format!("{flags} --source-budget 1"));
        alerts.wait_for_scrapes(&router);
    }
    alerts.expect(&router, "Net64Restarting");

    kill(&node);
    alerts.expect(&router, "Net64NoNodes");
    alerts.expect(&router, "Net64PortDown");
    let _never_accepting = router.echo("--accept-prefix never");
    router.deliver(&router.client(), 5000);
    alerts.expect(&router, "Net64Flood");

    run_on(router.server(), "ip link set server0 down");
    alerts.expect(&router, "Net64NotReady");
    alerts.expect(&router, "Net64WithoutXdp");
    kill(&router.process);
    alerts.expect(&router, "Net64Down");
    assert_eq!(alerts.not_raised, BTreeSet::new(), "nothing here raises these");
}
