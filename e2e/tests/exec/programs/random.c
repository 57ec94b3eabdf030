// Makes a seeded sequence of socket calls, and prints what each gives. The argument is the seed.
//
// What it prints must not depend on whether it runs under `net64 exec`.

#include "kit.h"

enum { STEPS = 1200, SERVERS = 3, CLIENTS = 6, SETS = 2, MOST_DUPLICATES = 3, MARKER_PORT = PORT + 3 };

// A pair of sockets for IPv4 and IPv6 on one port, and a dual-stack one on the next. Two clients send to each.
static int servers[SERVERS], clients[CLIENTS];
static Address peers[CLIENTS];
static int connected_to[SERVERS] = {-1, -1, -1};
static int duplicates_made[SERVERS];
// How many datagrams each server may have unread. The kernel's buffer must never be full.
static int unread[SERVERS];
// The second set may be put in the first.
static int sets[SETS], pipe_ends[2], marker_server, marker_client;
static unsigned char payload[4000];
static uint64_t state;

static unsigned below(unsigned limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}
#define ONE_OF(...) ((int[]){__VA_ARGS__}[below(COUNT(((int[]){__VA_ARGS__})))])

static void print_bytes(const char *label, const void *bytes, size_t len) {
    uint32_t hash = 0;
    for (size_t i = 0; i < len; i++) hash = hash * 31 + ((const unsigned char *)bytes)[i];
    printf(" %s=%zu/%x", label, len, hash);
}

static void print_result(long result) {
    printf(" -> %ld", result < 0 ? -errno : result);
}

// Returns once all that the clients have sent has arrived. A marker is too long for XDP, so it takes the slowest way.
static void settle(void) {
    for (int round = 0; round < 2; round++) {
        CHECK(send(marker_client, payload, 2100, 0) == 2100 && recv(marker_server, NULL, 0, MSG_TRUNC) == 2100);
    }
    UNTIL(others_sleep());
}

static size_t random_len(void) { return below(4) ? below(80) : (size_t)ONE_OF(0, 1, 1400, 1500, 3000); }

static void client_sends(void) {
    int number = below(CLIENTS), server = number / 2, len = random_len(), tos = ONE_OF(0, 1, 0xb8);
    if (unread[server] > 20 || (connected_to[server] >= 0 && connected_to[server] != number)) return;
    printf("client %d sends %d", number, len);
    bool is_v6 = local_address(clients[number]).storage.ss_family == AF_INET6;
    set_option(clients[number], is_v6 ? IPPROTO_IPV6 : IPPROTO_IP, is_v6 ? IPV6_TCLASS : IP_TOS, tos);
    CHECK(send(clients[number], payload + below(100), len, 0) == len);
    unread[server]++;
    settle();
}

static void receives(void) {
    enum { MOST = 3 };
    static unsigned char buffers[MOST][4000], names[MOST][128], controls[MOST][128];
    memset(buffers, 0, sizeof buffers);
    memset(names, 0, sizeof names);
    memset(controls, 0, sizeof controls);
    struct iovec parts[MOST][2];
    struct mmsghdr messages[MOST];
    size_t len = below(2) ? sizeof *buffers : random_len(), split = below(len + 1);
    for (int i = 0; i < MOST; i++) {
        parts[i][0] = (struct iovec){buffers[i], split};
        parts[i][1] = (struct iovec){buffers[i] + split, len - split};
        messages[i] = (struct mmsghdr){.msg_hdr = {below(8) ? names[i] : NULL, ONE_OF(0, 7, 16, 28, 128), parts[i], 2,
                                                   controls[i], ONE_OF(0, 15, 18, 32, 50, 128, 128), -1}};
    }

    int number = below(SERVERS), fd = servers[number], how = below(7);
    int flags = ONE_OF(0, 0, 0, MSG_PEEK, MSG_TRUNC, MSG_PEEK | MSG_TRUNC, MSG_WAITALL) | ONE_OF(0, MSG_DONTWAIT);
    struct msghdr *first = &messages[0].msg_hdr;
    printf("server %d receives by %d into %zu with %x", number, how, len, flags);
    long result = how == 0   ? read(fd, buffers[0], len)
                  : how == 1 ? readv(fd, parts[0], 2)
                  : how == 2 ? recv(fd, buffers[0], len, flags)
                  : how == 3 ? recvfrom(fd, buffers[0], len, flags, first->msg_name, &first->msg_namelen)
                  : how == 4 ? recvmsg(fd, first, flags)
                  : how == 5 ? recvmmsg(fd, messages, 1 + below(MOST), flags | MSG_WAITFORONE, NULL)
                             : syscall(SYS_recvmmsg, fd, messages, MOST, flags | MSG_DONTWAIT, NULL);
    if (result < 0) unread[number] = 0;
    print_result(result);
    for (int i = 0; i < MOST; i++) {
        struct msghdr *header = &messages[i].msg_hdr;
        printf(" [%u %u %zu %x]", messages[i].msg_len, header->msg_namelen, header->msg_controllen, header->msg_flags);
    }
    print_bytes("payloads", buffers, sizeof buffers);
    print_bytes("names", names, sizeof names);
    print_bytes("controls", controls, sizeof controls);
}

