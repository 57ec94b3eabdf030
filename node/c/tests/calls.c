// Makes the calls that the examples do not, rightly and wrongly, against a router on loopback. The end-to-end tests run it.

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <net64.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

// Waits for the next event, which must be of this kind.
static net64_event next(net64_inbox *inbox, uint32_t kind) {
    net64_event event;
    while (!net64_next(inbox, &event)) assert(net64_recv(inbox, -1) >= 0);
    assert(event.kind == kind);
    return event;
}

// Fills the whole buffer with the context's first byte, and claims to have written three bytes.
static size_t fill(void *context, void *buffer, size_t max_len) {
    memset(buffer, *(char *)context, max_len);
    return 3;
}

// Returns an ordinary UDP socket on loopback, and writes its address.
static int client(struct sockaddr_in *address) {
    socklen_t len = sizeof *address;
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    assert(bind(fd, (struct sockaddr *)address, len) == 0);
    assert(getsockname(fd, (struct sockaddr *)address, &len) == 0);
    return fd;
}

// Receives a datagram on an ordinary socket, and returns its TOS.
static int recv_tos(int fd) {
    char payload[16];
    union {
        struct cmsghdr header;
        char bytes[64];
    } control;
    struct iovec part = {payload, sizeof payload};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    assert(setsockopt(fd, IPPROTO_IP, IP_RECVTOS, &(int){1}, sizeof(int)) == 0);
    assert(recvmsg(fd, &message, 0) >= 0);
    return *CMSG_DATA(&control.header);
}

// Has an ordinary socket send one byte with this TOS to a port on loopback, and returns the address that it sent to.
static struct sockaddr_in send_marked(int fd, int port, int tos) {
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    assert(setsockopt(fd, IPPROTO_IP, IP_TOS, &tos, sizeof tos) == 0);
    assert(sendto(fd, "a", 1, 0, (struct sockaddr *)&server, sizeof server) == 1);
    return server;
}

static void assert_info(const net64_packet_info *info, struct sockaddr_in local, int tos) {
    assert(info->tos == tos);
    assert(info->local_len == sizeof local);
    assert(memcmp(&info->local, &local, sizeof local) == 0);
}

static void refuses_bad_arguments(void) {
    net64_inbox *inbox;
    net64_outbox *out;
    assert(net64_attach(NULL, &inbox, &out) == NET64_E_INVALID);
    assert(!inbox);
    assert(!out);
    assert(strstr(net64_last_error(), "null"));
    assert(net64_attach(&(net64_options){.wait = 9}, &inbox, &out) == NET64_E_INVALID);
    assert(net64_attach(&(net64_options){.reserved = {1}}, &inbox, &out) == NET64_E_INVALID);
    assert(net64_attach(&(net64_options){.control = "/dev/null/none", .timeout_ms = 1}, &inbox, &out) == NET64_E_SYSTEM);
    assert(!net64_socket_open(&(net64_options){.port = 1}));
    assert(errno == ECONNREFUSED);
    assert(strstr(net64_last_error(), "--port"));
    const char *long_name = "a name that has more than the sixty bytes which the router can keep";
    assert(net64_attach(&(net64_options){.name = long_name}, &inbox, &out) == NET64_E_INVALID);
    assert(net64_recv(NULL, 0) == NET64_E_INVALID);
    assert(!net64_next(NULL, NULL));
    assert(net64_flush(NULL) == NET64_E_INVALID);
    assert(net64_recvfrom(NULL, NULL, 0, NULL, NULL) == -1);
    assert(errno == EINVAL);
    assert(net64_id(NULL) == 0);
    net64_inbox_free(NULL);
    net64_outbox_free(NULL);
    net64_socket_free(NULL);
}

