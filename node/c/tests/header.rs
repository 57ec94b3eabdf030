//! The files that C builds use are those of this version.

use std::fs;

use net64::{net64_event, net64_losses, net64_node_info, net64_options, net64_packet_info, net64_room_calls};
use net64_surface::layout;

const FOLDER: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_what_the_source_generates() {
    let config = cbindgen::Config::from_file(format!("{FOLDER}/cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(format!("{FOLDER}/src/lib.rs")).generate().unwrap();
    let mut generated = Vec::new();
    bindings.write(&mut generated);

    let path = format!("{FOLDER}/include/net64.h");
    if std::env::var_os(net64_surface::BLESS).is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read(&path).unwrap() == generated, "run `NET64_BLESS=1 cargo test -p net64-c`, and review {path}");
}

#[test]
fn the_pkg_config_file_has_this_version() {
    assert!(include_str!("../net64.pc").contains(concat!("\nVersion: ", env!("CARGO_PKG_VERSION"), "\n")));
}

#[test]
fn what_a_compiled_program_relies_on_is_as_in_its_snapshot() {
    let statements = net64_surface::statements(include_str!("../include/net64.h"));
    let is_promise = |it: &String| it.starts_with("#define") || (it.ends_with(");") && it.contains("net64_"));
    let lines = [
        statements.into_iter().filter(is_promise).collect(),
        layout!(net64_options: port, pool, unlisted, draining, wait, timeout_ms, rejoin_timeout_ms, max_batch, name, control, keep_while_sending, takeover, cookies, standalone, watch_nodes, pin, core, other_ports; spare reserved),
        layout!(net64_event: kind, reason, session, node, data, len, arrived_ns, unread, fence, context, peer_len, peer; spare reserved),
        layout!(net64_packet_info: tos, local_len, local, arrived_ns; spare reserved),
        layout!(net64_node_info: id, sessions, port, state, name; spare reserved),
        layout!(net64_room_calls: context, open, enter, receive, leave, save, can_move, close; spare reserved),
        vec![format!("net64_node_info has {} bytes", size_of::<net64_node_info>())],
        vec![format!("net64_room_calls has {} bytes", size_of::<net64_room_calls>())],
        layout!(net64_losses: received, sent, refused, port, router; spare reserved),
        vec![format!("net64_losses has {} bytes", size_of::<net64_losses>())],
        vec![format!("net64_packet_info has {} bytes", size_of::<net64_packet_info>())],
        vec![format!("net64_options has {} bytes", size_of::<net64_options>())],
        vec![format!("net64_event has {} bytes", size_of::<net64_event>())],
    ];
    net64_surface::compare("c", lines.concat()).unwrap();
}
