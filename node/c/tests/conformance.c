// What a C node can rely on wherever it runs: `conformance PORT OTHER_PORT`. It is its own client, on 127.0.0.1.
// With a third argument it expects a router, and moves a room to a second node.

#include <errno.h>
#include <net64.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define poll WSAPoll
typedef SOCKET descriptor;
#else
#include <netinet/in.h>
#include <poll.h>
typedef int descriptor;
#endif

#define CHECK(holds) ((holds) ? (void)0 : fail(#holds, __LINE__))

static void fail(const char *what, int line) {
    printf("line %d: %s (%s)\n", line, what, net64_last_error());
    exit(1);
}

typedef struct {
    net64_inbox *inbox;
    net64_outbox *out;
    net64_rooms *rooms;
} node;

static struct sockaddr_in loopback(uint16_t port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return address;
}

static descriptor client_of(uint16_t port) {
    struct sockaddr_in server = loopback(port);
    descriptor client = socket(AF_INET, SOCK_DGRAM, 0);
    CHECK(connect(client, (struct sockaddr *)&server, sizeof server) == 0);
    return client;
}

static bool becomes_readable(descriptor source) {
    struct pollfd wanted = {.fd = source, .events = POLLIN};
    return poll(&wanted, 1, 30000) == 1;
}

static int receive(descriptor client, char *buffer) {
    CHECK(becomes_readable(client));
    return (int)recv(client, buffer, 100, 0);
}

// Skips events until one of this kind comes. Its data is valid until the next call.
static net64_event expect(node *self, uint32_t kind) {
    net64_event event;
    for (int waits = 0; waits < 100; waits++) {
        while (net64_next(self->inbox, &event)) {
            if (event.kind == kind) return event;
        }
        net64_flush(self->out);
        CHECK(net64_recv(self->inbox, 300000) >= 0);
    }
    fail("an event comes", (int)kind);
    return event;
}

static void check_events(uint16_t port, uint16_t other_port) {
    node self = {0};
    net64_options options = {.port = port, .other_ports = {other_port}, .cookies = true, .name = "events"};
    CHECK(net64_attach(&options, &self.inbox, &self.out) == 0);
    CHECK(net64_is_attached(self.inbox) == 1);

    char buffer[100];
    descriptor client = client_of(port);
    send(client, "a first datagram", 16, 0);
    CHECK(receive(client, buffer) == 16 && net64_answer_challenge(buffer, 15) == 0);
    CHECK(net64_answer_challenge(buffer, 16) == 1);
    send(client, buffer, 16, 0);
    uint64_t session = expect(&self, NET64_OPENED).session;
    CHECK(net64_accept(self.out, session) == 0 && net64_set_context(self.inbox, session, buffer) == 0);
    send(client, "ping", 4, 0);
    net64_event packet = expect(&self, NET64_PACKET);
    CHECK(packet.context == buffer && packet.len == 4 && memcmp(packet.data, "ping", 4) == 0);
    CHECK(net64_broadcast(self.out, &session, 1, "pong", 4) == 1 && net64_flush(self.out) == 0);
    CHECK(receive(client, buffer) == 4 && memcmp(buffer, "pong", 4) == 0);

    descriptor master = client_of(other_port);
    struct sockaddr_in address;
    socklen_t len = sizeof address;
    getsockname(master, (struct sockaddr *)&address, &len);
    CHECK(net64_send_first_from_port(self.out, other_port, (struct sockaddr *)&address, len, "beat", 4) == 0);
    CHECK(expect(&self, NET64_CONNECTED).context == NULL && receive(master, buffer) == 4);
    send(master, "listed", 6, 0);
    expect(&self, NET64_PACKET);
    net64_packet_info info;
    CHECK(net64_event_info(self.inbox, &info) == 0);
    memcpy(&address, &info.local, sizeof address);
    CHECK(ntohs(address.sin_port) == other_port);

    CHECK(net64_set_tos(self.out, 32) == 0 && net64_get_tos(self.out) == 32 && net64_get_dont_fragment(self.out) == 0);
    CHECK(net64_pool_has_tokens(self.out) == 0 && net64_set_ready(self.out, true) == 0);
    CHECK(net64_send_message_to(self.out, "nobody", "", 0, NULL) == NET64_E_NO_SUCH_NODE);
    CHECK(net64_claim_key(self.out, "key") == 0 && expect(&self, NET64_OWNER).node == net64_id(self.out));
    CHECK(net64_set_draining(self.out, true) == 0);
    expect(&self, NET64_DRAINING);

    net64_node_info listed;
    CHECK(net64_nodes(self.out, NULL, 0) == 1 && net64_nodes(self.out, NULL, 1) == NET64_E_INVALID);
    CHECK(net64_nodes(self.out, &listed, 1) == 1 && listed.id == net64_id(self.out) && listed.port == port);
    CHECK(strcmp(listed.name, "events") == 0 && listed.state == NET64_STATE_DRAINING);
    net64_inbox_free(self.inbox);
    net64_outbox_free(self.out);
}

