//! Sets and maps, and their elements.

use std::ops::RangeInclusive;

use super::{Step, Verdict};

/// A set or a map. A list in braces within a rule is one too, with a name that the kernel chose.
#[derive(Clone, Debug)]
pub struct Set {
    /// The set's name.
    pub name: String,
    /// The length of each key. Each part of a concatenation is padded to four bytes.
    pub key_bytes: usize,
    /// Whether an element can stand for a range of keys.
    pub has_intervals: bool,
    /// Whether elements can expire, which the kernel does not announce.
    pub has_timeouts: bool,
    /// What each element does to the packets that match it, such as counting or limiting them.
    pub element_steps: Vec<Step>,
}

/// An element of a set or a map.
#[derive(Clone, Debug)]
pub struct Element {
    /// The key. The catch-all element has none.
    pub key: Option<Vec<u8>>,
    /// The inclusive end of the element's range, in a set whose keys are concatenations.
    pub last_key: Option<Vec<u8>>,
    /// Whether the key is the first one past an interval. Other sets of intervals keep each as two elements.
    pub ends_interval: bool,
    /// What a verdict map does with a packet that has this key.
    pub verdict: Option<Verdict>,
}

/// A range of keys that is in a set, as `nft` shows it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The keys. In a concatenation, each part lies between the same parts of the two bounds.
    pub keys: RangeInclusive<Vec<u8>>,
    /// What a verdict map does with a packet that has one of these keys.
    pub verdict: Option<Verdict>,
}

/// Joins the starts and ends of intervals among some elements of one set. The last interval may lack its end, and then
/// reaches the greatest key. Returns `None` if any other start or end is alone, or there is a catch-all element.
pub fn entries(mut elements: Vec<Element>, has_intervals: bool) -> Option<Vec<Entry>> {
    // Where two intervals touch, the end of one must come before the start of the other.
    elements.sort_by(|a, b| a.key.cmp(&b.key).then(b.ends_interval.cmp(&a.ends_interval)));

    let mut entries = Vec::new();
    let mut elements = elements.into_iter();
    while let Some(element) = elements.next() {
        let first = element.key?;
        if element.ends_interval {
            // nft marks the gap before a set's first interval with an end at zero.
            if first.iter().all(|&byte| byte == 0) {
                continue;
            }
            return None;
        }
        let last = match element.last_key {
            Some(last) => last,
            None if has_intervals => match elements.next() {
                Some(end) if end.ends_interval => predecessor(end.key?),
                Some(_) => return None,
                None => vec![0xff; first.len()],
            },
            None => first.clone(),
        };
        entries.push(Entry { keys: first..=last, verdict: element.verdict });
    }
    Some(entries)
}

/// Subtracts one from a big-endian number.
fn predecessor(mut key: Vec<u8>) -> Vec<u8> {
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}
