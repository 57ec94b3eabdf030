//! Matching replies to captured payloads, which carry no sequence number of ours and often repeat.

use std::collections::HashMap;

use super::script::{Script, flow_count};
use crate::load::receiver::{ReplyChecker, Verdict};

/// Checks replies against the payloads of a [`Script`].
pub struct EchoChecker<'a> {
    script: &'a Script<'a>,
    /// The datagrams that are still without an echo, oldest first, for each client and each payload that it has sent.
    unanswered: Vec<HashMap<&'a [u8], Vec<usize>>>,
    /// How many of the script's datagrams have been entered in `unanswered`.
    entered: usize,
}

impl<'a> EchoChecker<'a> {
    pub fn new(script: &'a Script<'a>) -> Self {
        Self { script, unanswered: vec![HashMap::new(); flow_count(script.datagrams)], entered: 0 }
    }
}

impl ReplyChecker for EchoChecker<'_> {
    fn check(&mut self, client: usize, reply: &[u8], next_sequence: u64) -> Verdict {
        while self.entered < next_sequence as usize {
            let datagram = &self.script.datagrams[self.entered];
            self.unanswered[datagram.flow as usize].entry(&datagram.payload).or_default().push(self.entered);
            self.entered += 1;
        }

        // A reply answers the newest datagram with its payload, or one lost keep-alive would make every later one look
        // late.
        match self.unanswered[client].get_mut(reply).map(Vec::pop) {
            Some(Some(sequence)) => Verdict::Intact { due: self.script.times[sequence] },
            Some(None) => Verdict::Duplicate,
            None => Verdict::Invalid,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::load::capture::Datagram;

    #[test]
    fn a_payload_counts_as_often_as_that_client_has_sent_it() {
        let datagrams = [(0, "ping"), (0, "ping"), (1, "other"), (0, "later")].map(|(flow, text)| Datagram {
            time: Duration::ZERO,
            flow,
            payload: text.as_bytes().into(),
        });
        let script = Script::new(&datagrams, Some(1));
        let mut checker = EchoChecker::new(&script);
        let intact = |second| Verdict::Intact { due: Duration::from_secs(second) };
        let mut check = |reply: &str| checker.check(0, reply.as_bytes(), 3);
        assert_eq!(["ping"; 3].map(&mut check), [intact(1), intact(0), Verdict::Duplicate]);
        assert_eq!(["other", "later", "pin", ""].map(check), [const { Verdict::Invalid }; 4]);
    }
}