static void serves_events(void) {
    net64_inbox *inbox, *other_inbox;
    net64_outbox *out, *other;
    assert(net64_attach(&(net64_options){.pool = true, .name = "one"}, &inbox, &out) == 0);
    assert(net64_attach(&(net64_options){.pool = true, .name = "\xff"}, &other_inbox, &other) == 0);
    struct pollfd readable = {.fd = net64_inbox_descriptor(inbox), .events = POLLIN};
    assert(net64_recv(inbox, 0) == 0);
    assert(net64_recv(inbox, 1) == 0);

    struct sockaddr_in address;
    socklen_t len = sizeof address;
    char buffer[16];
    int fd = client(&address);
    assert(net64_send_first(out, (struct sockaddr *)&address, 4, "", 0) == NET64_E_INVALID);
    assert(net64_send_first(out, (struct sockaddr *)&address, len, NULL, 0) == 0);
    assert(net64_flush(out) == 0);
    assert(poll(&readable, 1, -1) == 1);
    net64_event event = next(inbox, NET64_CONNECTED);
    assert(event.peer_len == len);
    assert(memcmp(&event.peer, &address, len) == 0);
    assert(recvfrom(fd, buffer, sizeof buffer, 0, (struct sockaddr *)&address, &len) == 0);
    assert(ntohs(address.sin_port) == net64_inbox_port(inbox));
    assert(sendto(fd, "hi", 2, 0, (struct sockaddr *)&address, len) == 2);
    event = next(inbox, NET64_PACKET);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    assert(event.len == 2);
    assert(memcmp(event.data, "hi", 2) == 0);
    assert((uint64_t)now.tv_sec - event.arrived_ns / 1000000000 < 60);

    assert(net64_send(out, 0, "", 0) == NET64_E_CLOSED);
    assert(net64_send(out, event.session, NULL, 1) == NET64_E_INVALID);
    assert(net64_send(out, event.session, "", (size_t)-1) == NET64_E_INVALID);
    assert(net64_send_with(out, event.session, (size_t)net64_max_payload(out) + 1, fill, "x") == NET64_E_TOO_LARGE);
    assert(net64_send_with(out, event.session, 2, fill, "x") == NET64_E_TOO_LARGE);
    assert(net64_send_with(out, event.session, 10, fill, "x") == 0);
    assert(net64_send_vouched(out, event.session, "y", 1) == 0);
    assert(net64_hand_off(out, event.session, "", 0) == NET64_E_HAND_OFF);
    assert(net64_close(out, event.session) == 0);
    assert(net64_flush(out) == 0);
    assert(recv(fd, buffer, sizeof buffer, 0) == 3);
    assert(memcmp(buffer, "xxx", 3) == 0);
    assert(recv(fd, buffer, sizeof buffer, 0) == 1);

    uint64_t other_id = net64_id(other);
    assert(net64_find(other, "one") == net64_id(out));
    assert(net64_find(out, "two") == 0);
    assert(net64_claim_key(out, "\xff") == NET64_E_INVALID);
    assert(net64_watch_node(out, 5) == NET64_E_NO_SUCH_NODE);
    assert(net64_send_message(other, net64_id(out), "bye", 3) == 0);
    assert(net64_send_message(out, other_id, "", 0) == 0);
    net64_inbox_free(other_inbox);
    net64_outbox_free(other);
    event = next(inbox, NET64_MESSAGE);
    assert(event.node == other_id);
    assert(event.len == 3);
    event = next(inbox, NET64_NODE_LEFT);
    assert(event.node == other_id);
    assert(event.unread == 1);
    net64_inbox_free(inbox);
    net64_outbox_free(out);
}

