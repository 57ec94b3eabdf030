//! Turns a rule's expressions into steps, by following what each register holds.
//!
//! The attributes of each expression are those of `linux/netfilter/nf_tables.h`.

use libc::c_int;

use super::message::LIST_ITEM;
use super::{Action, Comparison, Family, Field, IpVersion, Key, Lookup, Operand, Step, Transform, Verdict, xtables};
use crate::netlink::raw::Attributes;

const VERDICT_REGISTER: u32 = libc::NFT_REG_VERDICT as u32;

const VLAN_ETHER_TYPES: [u16; 2] = [libc::ETH_P_8021Q as u16, libc::ETH_P_8021AD as u16];

/// Decodes the expressions of a rule, or of a set's elements.
pub fn steps<'a>(family: Family, expressions: impl Iterator<Item = &'a [u8]>) -> Vec<Step> {
    let mut decoder =
        Decoder { version: family.ip_version(), registers: Vec::new(), last_load: None, steps: Vec::new() };
    for expression in expressions {
        decoder.decode(Attributes(expression));
    }
    decoder.steps
}

/// Returns the values of something that comes either alone, in the attribute `one`, or as a list in `many`.
pub fn one_or_many(attributes: Attributes<'_>, one: u16, many: u16) -> impl Iterator<Item = &[u8]> {
    attributes.all(one).chain(attributes.all(many).flat_map(|list| Attributes(list).all(LIST_ITEM)))
}

/// Returns the constant in the data attribute `kind`.
pub fn value(attributes: Attributes<'_>, kind: u16) -> Option<Vec<u8>> {
    const VALUE: u16 = 1;
    Some(attributes.nested(kind)?.bytes(VALUE)?.to_vec())
}

/// Returns the verdict in the data attribute `kind`.
pub fn verdict(attributes: Attributes<'_>, kind: u16) -> Option<Verdict> {
    const VERDICT: u16 = 2;
    const CODE: u16 = 1;
    const CHAIN: u16 = 2;

    let verdict = attributes.nested(kind)?.nested(VERDICT)?;
    match verdict.be_u32(CODE)? as c_int {
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NF_DROP => Some(Verdict::Drop),
        libc::NFT_CONTINUE | libc::NFT_BREAK => Some(Verdict::Continue),
        libc::NFT_RETURN => Some(Verdict::Return),
        libc::NFT_JUMP => verdict.text(CHAIN).map(Verdict::Jump),
        libc::NFT_GOTO => verdict.text(CHAIN).map(Verdict::Goto),
        _ => None,
    }
}

/// Returns where a register starts, in bytes. The same memory is numbered both in 16-byte and in 4-byte registers.
fn register_offset(register: u32) -> usize {
    let register = register as usize;
    match register.checked_sub(libc::NFT_REG32_00 as usize) {
        Some(index) => 16 + 4 * index,
        None => 16 * register,
    }
}

struct Decoder {
    /// The IP version of any packet that gets this far in the rule.
    version: Option<IpVersion>,
    /// What the registers are known to hold, in the order of their offsets.
    registers: Vec<(usize, Operand)>,
    /// What the last write to a register loaded, if it loaded bytes of the packet.
    last_load: Option<PayloadLoad>,
    steps: Vec<Step>,
}

#[derive(Clone, Copy)]
struct PayloadLoad {
    register: u32,
    /// The header that the offset is in.
    base: c_int,
    offset: usize,
    len: usize,
}

impl Decoder {
    fn decode(&mut self, expression: Attributes<'_>) {
        const NAME: u16 = 1;
        const DATA: u16 = 2;

        let name = expression.text(NAME).unwrap_or_default();
        let data = expression.nested(DATA).unwrap_or(Attributes(&[]));
        if self.decode_known(&name, data).is_none() {
            // The expression may have written to any register.
            self.registers.clear();
            self.last_load = None;
            self.steps.push(Step::Act(Action::Other));
        }
    }

    /// Returns `None` for an expression that is not understood.
    fn decode_known(&mut self, name: &str, data: Attributes<'_>) -> Option<()> {
        match name {
            "payload" => self.payload(data)?,
            "meta" => self.metadata(data, Field::of_meta, 3)?,
            "ct" => self.metadata(data, Field::of_conntrack, 4)?,
            "numgen" => self.store(data.be_u32(1)?, Operand::new(Field::Random, 4)),
            "bitwise" => self.bitwise(data)?,
            "byteorder" | "hash" => self.transform(data, Transform::Other)?,
            "immediate" => self.immediate(data)?,
            "cmp" => self.cmp(data)?,
            "range" => self.range(data)?,
            "lookup" => self.lookup(data)?,
            "dynset" => self.dynset(data)?,
            "objref" => self.objref(data)?,
            "match" => self.steps.extend(xtables::decode_match(data)?),
            "target" => self.steps.push(xtables::decode_target(data)?),
            "reject" => self.steps.push(Step::Verdict(Verdict::Drop)),
            _ => self.steps.push(Step::Act(action(name)?)),
        }
        Some(())
    }

