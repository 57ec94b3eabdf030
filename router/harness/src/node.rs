//! A node that speaks the lane protocol and does only what it is told. Unlike the SDK, it refuses nothing.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use net64_abi::address::Address;
use net64_abi::command::Command;
use net64_abi::control::Welcome;
use net64_abi::lane;
use net64_abi::memory::Memory;
use net64_abi::packet::{Ip, Span};
use net64_abi::record::{EventRecord, IpOptions, PacketInfo, SendRecord};
use shm_ring::{Consumer, Producer, Ring, Segment};

use super::bytes_at;

/// An [`EventRecord`] that a node has read, with its payload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub lane: usize,
    pub kind: u16,
    pub detail: u16,
    pub session: Address,
    pub arrived: u64,
    pub peer: SocketAddr,
    /// What lies before the record, if the event is of a kind that has that.
    pub info: Option<PacketInfo>,
    /// Where the payload lies in the receive area.
    pub span: Span,
    /// A copy of the payload, made when the event was read.
    pub payload: Vec<u8>,
}

pub struct Node {
    pub segment: Segment,
    pub welcome: Welcome,
    /// The options of the payloads that the node sends from now on.
    pub options: IpOptions,
    pub send_area: Memory<'static>,
    pub receive_area: Memory<'static>,
    lanes: Vec<Lane>,
    /// Where the next request goes. It goes round the send area, which is larger than any test's backlog.
    cursor: u32,
}

struct Lane {
    inbox: Consumer,
    outbox: Producer,
    commands: Producer,
    read: u64,
}

impl Node {
    pub(super) fn new(
        segment: Segment,
        welcome: Welcome,
        receive_area: Memory<'static>,
        send_area: Memory<'static>,
    ) -> Self {
        let ring = |lane, offset| Ring::open_in(&segment, lane_start(&welcome, lane) + offset).unwrap();
        let open = |lane| Lane {
            inbox: ring(lane, lane::INBOX).consumer().unwrap(),
            outbox: ring(lane, welcome.outbox_offset as usize).producer().unwrap(),
            commands: ring(lane, welcome.commands_offset as usize).producer().unwrap(),
            read: 0,
        };
        let lanes = (0..welcome.lanes as usize).map(open).collect();
        Self { segment, welcome, options: IpOptions::default(), send_area, receive_area, lanes, cursor: 0 }
    }

    /// Reads all new events, and keeps their buffers.
    pub fn read(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for (number, lane) in self.lanes.iter_mut().enumerate() {
            while let Some(entry) = lane.inbox.pop().unwrap() {
                lane.read += 1;
                let record: EventRecord = self.receive_area.read(entry).unwrap();
                let span = Span { offset: entry + size_of::<EventRecord>() as u32, len: record.len.into() };
                let has_info = [EventRecord::PACKET, EventRecord::OPENED, EventRecord::ROAMED].contains(&record.kind);
                events.push(Event {
                    lane: number,
                    kind: record.kind,
                    detail: record.detail,
                    session: Address::from_bits(record.session),
                    arrived: record.arrived,
                    peer: SocketAddr::new(Ip(record.peer_ip).into(), record.peer_port),
                    info: has_info.then(|| self.receive_area.read(entry - size_of::<PacketInfo>() as u32).unwrap()),
                    span,
                    payload: bytes_at(self.receive_area, span),
                });
            }
        }
        events
    }

    /// Gives back the buffers of all that has been read.
    pub fn release(&mut self) {
        for (number, lane) in self.lanes.iter().enumerate() {
            self.released(number).store(lane.read, Ordering::Release);
        }
    }

    /// Reads all new events, and releases their buffers.
    pub fn take(&mut self) -> Vec<Event> {
        let events = self.read();
        self.release();
        events
    }

    /// Takes the new events, checks that there is exactly one, and returns it.
    #[track_caller]
    pub fn take_one(&mut self) -> Event {
        let mut events = self.take();
        assert_eq!(events.len(), 1, "{events:?}");
        events.remove(0)
    }

    pub fn accept(&mut self, to: &Event) {
        self.request(to, SendRecord::ACCEPT, &[]);
    }

    pub fn admit(&mut self, to: &Event) {
        self.request(to, SendRecord::ADMIT, &[]);
    }

    pub fn close(&mut self, to: &Event) {
        self.request(to, SendRecord::CLOSE, &[]);
    }

    /// Sends a payload to an event's session, and returns where the payload lies in the send area.
    pub fn send(&mut self, to: &Event, payload: &[u8]) -> u32 {
        self.request(to, SendRecord::SEND | self.options.to_bits(), payload)
    }

    pub fn vouch(&mut self, to: &Event, payload: &[u8]) {
        self.request(to, SendRecord::VOUCH | self.options.to_bits(), payload);
    }

