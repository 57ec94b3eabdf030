//! Writing and reading integers of any number of bits.
//!
//! The varints are Exp-Golomb codes: the length of the number's high part in unary, and then the number. With a whole
//! byte for each, as in LEB128, an update of nine fields would take at least nine bytes.

pub struct Writer<'a> {
    bytes: &'a mut [u8],
    len: usize,
    /// The bits after the first `len` bytes, lowest first. There are `count` of them, which is under eight.
    pending: u64,
    count: u32,
}

impl<'a> Writer<'a> {
    /// Makes a writer. What it is given within eight bytes of the end is lost, so check the [`room`](Self::room).
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, len: 0, pending: 0, count: 0 }
    }

    /// Writes `count` bits, at most 56. `value` must have no higher bits set.
    #[inline]
    pub fn bits(&mut self, value: u64, count: u32) {
        self.pending |= value << self.count;
        self.count += count;
        if let Some(place) = self.bytes.get_mut(self.len..).and_then(<[u8]>::first_chunk_mut) {
            *place = self.pending.to_le_bytes();
        }
        self.len += self.count as usize / 8;
        self.pending >>= self.count & !7;
        self.count &= 7;
    }

    #[inline]
    pub fn flag(&mut self, flag: bool) {
        self.bits(flag.into(), 1);
    }

    /// Writes a value under 2^48. The code suits values of about `order` bits best.
    #[inline(always)]
    pub fn varint(&mut self, value: u64, order: u32) {
        match code(value, order) {
            (code, count @ ..=56) => self.bits(code, count),
            _ => self.long_varint(value, order),
        }
    }

    #[cold]
    fn long_varint(&mut self, value: u64, order: u32) {
        let shifted = value + (1 << order);
        let width = shifted.ilog2();
        let extra = width - order;
        self.bits(1 << extra, extra + 1);
        self.bits(shifted ^ 1 << width, width);
    }

    /// Writes three signed values as zigzag varints. They are coded side by side, and as a rule written at once.
    #[inline(always)]
    pub fn vector(&mut self, values: [i32; 3], order: u32) {
        let [(x, x_bits), (y, y_bits), (z, z_bits)] = values.map(|value| code(zigzag(value), order));
        match x_bits + y_bits + z_bits {
            count @ ..=56 => self.bits(x | (y | z << y_bits) << x_bits, count),
            _ => self.long_vector(values, order),
        }
    }

    #[inline(never)]
    fn long_vector(&mut self, values: [i32; 3], order: u32) {
        for value in values {
            self.varint(zigzag(value), order);
        }
    }

    /// How many more bytes can be written.
    pub fn room(&self) -> usize {
        self.bytes.len().saturating_sub(self.len + 8)
    }

    pub fn bytes_used(&self) -> usize {
        self.len + usize::from(self.count > 0)
    }
}

/// Returns the lowest 64 bits of a varint, and its length in bits.
#[inline(always)]
fn code(value: u64, order: u32) -> (u64, u32) {
    let shifted = value + (1 << order);
    let width = (shifted | 1).ilog2();
    let extra = width - order;
    (((shifted ^ 1 << width) << 1 | 1) << extra, extra + 1 + width)
}

/// Maps 0, -1, 1, -2 and so on to 0, 1, 2, 3 and so on.
#[inline(always)]
fn zigzag(value: i32) -> u64 {
    u64::from((value << 1 ^ value >> 31) as u32)
}

pub struct Reader<'a> {
    bytes: &'a [u8],
    /// How many bits have been read.
    at: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// Returns at least the next 56 bits, with zeros past the end.
    #[inline]
    fn peek(&self) -> u64 {
        let rest = self.bytes.get(self.at / 8..).unwrap_or_default();
        let word = match rest.first_chunk() {
            Some(&bytes) => u64::from_le_bytes(bytes),
            None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        word >> (self.at % 8)
    }

    #[inline]
    pub fn bits(&mut self, count: u32) -> Option<u64> {
        let value = self.peek() & ((1 << count) - 1);
        self.at += count as usize;
        (self.at <= 8 * self.bytes.len()).then_some(value)
    }

    #[inline]
    pub fn flag(&mut self) -> Option<bool> {
        self.bits(1).map(|bit| bit == 1)
    }

    #[inline]
    pub fn varint(&mut self, order: u32) -> Option<u64> {
        let extra = self.peek().trailing_zeros();
        let width = extra + order;
        if width > 48 {
            return None;
        }
        self.at += extra as usize + 1;
        Some((self.bits(width)? | 1 << width) - (1 << order))
    }

    #[inline]
    pub fn signed(&mut self, order: u32) -> Option<i32> {
        let zigzag = u32::try_from(self.varint(order)?).ok()?;
        Some((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }
}
