//! What each path of the HTTP server answers.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use super::http::Response;
use super::metrics;
use crate::protocol::status::{NodeState, Status};
use crate::threads::Bell;

/// For how long one status answers every request.
const CACHE_TIME: Duration = Duration::from_millis(250);

/// How long the control thread may take to give the status. A router that takes longer is not live.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// A request to the control thread, which sends the status into it.
pub(super) type StatusRequest = Sender<Status>;

pub(super) struct Pages {
    requests: Sender<StatusRequest>,
    control_bell: Arc<Bell>,
    /// When the control thread last answered, or failed to.
    last_asked: Option<Instant>,
    /// The control thread's last answer, or `None` if it gave none in time.
    status: Option<Status>,
    /// The highest count of packets sent by XDP that any answer has had.
    most_sent_by_xdp: u64,
}

impl Pages {
    pub(super) fn new(requests: Sender<StatusRequest>, control_bell: Arc<Bell>) -> Self {
        Self { requests, control_bell, last_asked: None, status: None, most_sent_by_xdp: 0 }
    }

    /// Answers a GET of `target`, which is a path with an optional query.
    pub(super) fn get(&mut self, target: &str) -> Response {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        if !["/metrics", "/live", "/ready"].contains(&path) {
            return Response::text(404, "there are /metrics, /live and /ready");
        }

        if self.last_asked.is_none_or(|when| when.elapsed() >= CACHE_TIME) {
            self.status = self.ask_for_status();
            self.last_asked = Some(Instant::now());
        }
        let Some(status) = &self.status else { return Response::text(503, "the router does not answer") };
        match path {
            "/metrics" => Response::ok(metrics::CONTENT_TYPE, metrics::render(status)),
            "/live" => Response::text(200, "live"),
            _ => readiness(status, query),
        }
    }

    fn ask_for_status(&mut self) -> Option<Status> {
        let (reply, answer) = mpsc::channel();
        _ = self.requests.send(reply);
        self.control_bell.ring();
        let mut status = answer.recv_timeout(STATUS_TIMEOUT).ok()?;

        // A packet that the device drops is taken off this count, and Prometheus would take a fall for a restart.
        self.most_sent_by_xdp = self.most_sent_by_xdp.max(status.packets.sent_by.xdp);
        status.packets.sent_by.xdp = self.most_sent_by_xdp;
        Some(status)
    }
}

fn readiness(status: &Status, query: &str) -> Response {
    let Some(wanted) = parse_query(query) else {
        return Response::text(400, "ask for /ready, for /ready?nodes=N, or for /ready?port=N");
    };
    if !status.ready {
        return Response::text(503, "the interface is down, or has no carrier or no address");
    }
    match wanted {
        Wanted::Nodes(count) => readiness_of_nodes(status, count),
        Wanted::Port(number) => match status.by_port.iter().find(|port| port.port == number) {
            Some(port) if port.state.is_ready() => Response::text(200, "ready"),
            Some(port) => Response::text(503, &format!("port {number} is {}", port.state)),
            None => Response::text(503, &format!("no node has port {number}")),
        },
    }
}

fn readiness_of_nodes(status: &Status, wanted: usize) -> Response {
    let count = |state| status.nodes.iter().filter(|node| node.state == state).count();
    let serving = count(NodeState::Serving);
    // While any node serves, another cannot take the whole host out of service.
    if serving == 0 && count(NodeState::NotReady) > 0 {
        return Response::text(503, "the nodes say that they are not ready");
    }
    if serving < wanted {
        return Response::text(503, &format!("{serving} of {wanted} nodes are serving"));
    }
    Response::text(200, "ready")
}

/// What the query of `/ready` asks for.
enum Wanted {
    /// At least so many serving nodes.
    Nodes(usize),
    /// A node that serves this port.
    Port(u16),
}

/// Returns `None` if the query makes no sense.
fn parse_query(query: &str) -> Option<Wanted> {
    match query.split_once('=') {
        Some(("nodes", count)) => count.parse().ok().map(Wanted::Nodes),
        Some(("port", number)) => number.parse().ok().map(Wanted::Port),
        _ => query.is_empty().then_some(Wanted::Nodes(0)),
    }
}