    /// Sends a payload as one that other records may name too.
    pub fn share(&mut self, to: &Event, payload: &[u8]) {
        self.request(to, SendRecord::SHARE | self.options.to_bits(), payload);
    }

    /// Sends a payload from an offset of the caller's choice.
    pub fn send_from(&mut self, to: &Event, offset: u32, payload: &[u8]) {
        self.send_area.write_bytes(offset, payload).unwrap();
        let session = to.session.to_bits();
        let len = payload.len() as u16;
        self.push_record(to.lane, SendRecord { session, payload: offset, len, kind: SendRecord::SEND });
    }

    /// Pushes any record at all.
    pub fn push_record(&mut self, lane: usize, record: SendRecord) {
        let entry = self.allocate(size_of::<SendRecord>() as u32);
        self.send_area.write(entry, record).unwrap();
        self.push_entry(lane, entry);
    }

    /// Pushes any entry at all.
    pub fn push_entry(&mut self, lane: usize, entry: u32) {
        self.lanes[lane].outbox.push(entry).unwrap();
    }

    /// Pushes any record to the first lane, and does not mind if the node has damaged that outbox.
    pub fn try_push_record(&mut self, record: SendRecord) {
        let entry = self.allocate(size_of::<SendRecord>() as u32);
        self.send_area.write(entry, record).unwrap();
        self.try_push_entry(entry);
    }

    /// Pushes any entry to the first lane, and does not mind if the node has damaged that outbox.
    pub fn try_push_entry(&mut self, entry: u32) {
        _ = self.lanes[0].outbox.push_batch_quietly(&[entry]);
    }

    /// Pushes any command at all, even to a ring that the node has damaged. Its payload is whatever follows it.
    pub fn try_push_command(&mut self, lane: usize, command: Command) {
        let entry = self.allocate(size_of::<Command>() as u32);
        self.send_area.write(entry, command).unwrap();
        _ = self.lanes[lane].commands.push_batch_quietly(&[entry]);
    }

    /// Pushes any command at all to the first lane, with this payload.
    pub fn push_command(&mut self, command: Command, payload: &[u8]) {
        let entry = self.allocate((size_of::<Command>() + payload.len()) as u32);
        self.send_area.write(entry, Command { len: payload.len() as u16, ..command }).unwrap();
        self.send_area.write_bytes(entry + size_of::<Command>() as u32, payload).unwrap();
        self.lanes[0].commands.push(entry).unwrap();
    }

    /// Tells the router of packets that were skipped as stale.
    pub fn count_stale(&self, lane: usize, packets: u64) {
        let count = self.segment.atomic_u64(lane_start(&self.welcome, lane) + lane::STALE).unwrap();
        count.fetch_add(packets, Ordering::Relaxed);
    }

    /// The node's count of the events that it has released on a lane.
    pub fn released(&self, lane: usize) -> &AtomicU64 {
        self.segment.atomic_u64(lane_start(&self.welcome, lane) + lane::RELEASED).unwrap()
    }

    /// The router's count of the requests that it has finished with on a lane.
    pub fn completed(&self, lane: usize) -> u64 {
        self.segment.atomic_u64(lane_start(&self.welcome, lane) + lane::COMPLETED).unwrap().load(Ordering::Acquire)
    }

    /// How many of the node's commands the router has run, over all lanes.
    pub fn commands_completed(&self) -> u64 {
        let mut sum = 0;
        for lane in 0..self.lanes.len() {
            let count = self.segment.atomic_u64(lane_start(&self.welcome, lane) + lane::COMMANDS_COMPLETED).unwrap();
            sum += count.load(Ordering::Acquire);
        }
        sum
    }

    /// Pushes a request, and returns its payload's offset. The record goes in the payload's headroom, where the headers
    /// will overwrite it.
    fn request(&mut self, to: &Event, kind: u16, payload: &[u8]) -> u32 {
        let headroom = self.welcome.send_headroom;
        let offset = self.allocate(headroom + payload.len() as u32) + headroom;
        let entry = offset - size_of::<SendRecord>() as u32;
        let record = SendRecord { session: to.session.to_bits(), payload: offset, len: payload.len() as u16, kind };
        self.send_area.write(entry, record).unwrap();
        self.send_area.write_bytes(offset, payload).unwrap();
        self.push_entry(to.lane, entry);
        offset
    }

    /// Finds `len` aligned bytes of the send area, within one frame if they fit one, and returns their offset.
    fn allocate(&mut self, len: u32) -> u32 {
        let frame_bytes = self.welcome.frame_bytes;
        let mut start = self.cursor;
        if start % frame_bytes + len > frame_bytes {
            start = start.next_multiple_of(frame_bytes);
        }
        if start + len > self.send_area.len() {
            start = 0;
        }
        self.cursor = (start + len).next_multiple_of(8);
        start
    }
}

fn lane_start(welcome: &Welcome, lane: usize) -> usize {
    lane::FIRST_LANE + lane * welcome.lane_bytes as usize
}