static void client_receives(int number) {
    unsigned char buffer[4000], control[64] = {0};
    struct msghdr message = {0, 0, &(struct iovec){buffer, sizeof buffer}, 1, control, sizeof control, 0};
    ssize_t len = recvmsg(clients[number], &message, 0);
    CHECK(len >= 0);
    print_bytes("heard", buffer, len);
    print_bytes("tos", control, message.msg_controllen);
}

static void sends(void) {
    int number = below(CLIENTS), fd = servers[number / 2], how = below(5), flags = ONE_OF(0, MSG_DONTWAIT, MSG_NOSIGNAL);
    size_t len = random_len(), split = below(len + 1);
    unsigned char *bytes = payload + below(100);
    struct iovec parts[] = {{bytes, split}, {bytes + split, len - split}};
    Address to = peers[number];
    bool is_v6 = local_address(clients[number]).storage.ss_family == AF_INET6;

    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control = {.header = {CMSG_LEN(sizeof(int)), is_v6 ? IPPROTO_IPV6 : IPPROTO_IP, is_v6 ? IPV6_TCLASS : IP_TOS}};
    memcpy(CMSG_DATA(&control.header), &(int){ONE_OF(0, 0x20, 300)}, sizeof(int));
    struct msghdr message = {NAME(to), to.len - !below(20) * 9, parts, 2, &control, below(2) * sizeof control, 0};
    struct mmsghdr messages[] = {{message, 0}, {message, 0}};

    printf("server %d sends %zu by %d to %d", number / 2, len, how, number);
    long result = how == 0   ? write(fd, bytes, len)
                  : how == 1 ? writev(fd, parts, 2)
                  : how == 2 ? sendto(fd, bytes, len, flags, NAME(to), message.msg_namelen)
                  : how == 3 ? sendmsg(fd, &message, flags)
                             : sendmmsg(fd, messages, 2, flags);
    print_result(result);
    int datagrams = result < 0 || (how == 1 && len == 0) ? 0 : how == 4 ? result : 1;
    for (int i = 0; i < datagrams; i++) client_receives(how < 2 ? connected_to[number / 2] : number);
}

// Returns a socket, a pipe's end or an epoll set, and its number among those.
static int any_descriptor(int *number) {
    int all[] = {servers[0], servers[1], servers[2], pipe_ends[0], sets[1], sets[0]};
    *number = below(COUNT(all));
    return all[*number];
}

static void polls(void) {
    struct pollfd fds[3];
    int count = 1 + below(3), number;
    printf("poll");
    for (int i = 0; i < count; i++) {
        fds[i] = (struct pollfd){any_descriptor(&number), ONE_OF(POLLIN, POLLIN, POLLRDNORM, POLLIN | POLLOUT, POLLPRI), -1};
        printf(" %d:%x", number, fds[i].events);
    }
    print_result(below(2) ? poll(fds, count, below(2)) : ppoll(fds, count, &(struct timespec){0, below(2) * 1000}, NULL));
    for (int i = 0; i < count; i++) printf(" %x", fds[i].revents);
}

static void selects(void) {
    fd_set bits[3];
    int fds[4], number;
    printf("select");
    for (int i = 0; i < 3; i++) FD_ZERO(&bits[i]);
    for (int i = 0; i < 4; i++) {
        int set = ONE_OF(0, 0, 0, 1, 2);
        fds[i] = any_descriptor(&number);
        FD_SET(fds[i], &bits[set]);
        printf(" %d:%d", number, set);
    }
    print_result(below(2) ? select(100, bits, bits + 1, bits + 2, &(struct timeval){0, below(2)})
                          : pselect(100, bits, NULL, NULL, &(struct timespec){0, below(2)}, NULL));
    for (int i = 0; i < 4; i++) printf(" %d%d%d", FD_ISSET(fds[i], bits), FD_ISSET(fds[i], bits + 1), FD_ISSET(fds[i], bits + 2));
}

// No entry asks for edges of writability, because the kernel has one after each send, at a time of its own.
static void changes_epoll(void) {
    int number, fd = any_descriptor(&number), set = below(SETS);
    int operation = ONE_OF(EPOLL_CTL_ADD, EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL);
    int events = ONE_OF(EPOLLIN, EPOLLIN, EPOLLIN | EPOLLOUT, EPOLLIN | EPOLLONESHOT, EPOLLIN | EPOLLET, EPOLLIN | EPOLLET);
    if (number >= 4) events &= ~EPOLLET;
    printf("set %d: operation %d on %d for %x", set, operation, number, events);
    print_result(epoll_ctl(sets[set], operation, fd, &(struct epoll_event){events, {.u64 = number < SERVERS ? number + 6 * duplicates_made[number] : number}}));
}

