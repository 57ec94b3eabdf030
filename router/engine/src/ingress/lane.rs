//! All that a receive loop has of one node, as it travels to and from the control thread.

use super::command_reader::CommandReader;
use super::messages::{Mailbox, Receipts};
use super::nodes::{InboxParts, Node};
use crate::lane_config::LaneConfig;
use crate::layout::Layout;

/// A receive loop's end of one lane: the node's inbox, its ring of commands and its messages.
///
/// The control thread allocates it and frees it, so that the loop does neither.
pub struct IngressLane {
    pub(super) node: Node,
    pub(super) commands: CommandReader,
    pub(super) mailbox: Mailbox,
}

impl IngressLane {
    pub(crate) fn new(
        layout: &Layout,
        config: &LaneConfig,
        inbox: InboxParts,
        commands: CommandReader,
        receipts: Receipts,
    ) -> Self {
        Self { node: Node::new(layout, config, inbox), commands, mailbox: Mailbox::new(layout, receipts) }
    }
}
