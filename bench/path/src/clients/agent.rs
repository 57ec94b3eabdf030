//! The process that runs the clients.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use net64_bench_kit::cores;
use net64_bench_kit::napi::Napi;
use net64_testbed::wait_until;
use net64_userspace::interface::Interface;
use serde_json::{Value, json};

use super::programs::Programs;
use super::request::{Endpoint, RequestTemplate, UDP_HEADER_BYTES};
use super::sender::Sender;
use super::shared::{FIRST_CLIENT_PORT, Slot};
use super::{AgentCommand, LoopProgress, Outcome, Probe, SERVER_PORT, Schedule, Traffic};
use crate::interfaces;

const DISCARD_PORT: u16 = 9;
/// A packet that has not come back after this long is lost. Were it only late, it would count in the next turn.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(250);

struct Agent {
    napi: Napi,
    programs: Programs,
    interface: Interface,
    /// Resolves the server's address, and sends a closed loop's first lap. The replies never reach it.
    socket: UdpSocket,
    server: Ipv4Addr,
    payload: Vec<u8>,
    sender: Sender,
    loop_started: Instant,
}

/// Executes the commands on standard input until that ends.
pub fn serve(iface: &str, core: usize, relay: &[String], shares_core: bool) -> Result<()> {
    cores::pin(None, core)?;
    let interface = Interface::by_name(iface)?;
    let programs = Programs::attach("reflect", iface)?;
    let mut sender = match relay {
        [near, far] => Sender::relayed(&interface, near, far, core)?,
        _ => Sender::new(&interface)?,
    };
    sender.sleeps = shares_core;
    let mut agent = Agent {
        napi: Napi::on_core(iface, core)?,
        programs,
        socket: UdpSocket::bind((interfaces::ipv4_of(&interface)?, FIRST_CLIENT_PORT))?,
        interface,
        server: Ipv4Addr::UNSPECIFIED,
        payload: Vec::new(),
        sender,
        loop_started: Instant::now(),
    };
    // The sender has real-time priority, and gives way only to threads that have it too. On the server's core, that would
    // cut the server's batches short.
    agent.napi.preempt(!shares_core)?;

    for line in io::stdin().lines() {
        let command = serde_json::from_str(&line?).context("cannot read a command")?;
        let answer = agent.execute(command)?;
        println!("{answer}");
    }
    Ok(())
}

impl Agent {
    fn execute(&mut self, command: AgentCommand) -> Result<Value> {
        Ok(match command {
            AgentCommand::SetTraffic { server, traffic } => json!(self.set_traffic(server, traffic)?),
            AgentCommand::StartLoop { window } => json!(self.start_loop(window)?),
            AgentCommand::LoopProgress => json!(self.loop_progress()?),
            AgentCommand::StopLoop { window } => json!(self.stop_loop(window)?),
            AgentCommand::Send(schedule) => json!(self.send(schedule)?),
        })
    }

    fn set_traffic(&mut self, server: Ipv4Addr, traffic: Traffic) -> Result<()> {
        self.server = server;
        self.payload = (0..traffic.request_bytes).map(|index| (index as u8).wrapping_mul(151) ^ 0x64).collect();
        self.payload[..size_of::<Probe>()].fill(0);

        let server_mac = self.resolve()?;
        let client_mac = self.interface.mac.context("the clients need an Ethernet interface")?;
        let request = RequestTemplate::new(
            Endpoint { mac: &client_mac, ip: interfaces::ipv4_of(&self.interface)? },
            Endpoint { mac: &server_mac, ip: server },
            &self.payload,
        );
        self.sender.set_traffic(&request, traffic)?;

        self.napi.poll_every(traffic.poll)?;
        self.programs.set(&[
            (Slot::Flows, traffic.flows.into()),
            (Slot::Ports, traffic.ports.into()),
            (Slot::ReplyLength, (UDP_HEADER_BYTES + traffic.reply_bytes).into()),
            (Slot::ConstantSum, request.constant_sum.into()),
        ])
    }

    /// Finds the server's MAC address. Asking for it also teaches the server ours.
    fn resolve(&self) -> Result<Vec<u8>> {
        let server = self.server.to_string();
        let what = format!("{server} to answer ARP; the two hosts must share a subnet");
        Ok(wait_until(&what, || {
            let mac = look_up_in_arp_table(&server);
            if mac.is_none() {
                _ = self.socket.send_to(&[], (self.server, DISCARD_PORT));
            }
            mac
        })?)
    }

    fn start_loop(&mut self, window: u16) -> Result<()> {
        self.programs.set(&[(Slot::Absorbed, 0), (Slot::Bounced, 0), (Slot::Bounces, 1)])?;
        self.loop_started = Instant::now();
        for _ in 0..window {
            self.socket.send_to(&self.payload, (self.server, SERVER_PORT)).context("cannot send to the server")?;
        }
        Ok(())
    }

    fn loop_progress(&self) -> Result<LoopProgress> {
        Ok(LoopProgress { echoes: self.programs.get(Slot::Bounced)?, elapsed: self.loop_started.elapsed() })
    }

    /// Stops the closed loop, and returns how many packets of the window did not come back.
    fn stop_loop(&mut self, window: u16) -> Result<u64> {
        self.programs.set(&[(Slot::Bounces, 0)])?;
        let returned = self.wait_for(Slot::Absorbed, window.into())?;
        Ok(u64::from(window).saturating_sub(returned))
    }

    fn send(&mut self, schedule: Schedule) -> Result<Outcome> {
        self.programs.set(&[(Slot::Absorbed, 0), (Slot::Answered, 0)])?;
        self.programs.take_round_trips()?;
        let drops_before = interfaces::transmit_drops(&self.interface.name)?;

        self.sender.send(schedule)?;

        let sent = schedule.requests.into();
        let link_drops = interfaces::transmit_drops(&self.interface.name)? - drops_before;
        Ok(Outcome {
            sent,
            answered: self.wait_for(Slot::Answered, sent.saturating_sub(link_drops))?,
            replies: self.programs.get(Slot::Absorbed)?,
            link_drops,
            round_trips: self.programs.take_round_trips()?,
        })
    }

    /// Returns a counter's value once it has reached `count`, or after [`DRAIN_TIMEOUT`].
    fn wait_for(&self, slot: Slot, count: u64) -> Result<u64> {
        let start = Instant::now();
        while self.programs.get(slot)? < count && start.elapsed() < DRAIN_TIMEOUT {
            thread::sleep(Duration::from_millis(2));
        }
        self.programs.get(slot)
    }
}

/// The MAC address that the kernel has for the IPv4 address `ip`, if it has one.
fn look_up_in_arp_table(ip: &str) -> Option<Vec<u8>> {
    let table = fs::read_to_string("/proc/net/arp").ok()?;
    for row in table.lines() {
        let columns: Vec<&str> = row.split_whitespace().collect();
        // The flags are those of a complete entry, or of one that is also permanent.
        if let [address, _, "0x2" | "0x6", mac, ..] = columns[..]
            && address == ip
        {
            return mac.split(':').map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
        }
    }
    None
}