static void serves_as_a_socket(void) {
    net64_socket *sock = net64_socket_open(&(net64_options){0});
    struct sockaddr_in address, server;
    socklen_t len = sizeof address, short_len = 4;
    char buffer[16];
    int fd = client(&address);
    assert(net64_socket_set_flags(sock, 8) == -1);
    assert(net64_socket_set_flags(sock, NET64_MANUAL_ACCEPT | NET64_BUFFERED) == 0);
    assert(net64_socket_set_read_timeout(sock, 1) == 0);
    assert(net64_recvfrom(sock, buffer, 1, NULL, NULL) == -1);
    assert(errno == EAGAIN);
    assert(net64_sendto(sock, "a", 1, (struct sockaddr *)&address, len) == -1);
    assert(errno == ENOTCONN);
    assert(net64_socket_send_first(sock, "a", 1, (struct sockaddr *)&address, len) == 1);
    assert(net64_socket_flush(sock) == 0);
    assert(recvfrom(fd, buffer, sizeof buffer, 0, (struct sockaddr *)&server, &len) == 1);
    assert(sendto(fd, "long", 4, 0, (struct sockaddr *)&server, len) == 4);
    assert(net64_socket_set_read_timeout(sock, 0) == 0);
    memset(&server, 0, sizeof server);
    assert(net64_recvfrom(sock, buffer, 2, (struct sockaddr *)&server, &short_len) == 2);
    assert(short_len == len);
    assert(server.sin_port == address.sin_port);
    assert(server.sin_addr.s_addr == 0);
    assert(net64_socket_admit(sock, (struct sockaddr *)&address, len) == 0);
    assert(net64_socket_accept(sock, (struct sockaddr *)&address, len) == 0);
    assert(net64_socket_close(sock, (struct sockaddr *)&address, len) == 0);
    assert(net64_socket_accept(sock, (struct sockaddr *)&address, len) == -1);
    assert(errno == ENOTCONN);
    net64_socket_free(sock);
}

static void reads_and_sets_the_tos_with_events(void) {
    net64_inbox *inbox;
    net64_outbox *out;
    net64_packet_info info;
    struct sockaddr_in address;
    int fd = client(&address);
    assert(net64_attach(&(net64_options){0}, &inbox, &out) == 0);
    assert(net64_event_info(inbox, &info) == NET64_E_INVALID);

    struct sockaddr_in server = send_marked(fd, net64_inbox_port(inbox), 0x29);
    next(inbox, NET64_OPENED);
    net64_event event = next(inbox, NET64_PACKET);
    assert(net64_event_info(inbox, NULL) == NET64_E_INVALID);
    assert(net64_event_info(inbox, &info) == 0);
    assert_info(&info, server, 0x29);
    uint64_t session = event.session;
    assert(!net64_next(inbox, &event));
    assert(net64_event_info(inbox, &info) == NET64_E_INVALID);

    assert(net64_set_tos(out, 0x20) == 0);
    assert(net64_set_tos(out, 256) == NET64_E_INVALID);
    assert(net64_set_dont_fragment(out, true) == 0);
    assert(net64_send_tos(out, session, "b", 1, -1) == NET64_E_INVALID);
    assert(net64_send_tos(out, session, "b", 1, 0xba) == 0);
    assert(net64_send(out, session, "c", 1) == 0);
    assert(net64_flush(out) == 0);
    assert(recv_tos(fd) == 0xba);
    assert(recv_tos(fd) == 0x20);

    struct sockaddr *local = (struct sockaddr *)&info.local, *peer = (struct sockaddr *)&address;
    assert(net64_send_first_from(out, NULL, info.local_len, peer, sizeof address, "d", 1) == NET64_E_INVALID);
    assert(net64_send_first_from(out, local, info.local_len, peer, sizeof address, "d", 1) == 0);
    assert(net64_flush(out) == 0);
    assert(recv_tos(fd) == 0x20);
    net64_inbox_free(inbox);
    net64_outbox_free(out);
}

