//! Many flows and fast flows, under the default limits.

use std::time::{Duration, Instant};

use net64_e2e::{TEST_TIMEOUT, drops};

use crate::harness::{Client, Family, Server, compare_over};

/// Has each client send one request, and returns how many of them were answered.
fn answered(server: &mut Server, clients: &[&Client]) -> usize {
    for client in clients {
        client.send(0);
    }
    for _ in clients {
        let Some(request) = server.endpoint.recv(TEST_TIMEOUT / 10) else { break };
        server.endpoint.reply(&request, &request.payload.0, 0);
    }
    clients.iter().filter(|client| client.recv(TEST_TIMEOUT / 10).is_some()).count()
}

#[test]
fn newcomers_and_players_are_answered_after_more_queries_than_the_table_holds() {
    /// A router evicts no flow that has had less time than this to answer.
    const TIME_TO_ANSWER: Duration = Duration::from_millis(300);

    compare_over(&[Family::Ipv4], |lab| {
        let mut server = lab.serve();
        let player = server.player();
        let table_size = server.status().map_or(0, |status| status.sessions.max);
        let query = |server: &mut Server, count: usize| {
            let clients: Vec<_> = (0..count).map(|_| lab.client()).collect();
            let all: Vec<_> = clients.iter().chain([&player]).collect();
            assert_eq!(answered(server, &all), all.len(), "{}", server.counters());
        };

        // The player and the witness have a session each.
        for _ in 0..table_size.saturating_sub(2) / 31 {
            query(&mut server, 31);
        }
        let filled = Instant::now();
        while filled.elapsed() <= TIME_TO_ANSWER {
            query(&mut server, 0);
        }
        for _ in 0..20 {
            query(&mut server, 20);
        }
        if let Some(status) = server.status() {
            assert!(status.sessions.opened > u64::from(table_size) && drops(&status).is_empty(), "{status:#?}");
        }
        server.exchange(&player).replies.len()
    });
}

#[test]
fn one_flow_may_send_as_fast_as_the_server_reads() {
    compare_over(&[Family::Ipv4], |lab| {
        let mut server = lab.serve();
        let client = server.player().with_len(1200);
        let mut heard = 0;
        for _ in 0..300 {
            for _ in 0..50 {
                client.send(0);
            }
            heard += (0..50).map_while(|_| server.endpoint.recv(TEST_TIMEOUT / 10)).count();
            assert_eq!(heard % 50, 0, "{}", server.counters());
        }
        heard
    });
}
