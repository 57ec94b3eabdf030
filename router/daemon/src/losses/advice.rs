//! What the log says of each drop reason.

use net64_abi::drops::DropReason;

/// Returns the likely cause of a drop, and what to do about it.
pub(super) fn advice_on(reason: DropReason) -> &'static str {
    use DropReason::*;

    match reason {
        QueueFull | LoopFull => {
            "the router was behind. Give it cores of its own with `--pin`, or more queues and `--loops`"
        }
        SocketFull => {
            "the router was behind. Give it cores of its own with `--pin`, and see what `net64 doctor` says of \
             buffers"
        }
        Malformed => "the headers made no sense. `net64 capture` shows such packets",
        BadChecksum => {
            "a checksum was wrong. If all of a guest's or a container's packets go this way, leave out `--strict- \
             checksums`"
        }
        BadSource => "the source address was forged, or its session had just ended. Nothing needs doing",
        Denied => "the source is on the deny list. `net64 deny --remove` takes it off",
        Length => "the payload's length is outside `--length`",
        SourceBudget => {
            "one address sent too much outside accepted sessions. If it is no attacker's, raise `--source-budget` \
             or use `net64 allow`"
        }
        TotalBudget => "too much came from outside accepted sessions. If that is no flood, raise `--total-budget`",
        TooLarge => "a datagram may have at most 16,000 bytes. Have its sender split it",
        NoLargeBuffer => {
            "a node had too many unread payloads of over 1,936 bytes. Have it read more often, and build it with \
             the current SDK"
        }
        NoNode => "every node of the port had left or was draining. Start one, or use `net64 drain --undo`",
        NodeStalled => {
            "no node of the port was reading. `net64 status` shows which are stalled; see also `--stall-timeout`"
        }
        BadToken => "the token was missing, expired or used. Register one with `net64 token add`",
        NoCookie => "each new client of a port that asks for cookies loses a datagram so. Nothing needs doing",
        CannotRoam => "a token came from a new address while its session could not move. The client should try again",
        PendingFull => "too many sessions were waiting to be accepted. If that is no flood, raise `--max-pending`",
        SessionsFull => "the session table was full. Raise `--max-sessions`",
        SessionRate => "a client sent faster than `--session-rate`. Raise that if the client is a real one",
        NodeFull => {
            "a node's inbox was full. `net64 top` shows whose. Have it read more often, add nodes, or raise \
             `--node-frames`"
        }
        OverShare => "a node was overloaded, so each client got only its share. Make the node faster, or add nodes",
        Stale => "a node was overloaded, or slower than `--stale-after` allows. Make the node faster, or add nodes",
        NodeLeft => {
            "a node left with packets unread or unsent. To avoid that, use `net64 drain` before you stop a node"
        }
        SessionClosed => "a session closed while its packets were on their way. Nothing needs doing",
        ForeignSession => {
            "a node sent to another node's session. Have it stop sending to a session that it has handed off"
        }
        NotAllowed => {
            "an isolated node wrote to a node that it may not reach. Run both as one user, or see `--trust-user`"
        }
        Allowance => {
            "a node sent a client that it had not accepted over three times what that had sent. Have it accept \
             first"
        }
        VouchBudget => "a port vouched for too many bytes a second. Raise `--vouch-budget`",
        Unreachable => {
            "a node sent first to an address that it could not reach. Check the routes, and `--listen` or `--iface`"
        }
        SendFailed => {
            "the kernel or the device refused to send. Check the firewall, the routes, the link and the path's MTU"
        }
    }
}
