//! The classic BPF program by which the kernel chooses among the sockets that share an address.

use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MISC, BPF_MOD, BPF_MUL, BPF_RET, BPF_RSH,
    BPF_SUB, BPF_TAX, BPF_W, BPF_X, SKF_AD_OFF, SKF_AD_QUEUE, SKF_AD_RXHASH, c_int, sock_filter,
};

/// How the sockets that share an address divide its datagrams: by the receive queue that each came on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spread {
    /// How many sockets there are. Queue `q` goes to socket `q % sockets`.
    pub sockets: u32,
    /// How many queues there are, if a packet's queue follows from its hash and is not recorded. With `None`, a packet
    /// has the queue that its driver recorded, or else queue 0.
    pub hashed_queues: Option<u32>,
}

impl Spread {
    /// The program that returns the number of a packet's socket.
    pub(super) fn program(self) -> Vec<sock_filter> {
        let mut program = self.hashed_queues.map_or_else(load_recorded_queue, load_hashed_queue);
        program.extend([step(BPF_ALU | BPF_MOD, self.sockets), step(BPF_RET | BPF_A, 0)]);
        program
    }
}

/// A driver records one more than the number of the queue, and zero means that it has recorded none.
fn load_recorded_queue() -> Vec<sock_filter> {
    let skip_next_if_zero = sock_filter { jt: 1, ..step(BPF_JMP | BPF_JEQ, 0) };
    vec![load(SKF_AD_QUEUE), skip_next_if_zero, step(BPF_ALU | BPF_SUB, 1)]
}

/// The kernel picks queue `hash * queues >> 32`. Registers have only 32 bits, so each half of the hash is multiplied apart.
fn load_hashed_queue(queues: u32) -> Vec<sock_filter> {
    vec![
        load(SKF_AD_RXHASH),
        step(BPF_ALU | BPF_AND, 0xffff),
        step(BPF_ALU | BPF_MUL, queues),
        step(BPF_ALU | BPF_RSH, 16),
        step(BPF_MISC | BPF_TAX, 0),
        load(SKF_AD_RXHASH),
        step(BPF_ALU | BPF_RSH, 16),
        step(BPF_ALU | BPF_MUL, queues),
        step(BPF_ALU | BPF_ADD | BPF_X, 0),
        step(BPF_ALU | BPF_RSH, 16),
    ]
}

/// Loads something that the kernel knows of the packet.
fn load(field: c_int) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, (SKF_AD_OFF + field).cast_unsigned())
}

fn step(code: u32, operand: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: operand }
}
