#!/bin/bash
# Runs as root in a guest whose two NICs are joined. Each function in `steps` goes on from where the last left off.
set -eEuo pipefail

SERVER=192.0.2.1:7777
CONFIG=/etc/net64/net64.toml
CLIENTS=20

eventually() {
    local deadline=$((SECONDS + 90))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || "$@"
        sleep 0.2
    done
}
status_is() { net64 status --json | jq -e "$1" >/dev/null; }
property() { systemctl show --value --property "$2" "$1"; }
has_replaced() { status_is ".pid != $1"; }
was_fed_after() { (($(property net64 WatchdogTimestampMonotonic) > $1)); }
metric_is() { curl -fsS http://127.0.0.1:9464/metrics | grep -x "$1" >/dev/null; }
play() { ip netns exec client net64 load "$SERVER" --clients $CLIENTS --rate 100 --duration 2s --linger 5s >/dev/null; }

# The command ends the router. Another must come, and have the same node process with the same sessions.
sessions_outlive() {
    local router node sessions
    router=$(property net64 MainPID) node=$(property net64-node@echo MainPID)
    sessions=$(net64 status --json | jq .sessions.accepted)
    ((sessions >= CLIENTS))
    "$@"
    eventually has_replaced "$router"
    eventually status_is ".nodes | map([.pid, .state, .sessions]) == [[$node, \"serving\", $sessions]]"
    status_is '.backend | startswith("xdp")'
    play
}

it_installs_and_starts_nothing() {
    dpkg --install net64.deb >/dev/null
    [[ $(property net64 ActiveState) == inactive && $(property net64 UnitFileState) == disabled ]]
    man --where net64-router >/dev/null
}

as_packaged_it_serves_loopback() {
    systemctl start net64-node@echo
    eventually curl -fsS 'http://127.0.0.1:9464/ready?nodes=1'
    status_is '.backend == "socket"'
    net64 load 127.0.0.1:7777 --clients 1 --rate 10 --duration 1s --linger 5s >/dev/null
    systemctl stop net64-node@echo net64
}

it_serves_by_xdp_as_soon_as_it_is_ready() {
    ip netns add client
    ip link set eth1 netns client
    ip -netns client address add 192.0.2.2/24 dev eth1
    ip -netns client link set eth1 up
    ip address add 192.0.2.1/24 dev eth0
    ip link set eth0 up
    printf '%s\n' 'iface = "eth0"' 'idle-timeout = "off"' 'pending-timeout = "off"' >>$CONFIG
    systemctl enable --quiet --now net64
    status_is '.backend == "xdp-copy" or .backend == "xdp-zerocopy"'
    systemctl enable --quiet --now net64-node@echo
    eventually status_is '.nodes | length == 1'
    play
    status_is '.packets | .received_by.xdp > 0 and .sent_by.xdp > 0'
}

neither_runs_as_root_and_a_node_cannot_administer() {
    [[ $(ps -o user:20= "$(property net64 MainPID)") == net64 ]]
    [[ $(ps -o user:20= "$(property net64-node@echo MainPID)") == net64-node ]]
    # CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK.
    grep -qx 'CapPrm:.0*7000' "/proc/$(property net64 MainPID)/status"
    grep -qx 'CapPrm:.0*' "/proc/$(property net64-node@echo MainPID)/status"
    if runuser --user net64-node net64 status 2>/dev/null; then false; fi
}

a_reload_applies_a_good_file_and_fails_on_a_bad_one() {
    local router
    router=$(property net64 MainPID)
    echo 'deny = ["198.51.100.0/24"]' >>$CONFIG
    systemctl reload net64
    eventually sh -c 'net64 deny | grep 198.51.100.0/24'
    echo 'no-such-key = 1' >>$CONFIG
    if systemctl reload net64 2>/dev/null; then false; fi
    sed -i /no-such-key/d $CONFIG
    status_is ".pid == $router"
    play
}

xdp_resumes_after_the_link_was_down() {
    ip link set eth0 down
    eventually status_is '.backend == "socket"'
    ip link set eth0 up
    eventually status_is '.backend | startswith("xdp")'
    play
}

the_watchdog_has_left_a_healthy_router_alone() {
    eventually was_fed_after $(($(property net64 ActiveEnterTimestampMonotonic) + 12000000))
    [[ $(property net64 NRestarts) == 0 ]]
}

sessions_outlive_a_restart() { sessions_outlive systemctl restart net64; }

sessions_outlive_a_crash() { sessions_outlive systemctl kill --signal KILL net64; }

sessions_outlive_a_hang() {
    sessions_outlive systemctl kill --signal STOP net64
    journalctl --unit net64 | grep 'Watchdog timeout' >/dev/null
}

sessions_and_settings_outlive_an_upgrade() {
    sessions_outlive sh -c 'dpkg --install net64.deb >/dev/null'
    grep -qx 'iface = "eth0"' $CONFIG
}

a_node_that_crashes_comes_back() {
    local node
    node=$(property net64-node@echo MainPID)
    systemctl kill --signal KILL net64-node@echo
    eventually status_is ".nodes | length == 1 and .[0].pid != $node"
    eventually metric_is 'net64_nodes_left_total 1'
    play
}

a_stop_ends_the_sessions_and_not_the_node() {
    local node
    node=$(property net64-node@echo MainPID)
    systemctl stop net64
    [[ $(property net64 Result) == success && ! -e /run/net64/control.state && $(ip link show eth0) != *xdp* ]]
    systemctl start net64
    eventually status_is ".nodes | map([.pid, .sessions]) == [[$node, 0]]"
}

a_ban_outlives_a_stop() {
    net64 deny 203.0.113.9
    systemctl stop net64
    systemctl start net64
    net64 deny | grep -x 203.0.113.9/32 >/dev/null
}

a_drop_in_lets_a_node_of_ones_own_have_a_low_port() {
    local drop_ins=/run/systemd/system/net64.service.d
    mkdir $drop_ins
    printf '%s\n' '[Service]' {AmbientCapabilities,CapabilityBoundingSet}=CAP_NET_BIND_SERVICE >$drop_ins/port.conf
    echo 'port = [7777, 443]' >>$CONFIG
    cat >/etc/net64/nodes/low.env <<'END'
PORT=443
COMMAND=sh -ec 'touch "$INSTANCE"; exec net64 echo --port "$PORT"'
END
    systemctl daemon-reload
    systemctl restart net64 net64-node@low
    eventually status_is '.nodes | any(.port == 443)'
    SERVER=192.0.2.1:443 play
    [[ -e /var/lib/net64-node/low/low ]]
    rm /etc/net64/nodes/low.env
}

a_purge_leaves_nothing() {
    dpkg --purge net64 >/dev/null
    if pgrep --exact net64; then false; fi
    if find /etc /usr -name '*net64*' | grep .; then false; fi
    [[ ! -e /run/net64 && ! -e /var/lib/net64 ]]
}

steps=(
    it_installs_and_starts_nothing
    as_packaged_it_serves_loopback
    it_serves_by_xdp_as_soon_as_it_is_ready
    neither_runs_as_root_and_a_node_cannot_administer
    a_reload_applies_a_good_file_and_fails_on_a_bad_one
    xdp_resumes_after_the_link_was_down
    the_watchdog_has_left_a_healthy_router_alone
    sessions_outlive_a_restart
    sessions_outlive_a_crash
    sessions_outlive_a_hang
    sessions_and_settings_outlive_an_upgrade
    a_node_that_crashes_comes_back
    a_stop_ends_the_sessions_and_not_the_node
    a_ban_outlives_a_stop
    a_drop_in_lets_a_node_of_ones_own_have_a_low_port
    a_purge_leaves_nothing
)

fail() {
    echo "failed: $BASH_COMMAND, by way of lines ${BASH_LINENO[*]}"
    journalctl --no-pager --lines 30 --unit 'net64*' || true
    net64 status || true
    echo "test result: FAILED. $step"
}
trap fail ERR

echo "Linux $(uname -r), $(systemctl --version | sed -n 1p)"
for step in "${steps[@]}"; do
    "$step"
    echo "test $step ... ok"
done
echo "test result: ok. ${#steps[@]} passed"
