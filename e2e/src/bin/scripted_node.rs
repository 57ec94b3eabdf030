//! The process behind a `ScriptedNode`: a node that says who it is, and misbehaves when a packet tells it to.
//!
//! Its arguments are `pool PORT` to share a port, or `port PORT` to own one. It panics if its events are out of order.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{env, thread};

use net64_e2e::{Answer, Fault};
use net64_node::{Event, Node};

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let builder = match arguments.as_slice() {
        [claim, port] if claim == "pool" => Node::builder().pool(port.parse().unwrap()),
        [claim, port] if claim == "port" => Node::builder().port(port.parse().unwrap()),
        _ => panic!("the arguments are `pool PORT` or `port PORT`"),
    };
    let (mut inbox, mut out) = builder.name("scripted").attach().unwrap();

    let id = fastrand::u64(..);
    let leak_command = Fault::Leak.command_for(id);
    let scribble_command = Fault::Scribble.command_for(id);
    let mut was_inherited = HashMap::new();
    println!("attached as {id}.");

    loop {
        for event in &inbox.recv().unwrap() {
            match event {
                Event::Opened { session, .. } | Event::Inherited { session, .. } => {
                    assert_eq!(was_inherited.insert(session, matches!(event, Event::Inherited { .. })), None);
                    out.accept(session).unwrap();
                }
                Event::Closed { session, .. } => assert!(was_inherited.remove(&session).is_some()),
                Event::Packet { payload, .. } if payload == leak_command => thread::sleep(Duration::MAX),
                Event::Packet { payload, .. } if payload == scribble_command => scribble(id),
                Event::Packet { session, payload, .. } => {
                    let answer = Answer { node: id, session: session.to_bits(), inherited: was_inherited[&session] };
                    _ = out.send(session, &answer.reply_to(payload));
                }
                _ => {}
            }
        }
        out.flush();
    }
}

/// Writes random bytes over all of the router's memory that this process maps, read-only or not, for ever.
fn scribble(seed: u64) {
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut random = fastrand::Rng::with_seed(seed);
    let mut garbage = vec![0; 4096];
    loop {
        for line in maps.lines().filter(|line| line.contains("memfd:net64")) {
            let mut bounds = line.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
            let range = bounds.next().unwrap()..bounds.next().unwrap();
            let written = range.step_by(garbage.len()).try_for_each(|page| {
                random.fill(&mut garbage);
                memory.write_all_at(&garbage, page)
            });
            assert_eq!(written.is_err(), line.contains("net64-receive"), "{line}");
        }
        println!("scribbled");
        thread::sleep(Duration::from_millis(20));
    }
}