    /// Records that a register is written. nft fills a key from left to right, so all that lies beyond is forgotten.
    fn store(&mut self, register: u32, operand: Operand) {
        let start = register_offset(register);
        self.registers.retain(|(offset, held)| offset + held.len <= start);
        self.registers.push((start, operand));
        self.last_load = None;
    }

    fn load(&self, register: u32) -> Operand {
        match self.key(register).into_iter().next() {
            Some((0, operand)) => operand,
            _ => Operand::new(Field::Other, 1),
        }
    }

    /// Returns what the registers hold from this one on.
    fn key(&self, register: u32) -> Key {
        let start = register_offset(register);
        let parts = self.registers.iter();
        parts.filter_map(|(offset, operand)| Some((offset.checked_sub(start)?, operand.clone()))).collect()
    }

    fn payload(&mut self, data: Attributes<'_>) -> Option<()> {
        const DESTINATION: u16 = 1;
        const BASE: u16 = 2;
        const OFFSET: u16 = 3;
        const LEN: u16 = 4;

        let base = data.be_u32(BASE)? as c_int;
        let offset = data.be_u32(OFFSET)? as usize;
        let len = data.be_u32(LEN)? as usize;
        let field = Field::of_payload(base, offset, len, self.version);
        let Some(register) = data.be_u32(DESTINATION) else {
            self.steps.push(Step::Act(Action::Modify(field)));
            return Some(());
        };
        self.store(register, Operand::new(field, len));
        self.last_load = Some(PayloadLoad { register, base, offset, len });
        Some(())
    }

    /// Decodes `meta` or `ct`, which either read a key or set it from the register in the attribute `source`.
    fn metadata(&mut self, data: Attributes<'_>, name_key: fn(c_int) -> (Field, usize), source: u16) -> Option<()> {
        const DESTINATION: u16 = 1;
        const KEY: u16 = 2;

        if let Some(register) = data.be_u32(source) {
            self.steps.push(Step::Copy(self.load(register).field));
        } else {
            let (field, len) = name_key(data.be_u32(KEY)? as c_int);
            self.store(data.be_u32(DESTINATION)?, Operand::new(field, len));
        }
        Some(())
    }

    fn bitwise(&mut self, data: Attributes<'_>) -> Option<()> {
        const MASK: u16 = 4;
        const XOR: u16 = 5;

        match (value(data, MASK), value(data, XOR)) {
            (Some(mask), Some(xor)) if xor.iter().all(|&byte| byte == 0) => self.transform(data, Transform::Mask(mask)),
            _ => self.transform(data, Transform::Other),
        }
    }

    /// Decodes an expression that computes one register from another.
    fn transform(&mut self, data: Attributes<'_>, transform: Transform) -> Option<()> {
        const SOURCE: u16 = 1;
        const DESTINATION: u16 = 2;

        let mut operand = self.load(data.be_u32(SOURCE)?);
        operand.transform = match (&operand.transform, transform) {
            (Transform::None, Transform::Mask(mask)) if mask.len() >= operand.len => Transform::Mask(mask),
            _ => Transform::Other,
        };
        self.store(data.be_u32(DESTINATION)?, operand);
        Some(())
    }

    fn immediate(&mut self, data: Attributes<'_>) -> Option<()> {
        const DESTINATION: u16 = 1;
        const DATA: u16 = 2;

        match data.be_u32(DESTINATION)? {
            VERDICT_REGISTER => self.steps.push(Step::Verdict(verdict(data, DATA)?)),
            register => self.store(register, Operand::new(Field::Other, 1)),
        }
        Some(())
    }

    fn cmp(&mut self, data: Attributes<'_>) -> Option<()> {
        const SOURCE: u16 = 1;
        const OPERATOR: u16 = 2;
        const DATA: u16 = 3;

        let register = data.be_u32(SOURCE)?;
        let operator = data.be_u32(OPERATOR)? as c_int;
        let value = value(data, DATA)?;
        let load = self.last_load.filter(|load| load.register == register && load.len == value.len());
        if let (libc::NFT_CMP_EQ, Some(load)) = (operator, load) {
            self.compare_each_field(load, &value);
            return Some(());
        }

        let (least, greatest) = (vec![0; value.len()], vec![0xff; value.len()]);
        let (first, last) = match operator {
            libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => (value.clone(), value),
            libc::NFT_CMP_LTE | libc::NFT_CMP_GT => (least, value),
            libc::NFT_CMP_GTE | libc::NFT_CMP_LT => (value, greatest),
            _ => return None,
        };
        let inverted = matches!(operator, libc::NFT_CMP_NEQ | libc::NFT_CMP_GT | libc::NFT_CMP_LT);
        self.compare(self.load(register), first, last, inverted);
        Some(())
    }

