//! A Prometheus on the server's host, with the shipped configuration at a faster pace.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;

use net64_e2e::{Sandbox, TEST_TIMEOUT};
use net64_testbed::{Process, free_udp_port, wait_until};
use serde_json::Value;
use tempfile::TempDir;

use crate::FILES;

pub struct Prometheus {
    /// Where Prometheus expects the router's metrics.
    pub target: SocketAddr,
    address: SocketAddr,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    pub fn start(sandbox: &Sandbox) -> Self {
        // No other test is given the same number, for either protocol.
        let target = SocketAddr::from((Ipv4Addr::LOCALHOST, free_udp_port()));
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, free_udp_port()));
        let folder = TempDir::new().unwrap();
        let mut config = fs::read_to_string(format!("{FILES}/prometheus.yml")).unwrap();
        let changes = [("15s", "500ms"), ("/usr/share/net64", FILES), ("127.0.0.1:9464", &target.to_string())];

        for (old, new) in changes {
            assert!(config.contains(old), "prometheus.yml no longer has {old}");
            config = config.replace(old, new);
        }
        fs::write(folder.path().join("prometheus.yml"), config).unwrap();

        let mut command = Command::new("prometheus");
        command.current_dir(&folder).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={address}"));
        let process = sandbox.on_server(|| Process::spawn(command)).expect("`cargo xtask test` installs Prometheus");
        process.wait_for_output("Server is ready to receive web requests").unwrap();
        Self { target, address, _process: process, _folder: folder }
    }

    /// Calls Prometheus's API, which must succeed, and returns the data.
    pub fn get(&self, sandbox: &Sandbox, path: &str) -> Value {
        let mut stream = sandbox.on_server(|| TcpStream::connect(self.address)).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.write_all(format!("GET /api/v1/{path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("HTTP/1.0 200"), "{response}");
        serde_json::from_str::<Value>(body).unwrap()["data"].take()
    }

    /// Returns the series that a query gives now, but for those whose value is not a number.
    pub fn query(&self, sandbox: &Sandbox, query: &str) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let mut series: Vec<Value> =
            serde_json::from_value(self.get(sandbox, &format!("query?query={encoded}"))["result"].take()).unwrap();
        series.retain(|one| value_of(one).is_finite());
        series
    }

    pub fn wait_for_series(&self, sandbox: &Sandbox, query: &str) -> Vec<Value> {
        let some_series = || {
            let series = self.query(sandbox, query);
            (!series.is_empty()).then_some(series)
        };
        wait_until(&format!("series from {query}"), some_series).unwrap()
    }
}

pub fn value_of(series: &Value) -> f64 {
    series["value"][1].as_str().unwrap().parse().unwrap()
}