static void waits_in_epoll(void) {
    struct epoll_event events[32];
    int set = below(SETS), count = epoll_wait(sets[set], events, COUNT(events), below(2));
    printf("set %d has", set);
    print_result(count);
    for (uint64_t number = 0; number < 6 * (MOST_DUPLICATES + 1); number++) {
        for (int i = 0; i < count; i++) {
            if (events[i].data.u64 == number) printf(" %d:%x", (int)number, events[i].events);
        }
    }
}

static void changes_socket(void) {
    static const int options[][2] = {
        {IPPROTO_IP, IP_PKTINFO},         {IPPROTO_IP, IP_RECVTOS},        {IPPROTO_IP, IP_TOS},
        {IPPROTO_IPV6, IPV6_RECVPKTINFO}, {IPPROTO_IPV6, IPV6_RECVTCLASS}, {IPPROTO_IPV6, IPV6_TCLASS},
    };
    int number = below(SERVERS), fd = servers[number], value = below(3) ? 0x28 : 0, which = below(COUNT(options) + 2);
    // The kernel notes a packet's interface only if that is wanted as the packet comes.
    if ((which == 0 || which == 3) && unread[number] > 0) return;
    printf("server %d sets %d to %d", number, which, value);
    print_result(which < (int)COUNT(options) ? setsockopt(fd, options[which][0], options[which][1], &value, sizeof value)
                 : which % 2                 ? ioctl(fd, FIONBIO, &value)
                                             : fcntl(fd, F_SETFL, value ? O_NONBLOCK : 0));
}

static void asks_length(void) {
    int number = below(SERVERS), len = -1;
    printf("server %d has", number);
    print_result(ioctl(servers[number], FIONREAD, &len));
    printf(" %d", len);
}

// Goes on with another descriptor of a socket. The old one stays open, because epoll sets name it.
static void duplicates(void) {
    int number = below(SERVERS);
    if (duplicates_made[number] == MOST_DUPLICATES || below(4) != 0) return;
    CHECK((servers[number] = dup(servers[number])) > 0);
    duplicates_made[number]++;
}

// Each socket is connected at most once, and for good.
static void connects(void) {
    int number = below(CLIENTS), server = number / 2;
    if (connected_to[server] >= 0 || below(6) != 0) return;
    printf("server %d connects to %d", server, number);
    // A lease begins a millisecond after the packet that earned it. A flow that is connected in between may be reordered.
    long due = now_ms() + 3;
    UNTIL(now_ms() >= due);
    settle();
    CHECK(connect(servers[server], NAME(peers[number]), peers[number].len) == 0);
    connected_to[server] = number;
}

static void uses_pipe(void) {
    print_result(below(2) ? write(pipe_ends[1], "x", 1) : read(pipe_ends[0], (char[64]){0}, 64));
}

static void open_all(void) {
    servers[0] = bound("0.0.0.0", PORT, 0);
    servers[1] = bound("::", PORT, IPV6_V6ONLY);
    servers[2] = bound("::", PORT + 1, 0);
    const bool is_v6[CLIENTS] = {false, false, true, true, false, true};
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = client_of(is_v6[i] ? SERVER_IPV6 : SERVER_IPV4, PORT + i / 4);
        set_option(clients[i], is_v6[i] ? IPPROTO_IPV6 : IPPROTO_IP, is_v6[i] ? IPV6_RECVTCLASS : IP_RECVTOS, 1);
        warm(servers[i / 2], clients[i]);
        say(clients[i], "me");
        peers[i] = expect(servers[i / 2], "me");
    }
    marker_server = bound("0.0.0.0", MARKER_PORT, 0);
    marker_client = client_of(SERVER_IPV4, MARKER_PORT);
    warm(marker_server, marker_client);

    for (int i = 0; i < SERVERS; i++) set_timeout(servers[i], 1);
    for (int i = 0; i < SETS; i++) sets[i] = epoll_create1(0);
    CHECK(pipe2(pipe_ends, O_NONBLOCK) == 0);
}

int main(int count, char **arguments) {
    void (*const steps[])(void) = {
        client_sends, client_sends, client_sends, client_sends, receives,       receives,       receives,
        receives,     sends,        sends,        polls,        selects,        changes_epoll,  waits_in_epoll,
        waits_in_epoll, changes_socket, asks_length, duplicates, connects,      uses_pipe,
    };
    CHECK(count == 2);
    state = strtoull(arguments[1], NULL, 10);
    setlinebuf(stdout);
    for (size_t i = 0; i < sizeof payload; i++) payload[i] = below(256);
    open_all();
    for (int step = 0; step < STEPS; step++) {
        printf("%d: ", step);
        steps[below(COUNT(steps))]();
        printf("\n");
    }
}