static void check_socket(void) {
    net64_socket *first = net64_socket_open(&(net64_options){0});
    CHECK(first != NULL);
    net64_socket *second = net64_socket_clone(first);
    net64_socket_free(first);
    struct sockaddr_in6 own;
    socklen_t len = sizeof own;
    CHECK(net64_getsockname(second, (struct sockaddr *)&own, &len) == 0);
    CHECK(ntohs(own.sin6_port) == net64_socket_port(second));

    char buffer[100];
    struct sockaddr_storage peer;
    len = sizeof peer;
    CHECK(net64_socket_set_flags(second, NET64_NONBLOCK) == 0);
    descriptor readiness = (descriptor)net64_socket_descriptor(second);
    CHECK(net64_peekfrom(second, buffer, 100, NULL, NULL) == -1 && errno == EAGAIN);
    descriptor client = client_of(ntohs(own.sin6_port));
    send(client, "hello", 5, 0);
    while (net64_peekfrom(second, buffer, 100, NULL, NULL) != 5) CHECK(becomes_readable(readiness));
    CHECK(net64_recvfrom(second, buffer, 100, (struct sockaddr *)&peer, &len) == 5);
    CHECK(net64_sendto(second, buffer, 5, (struct sockaddr *)&peer, len) == 5);
    CHECK(receive(client, buffer) == 5 && memcmp(buffer, "hello", 5) == 0);
    CHECK(net64_socket_get_tos(second) == 0 && net64_socket_get_dont_fragment(second) == 0);
    net64_socket_free(second);
}

// A room counts the packets of its players, and the bytes of their greetings.
static int open_rooms;

static void *open_room(void *context, const char *name, const void *state, size_t len) {
    CHECK(context == &open_rooms && strcmp(name, "hall") == 0 && len == (state ? sizeof(int) : 0));
    int *count = calloc(1, sizeof *count);
    if (state) memcpy(count, state, len);
    open_rooms++;
    return count;
}

static void enter(void *room, uint64_t session, const void *greeting, size_t len) {
    CHECK(session != 0 && memcmp(greeting, "ann", len) == 0);
    *(int *)room += (int)len;
}

static void count_packet(void *room, uint64_t session, const void *payload, size_t len) {
    CHECK(session != 0 && len == 4 && memcmp(payload, "step", 4) == 0);
    ++*(int *)room;
}

static void leave(void *room, uint64_t session) { CHECK(room != NULL && session != 0); }

static const void *save(void *room, size_t *len) {
    *len = sizeof(int);
    return room;
}

static void close_room(void *room) {
    free(room);
    open_rooms--;
}

static void note_count(void *seen, void *room, const uint64_t *members, size_t count) {
    CHECK(count == 1 && members[0] != 0);
    *(int *)seen = *(int *)room;
}

static void note_owner(void *owner, const char *name, uint64_t id) {
    CHECK(strcmp(name, "hall") == 0);
    *(uint64_t *)owner = id;
}

static node start_rooms(uint16_t port) {
    node self;
    net64_room_calls calls = {.context = &open_rooms, .open = open_room, .enter = enter, .leave = leave, .save = save};
    CHECK(net64_attach(&(net64_options){.port = port, .takeover = true}, &self.inbox, &self.out) == 0);
    CHECK(net64_rooms_new(self.out, &calls, &self.rooms) == NET64_E_INVALID);
    calls.receive = count_packet;
    calls.close = close_room;
    CHECK(net64_rooms_new(self.out, &calls, &self.rooms) == 0);
    return self;
}

// Runs the nodes at 200 ticks a second, until the last one's room has this count.
static void run_until(node *nodes, int node_count, int wanted) {
    net64_ticks *ticks = net64_ticks_new(200);
    uint64_t tick = 0;
    for (int seen = -1; seen != wanted;) {
        CHECK(tick < 30 * 200 && net64_ticks_timeout(ticks) <= 5000);
        bool is_due = net64_ticks_take(ticks, &tick);
        for (node *self = nodes; self < nodes + node_count; self++) {
            net64_event event;
            CHECK(net64_recv(self->inbox, net64_ticks_timeout(ticks)) >= 0);
            while (net64_next(self->inbox, &event)) {
                if (net64_rooms_handle(self->rooms, self->inbox, self->out) || event.kind != NET64_PACKET) continue;
                if (event.len == 4) {
                    CHECK(net64_rooms_deliver(self->rooms, self->out, event.session, event.data, event.len) == 0);
                } else {
                    CHECK(net64_room_of(self->rooms, event.session) == NULL);
                    CHECK(net64_rooms_join(self->rooms, self->out, event.session, "hall", event.data, event.len) == 0);
                }
            }
            if (is_due) CHECK(net64_rooms_tick(self->rooms, self->out) == 0);
            net64_flush(self->out);
        }
        CHECK(net64_rooms_each(nodes[node_count - 1].rooms, note_count, &seen) == 0);
    }
    net64_ticks_free(ticks);
}

static void check_rooms(uint16_t port, bool has_router) {
    node nodes[2] = {start_rooms(port)};
    descriptor client = client_of(port);
    send(client, "ann", 3, 0);
    run_until(nodes, 1, 3);
    uint64_t owner = 0;
    CHECK(net64_rooms_directory(nodes[0].rooms, note_owner, &owner) == 0 && owner == net64_id(nodes[0].out));
    CHECK(net64_rooms_is_empty(nodes[0].rooms) == 0);

    if (has_router) nodes[1] = start_rooms(port);
    send(client, "step", 4, 0);
    run_until(nodes, has_router ? 2 : 1, 4);
    CHECK(open_rooms == 1);
    net64_rooms_free(nodes[has_router].rooms);
    CHECK(open_rooms == 0);
}

int main(int count, char **arguments) {
    CHECK(count >= 3);
#ifdef _WIN32
    WSADATA winsock;
    CHECK(WSAStartup(MAKEWORD(2, 2), &winsock) == 0);
#endif
    uint16_t port = (uint16_t)atoi(arguments[1]);
    check_events(port, (uint16_t)atoi(arguments[2]));
    check_socket();
    check_rooms(port, count > 3);
    puts("passed");
    return 0;
}