static void reads_and_sets_the_tos_as_a_socket(void) {
    net64_socket *sock = net64_socket_open(&(net64_options){0});
    net64_packet_info info;
    struct sockaddr_in address;
    socklen_t len = sizeof address;
    char buffer[16];
    int fd = client(&address);

    struct sockaddr_in server = send_marked(fd, net64_socket_port(sock), 0x29);
    assert(net64_recvfrom_info(sock, buffer, sizeof buffer, NULL, NULL, NULL) == -1);
    assert(net64_recvfrom_info(sock, buffer, sizeof buffer, (struct sockaddr *)&address, &len, &info) == 1);
    assert_info(&info, server, 0x29);

    assert(net64_socket_set_tos(sock, 0x20) == 0);
    assert(net64_socket_set_tos(sock, 256) == -1);
    assert(errno == EINVAL);
    assert(net64_socket_set_dont_fragment(sock, true) == 0);
    assert(net64_sendto_tos(sock, "b", 1, (struct sockaddr *)&address, len, 0xba) == 1);
    assert(net64_sendto(sock, "c", 1, (struct sockaddr *)&address, len) == 1);
    assert(recv_tos(fd) == 0xba);
    assert(recv_tos(fd) == 0x20);

    // The router sends nothing from a port to that very port.
    assert(net64_socket_take_error(sock) == 0);
    assert(net64_socket_set_read_timeout(sock, 1000) == 0);
    assert(net64_sendto(sock, "d", 1, (struct sockaddr *)&server, len) == 1);
    while (net64_socket_take_error(sock) == 0) assert(net64_recvfrom(sock, buffer, 1, NULL, NULL) == -1);
    assert(errno == ENETUNREACH);
    net64_losses losses;
    do assert(net64_socket_losses(sock, &losses) == 0);
    while (losses.sent == 0);
    assert(losses.sent == 1 && losses.received == 0 && losses.refused == 0);
    net64_socket_free(sock);
}

// A draining node is given nobody, though it is the first in its pool.
static void attaches_draining(void) {
    net64_inbox *idle_inbox, *inbox;
    net64_outbox *idle, *out;
    assert(net64_attach(&(net64_options){.pool = true, .draining = true, .rejoin_timeout_ms = 1}, &idle_inbox, &idle) == 0);
    assert(net64_attach(&(net64_options){.pool = true}, &inbox, &out) == 0);
    for (int n = 0; n < 8; n++) {
        struct sockaddr_in address;
        int fd = client(&address);
        address.sin_port = htons((uint16_t)net64_inbox_port(inbox));
        assert(sendto(fd, "hi", 2, 0, (struct sockaddr *)&address, sizeof address) == 2);
        next(inbox, NET64_OPENED);
        next(inbox, NET64_PACKET);
    }
    assert(net64_recv(idle_inbox, 0) == 0);
    net64_inbox_free(idle_inbox);
    net64_outbox_free(idle);
    net64_inbox_free(inbox);
    net64_outbox_free(out);
}

// Each frame of this game receives, and then reads no more than three events.
static void keeps_the_events_that_a_frame_leaves_unread(void) {
    net64_inbox *inbox;
    net64_outbox *out;
    assert(net64_attach(&(net64_options){.keep_while_sending = true}, &inbox, &out) == 0);
    for (char number = 0; number < 20; number++) {
        struct sockaddr_in address;
        int fd = client(&address);
        address.sin_port = htons((uint16_t)net64_inbox_port(inbox));
        assert(sendto(fd, &number, 1, 0, (struct sockaddr *)&address, sizeof address) == 1);
    }

    net64_event event;
    for (int seen = 0, frame = 0; seen < 40; frame++) {
        assert(net64_recv(inbox, -1) >= 0);
        for (int budget = frame % 4; budget > 0 && net64_next(inbox, &event); budget--, seen++) {
            assert(event.kind == (seen % 2 ? NET64_PACKET : NET64_OPENED));
            assert(event.kind == NET64_OPENED || *(const char *)event.data == seen / 2);
            assert(net64_admit(out, event.session) == 0);
        }
    }
    net64_losses losses;
    assert(net64_get_losses(out, NULL) == NET64_E_INVALID);
    assert(net64_get_losses(out, &losses) == 0);
    assert(losses.received == 0);
    net64_inbox_free(inbox);
    net64_outbox_free(out);
}

int main(void) {
    refuses_bad_arguments();
    serves_events();
    serves_as_a_socket();
    reads_and_sets_the_tos_with_events();
    reads_and_sets_the_tos_as_a_socket();
    attaches_draining();
    keeps_the_events_that_a_frame_leaves_unread();
    puts(net64_version());
}
