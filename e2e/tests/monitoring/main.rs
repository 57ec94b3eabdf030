//! The dashboard and the alert rules in `deploy/monitoring`, on a real Prometheus that scrapes a real router.

mod alerts;
mod dashboard;
mod prometheus;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring");
