//! Matching replies to captured payloads, which carry no sequence number of ours and often repeat.

use std::collections::HashMap;

use super::script::Script;
use crate::load::receiver::{Judge, Verdict};

pub struct Echoes<'a> {
    script: &'a Script<'a>,
    /// For each client and each payload that it has sent: the datagrams still without an echo, oldest first.
    unanswered: Vec<HashMap<&'a [u8], Vec<usize>>>,
    /// How many datagrams have been entered there.
    entered: usize,
}

impl<'a> Echoes<'a> {
    pub fn new(script: &'a Script<'a>) -> Self {
        let flows = script.datagrams.iter().map(|datagram| datagram.flow as usize + 1).max().unwrap_or(0);
        Self { script, unanswered: vec![HashMap::new(); flows], entered: 0 }
    }
}

impl Judge for Echoes<'_> {
    fn judge(&mut self, client: usize, reply: &[u8], next_sequence: u64) -> Verdict {
        while self.entered < next_sequence as usize {
            let datagram = &self.script.datagrams[self.entered];
            self.unanswered[datagram.flow as usize].entry(&datagram.payload).or_default().push(self.entered);
            self.entered += 1;
        }
        // The newest, or one lost keep-alive would make every later one look late.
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
        let mut echoes = Echoes::new(&script);
        let intact = |second| Verdict::Intact { due: Duration::from_secs(second) };
        let mut judge = |reply: &str| echoes.judge(0, reply.as_bytes(), 3);
        assert_eq!(["ping"; 3].map(&mut judge), [intact(1), intact(0), Verdict::Duplicate]);
        assert_eq!(["other", "later", "pin", ""].map(judge), [const { Verdict::Invalid }; 4]);
    }
}