    /// Decodes a test that some bytes of the packet equal `value`. nft joins the tests of adjacent fields into one.
    fn compare_each_field(&mut self, load: PayloadLoad, value: &[u8]) {
        let boundaries = Field::boundaries(load.base, self.version).iter();
        let ends = boundaries.filter_map(|at| at.checked_sub(load.offset)).filter(|end| (1..value.len()).contains(end));
        let mut start = 0;
        for end in ends.chain([value.len()]) {
            let part = &value[start..end];
            let field = Field::of_payload(load.base, load.offset + start, part.len(), self.version);
            self.compare(Operand::new(field, part.len()), part.to_vec(), part.to_vec(), false);
            start = end;
        }
    }

    fn range(&mut self, data: Attributes<'_>) -> Option<()> {
        const SOURCE: u16 = 1;
        const OPERATOR: u16 = 2;
        const FIRST: u16 = 3;
        const LAST: u16 = 4;

        let inverted = data.be_u32(OPERATOR)? as c_int == libc::NFT_RANGE_NEQ;
        self.compare(self.load(data.be_u32(SOURCE)?), value(data, FIRST)?, value(data, LAST)?, inverted);
        Some(())
    }

    fn compare(&mut self, mut operand: Operand, first: Vec<u8>, last: Vec<u8>, inverted: bool) {
        if first.len() > operand.len {
            self.steps.push(Step::Test(operand.field));
            return;
        }
        operand.len = first.len();

        if first == last && !inverted && operand.transform == Transform::None {
            if operand.field == Field::EtherType && VLAN_ETHER_TYPES.iter().any(|tag| first == tag.to_be_bytes()) {
                self.steps.push(Step::Test(Field::Vlan));
                return;
            }
            self.learn_version(operand.field, &first);
        }
        self.steps.push(Step::Compare(Comparison { operand, ranges: vec![first..=last], inverted }));
    }

    /// Notes the IP version, if it follows from `field` having this value.
    fn learn_version(&mut self, field: Field, value: &[u8]) {
        for version in [IpVersion::V4, IpVersion::V6] {
            if (field == Field::Family && value == version.family())
                || (field == Field::EtherType && value == version.ether_type())
            {
                self.version = Some(version);
            }
        }
    }

    fn lookup(&mut self, data: Attributes<'_>) -> Option<()> {
        const SET: u16 = 1;
        const SOURCE: u16 = 2;
        const DESTINATION: u16 = 3;
        const FLAGS: u16 = 5;

        let destination = data.be_u32(DESTINATION);
        self.steps.push(Step::Lookup(Lookup {
            set: data.text(SET)?,
            key: self.key(data.be_u32(SOURCE)?),
            inverted: data.be_u32(FLAGS).unwrap_or(0) as c_int & libc::NFT_LOOKUP_F_INV != 0,
            gives_verdict: destination == Some(VERDICT_REGISTER),
        }));
        if let Some(register) = destination.filter(|&register| register != VERDICT_REGISTER) {
            self.store(register, Operand::new(Field::Other, 1));
        }
        Some(())
    }

    fn dynset(&mut self, data: Attributes<'_>) -> Option<()> {
        const SET: u16 = 1;
        const EXPRESSION: u16 = 7;
        const EXPRESSIONS: u16 = 10;

        self.steps.push(Step::Update { set: data.text(SET)? });
        for expression in one_or_many(data, EXPRESSION, EXPRESSIONS) {
            self.decode(Attributes(expression));
        }
        Some(())
    }

    /// Decodes the use of a named object, which the rule either names or looks up in a map.
    fn objref(&mut self, data: Attributes<'_>) -> Option<()> {
        const TYPE: u16 = 1;
        const SOURCE: u16 = 3;
        const SET: u16 = 4;

        let step = match data.text(SET) {
            Some(set) => {
                Step::Lookup(Lookup { set, key: self.key(data.be_u32(SOURCE)?), inverted: false, gives_verdict: false })
            }
            None => Step::Act(object_action(data.be_u32(TYPE)?)),
        };
        self.steps.push(step);
        Some(())
    }
}

/// Returns what a named object of this type does.
pub fn object_action(object_type: u32) -> Action {
    const COUNTER: u32 = 1;
    const QUOTA: u32 = 2;
    const LIMIT: u32 = 4;

    match object_type {
        COUNTER => Action::CountByName,
        QUOTA => Action::Quota,
        LIMIT => Action::Limit,
        _ => Action::Other,
    }
}

/// Returns what an expression does, for those whose name says it all.
fn action(name: &str) -> Option<Action> {
    match name {
        "counter" => Some(Action::Count),
        "log" => Some(Action::Log),
        "dup" => Some(Action::Duplicate),
        "queue" => Some(Action::Queue),
        "limit" => Some(Action::Limit),
        "quota" => Some(Action::Quota),
        "notrack" => Some(Action::Untrack),
        _ => None,
    }
}
