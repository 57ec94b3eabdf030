//! Requests to the kernel over rtnetlink.
