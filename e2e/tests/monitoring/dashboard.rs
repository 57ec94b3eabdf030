//! The dashboard's queries, with its variables filled in as Grafana would.

use std::fs;

use net64_e2e::{Sandbox, Setup, on_setups, programs};
use net64_testbed::Process;
use serde_json::Value;

use crate::FILES;
use crate::prometheus::{Prometheus, value_of};

const CLIENTS: u32 = 20;

/// Iterates over a JSON array, which may be missing.
fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn every_query_gives_series_with_the_labels_of_its_legend(setup: Setup) {
    let dashboard: Value = serde_json::from_slice(&fs::read(format!("{FILES}/dashboard.json")).unwrap()).unwrap();
    let sandbox = Sandbox::new(setup.network());
    let prometheus = Prometheus::start(&sandbox);
    let router = sandbox.start_router(&setup.flags(&format!("--metrics {} --length 1-100", prometheus.target)));
    let _echo = router.echo("");

    // An empty datagram is dropped for its length, and opens no session.
    router.client().send(b"");
    let server = router.address().to_string();
    let clients = CLIENTS.to_string();
    let mut load = router.client_command(programs::net64());
    load.args(["load", &server, "--clients", &clients, "--rate", "1000", "--duration", "120s"]);
    let _load = Process::spawn(load).unwrap();
    prometheus.wait_for_series(&router, &format!(r#"net64_sessions{{state="accepted"}} == {CLIENTS}"#));

    let routers = each(&dashboard["templating"]["list"]).find(|variable| variable["name"] == "instance").unwrap();
    let arguments = routers["query"].as_str().unwrap().strip_prefix("label_values(").unwrap().trim_end_matches(')');
    let (metric, label) = arguments.split_once(", ").unwrap();
    let instances = prometheus.get(&router, &format!("label/{label}/values?match[]={metric}"));
    assert_eq!(instances, Value::from([prometheus.target.to_string()]));

    let mut figures = Vec::new();
    for panel in each(&dashboard["panels"]) {
        let is_blank = !setup.is_xdp() && panel["description"].as_str().unwrap_or("").starts_with("Only with XDP");
        for target in each(&panel["targets"]) {
            let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
            let of = |instance: &str| query.replace("$instance", instance);
            assert_eq!(
                prometheus.query(&router, &of("another")),
                [] as [Value; 0],
                "{query} ignores the chosen router"
            );
            let query = of(instances[0].as_str().unwrap());
            if is_blank {
                assert_eq!(prometheus.query(&router, &query), [] as [Value; 0], "{query}");
                continue;
            }
            let series = prometheus.wait_for_series(&router, &query);
            for label in target["legendFormat"].as_str().unwrap().split("{{").skip(1) {
                let label = label.split_once("}}").unwrap().0;
                assert!(series.iter().all(|one| one["metric"][label].is_string()), "{query} has no label {label}");
            }
            figures.push((panel["title"].as_str().unwrap(), series.iter().map(value_of).sum::<f64>()));
        }
    }

    let clients = f64::from(CLIENTS);
    for figure in
        [("Routers ready", 1.0), ("Nodes serving", 1.0), ("Sessions", clients), ("Sessions of each node", clients)]
    {
        assert!(figures.contains(&figure), "{figure:?} is not among {figures:?}");
    }
}

on_setups!(every_query_gives_series_with_the_labels_of_its_legend: xdp XdpThreads, socket Socket);
