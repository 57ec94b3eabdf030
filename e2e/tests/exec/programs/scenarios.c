// Scenarios that must pass on a kernel socket and under `net64 exec` alike. The argument names one.

#include "kit.h"

#include <setjmp.h>
#include <sys/time.h>

static int server, client;
static volatile sig_atomic_t signals_handled;

static void open_pair(void) {
    server = bound("0.0.0.0", PORT, 0);
    client = client_of(SERVER_IPV4, PORT);
    warm(server, client);
}

static pthread_t start(void *(*run)(void *), long argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run, (void *)argument) == 0);
    return thread;
}

// Starts a thread, and waits until it sleeps.
static pthread_t start_sleeper(void *(*run)(void *), long argument) {
    pthread_t thread = start(run, argument);
    for (int in_a_row = 0; in_a_row < 10; usleep(200)) in_a_row = others_sleep() ? in_a_row + 1 : 0;
    return thread;
}

static long join(pthread_t thread) {
    void *result;
    CHECK(pthread_join(thread, &result) == 0);
    return (long)result;
}

static void expect_success_of(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static int epoll_with(int fd, uint32_t events) {
    int set = epoll_create1(0);
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){events, {.fd = fd}}) == 0);
    return set;
}

// The bodies of threads that block. Each returns its call's result, or minus its error.
static void *result_of(long result) { return (void *)(result < 0 ? -errno : result); }
static void *in_recv(void *fd) { return result_of(recv((long)fd, (char[64]){0}, 64, 0)); }
static void *in_poll(void *fd) { return result_of(poll(&(struct pollfd){(long)fd, POLLIN, 0}, 1, -1)); }
static void *in_epoll(void *set) { return result_of(epoll_wait((long)set, &(struct epoll_event){0}, 1, -1)); }

static void count_signal(int number) {
    (void)number;
    signals_handled++;
}

static void handle(int number, void (*handler)(int), int flags) {
    CHECK(sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL) == 0);
}

// Signals a thread until it has ended, and returns its result.
static long interrupt(pthread_t thread, int number) {
    void *result;
    UNTIL(pthread_kill(thread, number) != 0 || (usleep(1000), pthread_tryjoin_np(thread, &result) == 0));
    return (long)result;
}

static void time_outs(void) {
    open_pair();
    long start = now_ms();
    set_timeout(server, 60);
    CHECK_FAILS(recv(server, NULL, 0, 0), EAGAIN);
    CHECK(!is_readable(server, 60));
    CHECK(epoll_wait(epoll_with(server, EPOLLIN), &(struct epoll_event){0}, 1, 60) == 0);

    fd_set set;
    FD_ZERO(&set);
    FD_SET(server, &set);
    struct timeval time = {0, 60000};
    CHECK(select(getdtablesize(), &set, NULL, NULL, &time) == 0 && !FD_ISSET(server, &set) && time.tv_usec == 0);
    CHECK(now_ms() - start >= 4 * 59);

    say(client, "early");
    FD_SET(server, &set);
    time.tv_sec = 100;
    CHECK(select(server + 1, &set, NULL, NULL, &time) == 1 && time.tv_sec > 50 && time.tv_sec <= 100);
}

static void send_from_handler(int number) {
    reply(server, local_address(client), "goodbye");
    count_signal(number);
}

static void signals(void) {
    open_pair();
    handle(SIGUSR1, count_signal, 0);
    handle(SIGUSR2, send_from_handler, SA_RESTART);
    CHECK(interrupt(start_sleeper(in_recv, server), SIGUSR1) == -EINTR);

    pthread_t restarted = start_sleeper(in_recv, server);
    pthread_kill(restarted, SIGUSR2);
    expect(client, "goodbye");
    say(client, "after");
    CHECK(join(restarted) == 5);

    // These are never restarted.
    handle(SIGUSR2, count_signal, SA_RESTART);
    CHECK(interrupt(start_sleeper(in_poll, server), SIGUSR2) == -EINTR);
    CHECK(interrupt(start_sleeper(in_epoll, epoll_with(server, EPOLLIN)), SIGUSR2) == -EINTR);
    set_timeout(server, 10 * PATIENCE_MS);
    CHECK(interrupt(start_sleeper(in_recv, server), SIGUSR2) == -EINTR);

    // A signal for the process stays pending while its one thread blocks it, and comes with the call that lets it in.
    sigset_t blocked, open;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, &open);
    signals_handled = 0;
    kill(getpid(), SIGUSR1);
    CHECK(!is_readable(server, 20) && signals_handled == 0);
    CHECK_FAILS(ppoll(&(struct pollfd){server, POLLIN, 0}, 1, NULL, &open), EINTR);
    CHECK(signals_handled == 1);
}

static void cancelling(void) {
    open_pair();
    pthread_t threads[] = {start_sleeper(in_recv, server), start_sleeper(in_poll, server),
                           start_sleeper(in_epoll, epoll_with(server, EPOLLIN))};
    for (size_t i = 0; i < COUNT(threads); i++) {
        CHECK(pthread_cancel(threads[i]) == 0 && join(threads[i]) == (long)PTHREAD_CANCELED);
    }
    warm(server, client);
}

static void shutting_down(void) {
    open_pair();
    pthread_t reader = start_sleeper(in_recv, server);
    CHECK_FAILS(shutdown(server, SHUT_RDWR), ENOTCONN);
    CHECK(join(reader) == 0);
}

// Echoes datagrams until one is empty. It waits in the way that the socket's number picks.
static void *echo(void *argument) {
    int fd = (long)argument, set = epoll_with(fd, EPOLLIN), other[2];
    CHECK(pipe(other) == 0);
    for (;;) {
        if (fd % 3 == 1) CHECK(poll((struct pollfd[]){{fd, POLLIN, 0}, {other[0], POLLIN, 0}}, 2, -1) >= 0);
        if (fd % 3 == 2) CHECK(epoll_wait(set, &(struct epoll_event){0}, 1, -1) == 1);
        char buffer[64];
        Address from = {.len = sizeof from.storage};
        ssize_t len = recvfrom(fd, buffer, sizeof buffer, fd % 3 ? MSG_DONTWAIT : 0, NAME(from), &from.len);
        if (len == 0) return NULL;
        if (len > 0) CHECK(sendto(fd, buffer, len, 0, NAME(from), from.len) == len);
    }
}

static void *ping(void *fd) {
    for (int round = 0; round < 1500; round++) {
        char text[16];
        snprintf(text, sizeof text, "%d", round);
        say((long)fd, text);
        expect((long)fd, text);
    }
    return NULL;
}

// Any thread may take any socket's datagram out of the rings. One lost wake-up would stop a client for good.
static void threads(void) {
    int servers[3], clients[6];
    pthread_t pingers[6];
    for (int i = 0; i < 3; i++) servers[i] = bound("::", PORT + i, 0);
    for (int i = 0; i < 6; i++) {
        clients[i] = client_of(i < 3 ? SERVER_IPV4 : SERVER_IPV6, PORT + i % 3);
        warm(servers[i % 3], clients[i]);
    }
    for (int i = 0; i < 6; i++) start(echo, servers[i % 3]);
    for (int i = 0; i < 6; i++) pingers[i] = start(ping, clients[i]);
    for (int i = 0; i < 6; i++) join(pingers[i]);
}

// .NET's event thread waits on its set before any socket is in it.
static void joining_a_waiting_epoll(void) {
    int inner = epoll_create1(0), outer = epoll_with(inner, EPOLLIN);
    pthread_t waiters[] = {start_sleeper(in_epoll, inner), start_sleeper(in_epoll, outer), start_sleeper(in_poll, inner)};
    open_pair();
    CHECK(epoll_ctl(inner, EPOLL_CTL_ADD, server, &(struct epoll_event){EPOLLIN, {0}}) == 0);
    say(client, "wake");
    for (size_t i = 0; i < COUNT(waiters); i++) CHECK(join(waiters[i]) == 1);
}

static void an_unread_port_holds_up_no_other(void) {
    open_pair();
    int unread = bound("0.0.0.0", PORT + 1, 0), noisy = client_of(SERVER_IPV4, PORT + 1);
    warm(unread, noisy);
    for (int round = 0; round < 30; round++) {
        for (int i = 0; i < 50; i++) say(noisy, "ignored");
        say(client, "heard");
        expect(server, "heard");
    }
    expect(unread, "ignored");
}

static void other_addresses(void) {
    open_pair();
    // The router serves neither loopback nor broadcasts for the program.
    int local = socket(AF_INET, SOCK_DGRAM, 0);
    pthread_t reader = start_sleeper(in_recv, server);
    reply(local, address_of("127.0.0.1", PORT), "rcon");
    CHECK(join(reader) == 4);

    set_option(client, SOL_SOCKET, SO_BROADCAST, 1);
    reply(client, address_of("192.0.2.255", PORT), "anybody?");
    expect(server, "anybody?");
    say(client, "only once");
    expect(server, "only once");

    // A socket on one address gets nothing for another.
    int private = bound("127.0.0.1", PORT + 1, 0), stranger = client_of(SERVER_IPV4, PORT + 1);
    CHECK(!is_readable(private, 50));
    say(stranger, "let me in");
    CHECK_FAILS(recv(stranger, NULL, 0, 0), ECONNREFUSED);
}

static void sending(void) {
    open_pair();
    Address to = local_address(client);
    static char large[40000];
    CHECK_FAILS(send(server, "x", 1, 0), EDESTADDRREQ);
    Address nowhere = address_of("198.51.100.1", 9);
    CHECK_FAILS(sendto(server, "x", 1, 0, NAME(nowhere), nowhere.len), ENETUNREACH);

    // Those that only the kernel can send keep their place among the others.
    for (int round = 0; round < 20; round++) {
        reply(server, to, "before");
        CHECK(sendto(server, large, sizeof large, 0, NAME(to), to.len) == sizeof large);
        CHECK(sendto(server, "cor", 3, MSG_MORE, NAME(to), to.len) == 3);
        reply(server, to, "ked");
        reply(server, to, "after");
        expect(client, "before");
        CHECK(recv(client, large, sizeof large, 0) == sizeof large);
        expect(client, "corked");
        expect(client, "after");
    }

    set_option(server, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
    for (int round = 0; round < 2; round++) {
        CHECK(sendto(server, large, 1472, 0, NAME(to), to.len) == 1472 && recv(client, large, sizeof large, 0) == 1472);
        CHECK_FAILS(sendto(server, large, 1473, 0, NAME(to), to.len), EMSGSIZE);
    }
    set_option(server, SOL_UDP, UDP_SEGMENT, 3);
    reply(server, to, "onetwo3");
    expect(client, "one");
    expect(client, "two");
    expect(client, "3");
}

static void connected(void) {
    open_pair();
    int stranger = client_of(SERVER_IPV4, PORT);
    Address peer = local_address(client), seen = {.len = sizeof seen.storage};
    CHECK(connect(server, NAME(peer), peer.len) == 0);
    for (int round = 0; round < 200; round++) {
        say(client, "stream");
        expect(server, "stream");
        say(server, "back");
        expect(client, "back");
    }
    warm(server, client);
    say(stranger, "me too");
    warm(server, client);
    CHECK(getpeername(server, NAME(seen), &seen.len) == 0 && memcmp(&seen, &peer, sizeof seen) == 0);

    for (int round = 0; round < 50; round++) echo_bypasses_kernel(server, client);
    close(client);
    UNTIL(send(server, "gone?", 5, 0) < 0 && errno == ECONNREFUSED);
}

static void reusing_a_port(void) {
    enum { SOCKETS = 3, CLIENTS = 40 };
    struct pollfd fds[SOCKETS];
    int counts[SOCKETS] = {0};
    server = fds[0].fd = bound("0.0.0.0", PORT, SO_REUSEPORT);
    warm(server, client_of(SERVER_IPV4, PORT));
    for (int i = 0; i < SOCKETS; i++) fds[i] = (struct pollfd){i ? bound("0.0.0.0", PORT, SO_REUSEPORT) : server, POLLIN, 0};

    Address address = address_of("0.0.0.0", PORT);
    int intruder = socket(AF_INET, SOCK_DGRAM, 0), value = 1;
    set_option(intruder, SOL_SOCKET, SO_REUSEADDR, 1);
    CHECK_FAILS(bind(intruder, NAME(address), address.len), EADDRINUSE);
    CHECK(getsockopt(fds[1].fd, SOL_SOCKET, SO_REUSEADDR, &value, &(socklen_t){sizeof value}) == 0 && value == 0);

    for (int i = 0; i < CLIENTS; i++) {
        client = client_of(SERVER_IPV4, PORT);
        say(client, "which?");
        CHECK(poll(fds, SOCKETS, PATIENCE_MS) == 1);
        int chosen = fds[0].revents ? 0 : fds[1].revents ? 1 : 2;
        expect(fds[chosen].fd, "which?");
        warm(fds[chosen].fd, client);
        counts[chosen]++;
    }
    CHECK(counts[0] && counts[1] && counts[2]);
}

static void reusing_a_port_in_several_processes(void) {
    enum { WORKERS = 3 };
    pid_t workers[WORKERS];
    for (int i = 0; i < WORKERS; i++) {
        if ((workers[i] = fork()) != 0) continue;
        ssize_t (*kernels_recv)(int, void *, size_t, int) = unhooked("recv");
        server = bound("0.0.0.0", PORT, SO_REUSEPORT);
        while (is_readable(server, PATIENCE_MS)) {
            bool has_bypassed = kernels_recv(server, NULL, 0, MSG_PEEK | MSG_DONTWAIT) < 0;
            reply(server, expect(server, "who?"), (char[]){i + 1, has_bypassed + 1, 0});
        }
        _exit(0);
    }

    int have_served = 0;
    for (long deadline = now_ms() + PATIENCE_MS; have_served != (1 << WORKERS) - 1;) {
        CHECK(now_ms() < deadline);
        unsigned char answer[2];
        client = client_of(SERVER_IPV4, PORT);
        set_timeout(client, 500);
        say(client, "who?");
        bool is_answered = recv(client, answer, 2, 0) == 2;
        if (is_answered && answer[1] - 1 == (getenv("UNDER_NET64") != NULL)) have_served |= 1 << (answer[0] - 1);
        close(client);
    }
    for (int i = 0; i < WORKERS; i++) kill(workers[i], SIGKILL);
}

static void closing_and_binding_again(void) {
    open_pair();
    int other = bound("0.0.0.0", PORT + 1, 0), its_client = client_of(SERVER_IPV4, PORT + 1);
    for (int round = 0; round < 5; round++) {
        reply(server, local_address(client), "last words");
        close(server);
        expect(client, "last words");
        warm(other, its_client);
        server = bound("0.0.0.0", PORT, 0);
        warm(server, client);
    }

    // The number of a closed socket is the next file's.
    int ends[2];
    close(server);
    CHECK(pipe(ends) == 0 && ends[0] == server && write(ends[1], "file", 4) == 4 && read(ends[0], (char[4]){0}, 4) == 4);
    say(client, "anybody?");
    CHECK_FAILS(recv(client, NULL, 0, 0), ECONNREFUSED);
}

static void duplicating(void) {
    open_pair();
    int lowest_free = open("/dev/null", O_RDONLY);
    close(lowest_free);
    int copies[] = {dup(server), dup2(server, 100), dup3(server, 101, O_CLOEXEC), fcntl(server, F_DUPFD, 200)};
    CHECK(copies[0] == lowest_free && lowest_free < 10 && close(server) == 0);
    for (size_t i = 0; i < COUNT(copies); i++) {
        warm(copies[i], client);
        if (i < 3) close(copies[i]);
    }

    // A daemon closes all that it does not know.
    closefrom(201);
    for (int fd = 201; fd < 1024; fd++) CHECK_FAILS(close(fd), EBADF);
    warm(200, client);
}

static void forking(void) {
    open_pair();
    // Helpers that come and go leave the parent's socket as it was.
    pid_t child = fork();
    if (child == 0) _exit(close(server));
    expect_success_of(child);
    if ((child = vfork()) == 0) _exit(close(server));
    expect_success_of(child);
    CHECK(system("true") == 0 && echo_bypasses_kernel(server, client) == (getenv("UNDER_NET64") != NULL));

    // A child may send while its parent reads.
    if ((child = fork()) == 0) _exit((reply(server, local_address(client), "from the child"), 0));
    expect(client, "from the child");
    expect_success_of(child);

    // A child takes the socket over, and its parent only waits.
    if ((child = fork()) == 0) {
        UNTIL((say(client, "hello?"), is_readable(server, 50)));
        while (is_readable(server, 50)) expect(server, "hello?");
        warm(server, client);
        _exit(0);
    }
    expect_success_of(child);
}

// The parent only looks, and forks a child to read each datagram.
static void forking_for_each_datagram(void) {
    open_pair();
    for (int round = 0; round < 20; round++) {
        say(client, "first");
        say(client, "second");
        for (int i = 0; i < 2; i++) {
            CHECK(is_readable(server, PATIENCE_MS));
            pid_t child = fork();
            if (child == 0) _exit((reply(server, expect(server, i ? "second" : "first"), "done"), 0));
            expect_success_of(child);
            expect(client, "done");
        }
        CHECK(!is_readable(server, 0));
    }
}

// Each client gets a child, with a socket that is connected to it.
static void forking_for_each_client(void) {
    enum { CLIENTS = 8 };
    int clients[CLIENTS];
    pid_t children[CLIENTS];
    server = bound("0.0.0.0", PORT, SO_REUSEADDR);
    for (int i = 0; i < CLIENTS; i++) {
        warm(server, clients[i] = client_of(SERVER_IPV4, PORT));
        for (int round = 0; round < 20; round++) echo_bypasses_kernel(server, clients[i]);
        Address peer = local_address(clients[i]);
        int own = bound("0.0.0.0", PORT, SO_REUSEADDR);
        CHECK(connect(own, NAME(peer), peer.len) == 0);
        if ((children[i] = fork()) == 0) {
            close(server);
            _exit((expect(own, "bye"), 0));
        }
        close(own);
    }
    for (int i = 0; i < CLIENTS; i++) {
        say(clients[i], "bye");
        expect_success_of(children[i]);
    }
}

static void passing_the_socket(void) {
    int ends[2];
    char control[CMSG_SPACE(sizeof server)] = {0};
    struct msghdr message = {0, 0, &(struct iovec){(char[1]){0}, 1}, 1, control, sizeof control, 0};
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(recvmsg(ends[1], &message, 0) == 1);
        memcpy(&server, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof server);
        _exit((expect(server, "yours"), 0));
    }
    open_pair();
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(sizeof server), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &server, sizeof server);
    CHECK(sendmsg(ends[0], &message, 0) == 1);
    say(client, "yours");
    expect_success_of(child);
}

static void executing_while_connected(void) {
    open_pair();
    Address peer = local_address(client);
    CHECK(connect(server, NAME(peer), peer.len) == 0);
    warm(server, client);
    for (int round = 0; round < 50; round++) echo_bypasses_kernel(server, client);
    CHECK(dup2(server, 50) == 50 && dup2(client, 51) == 51);
    execv(getenv("SELF"), (char *[]){getenv("SELF"), "inheriting_a_connection", NULL});
}

static void inheriting_a_connection(void) {
    UNTIL((say(51, "hello?"), is_readable(50, 50)));
}

static sigjmp_buf before_receive;
static void jump(int number) { siglongjmp(before_receive, number); }

static void jumping_out_of_a_handler(void) {
    static volatile int jumps;
    open_pair();
    CHECK(signal(SIGALRM, jump) == SIG_DFL && signal(SIGALRM, jump) == jump);
    if (sigsetjmp(before_receive, 1)) jumps++;
    if (jumps < 300) {
        setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 200}}, NULL);
        for (;;) recv(server, NULL, 0, MSG_DONTWAIT);
    }
    warm(server, client);
}

static void *echoing_for_ever(void *unused) {
    for (;;) echo_bypasses_kernel(server, client);
    return unused;
}

// The packets of a busy port wake a thread that waits for a quiet one, so its signal may come between two sleeps.
static void a_signal_beside_a_busy_port(void) {
    open_pair();
    int quiet = bound("0.0.0.0", PORT + 1, 0), set = epoll_with(quiet, EPOLLIN);
    sigset_t alarm_only;
    warm(quiet, client_of(SERVER_IPV4, PORT + 1));
    sigemptyset(&alarm_only);
    sigaddset(&alarm_only, SIGALRM);
    pthread_sigmask(SIG_BLOCK, &alarm_only, NULL);
    start(echoing_for_ever, 0);
    pthread_sigmask(SIG_UNBLOCK, &alarm_only, NULL);

    int missed = 0;
    handle(SIGALRM, count_signal, 0);
    for (int round = 0; round < 150; round++) {
        signals_handled = 0;
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 200000}, {0, 5000}}, NULL);
        void *(*const waits[])(void *) = {in_recv, in_poll, in_epoll};
        CHECK(waits[round % 3]((void *)(long)(round % 3 == 2 ? set : quiet)) == (void *)-EINTR);
        missed += signals_handled > 1;
    }
    // On a busy machine a signal can also come before the call.
    CHECK(missed < 5);
    _exit(0);
}

static void *outliving(void *thread) { return (void *)join((pthread_t)thread); }

static void ending_the_main_thread_first(void) {
    open_pair();
    start(outliving, pthread_self());
    pthread_exit(NULL);
}

static void daemonising(void) {
    server = bound("0.0.0.0", PORT, 0);
    pid_t child = fork();
    if (child == 0) _exit((warm(server, client_of(SERVER_IPV4, PORT)), 0));
    expect_success_of(child);
}

static void executing(void) {
    open_pair();
    CHECK(dup2(server, 50) == 50 && dup2(client, 51) == 51);
    execl("/bin/sh", "sh", "-c", "exec \"$SELF\" inheriting", NULL);
}

static void inheriting(void) {
    // A datagram can be lost while the router lets go of the last program's port.
    UNTIL((say(51, "hello?"), is_readable(50, 50)));
    while (is_readable(50, 50)) expect(50, "hello?");
    warm(50, 51);
}

static void timestamps(void) {
    open_pair();
    set_option(server, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    say(client, "when?");
    char control[64];
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    struct timespec stamp;
    CHECK(recvmsg(server, &message, 0) == 0 && CMSG_FIRSTHDR(&message)->cmsg_type == SCM_TIMESTAMPNS);
    memcpy(&stamp, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof stamp);
    CHECK(labs(time(NULL) - stamp.tv_sec) < PATIENCE_MS / 1000);

    // Only the kernel knows a packet's TTL, so it gets the port back.
    set_option(server, SOL_SOCKET, SO_TIMESTAMPNS, 0);
    set_option(server, IPPROTO_IP, IP_RECVTTL, 1);
    say(client, "how far?");
    message.msg_controllen = sizeof control;
    CHECK(recvmsg(server, &message, 0) == 0 && CMSG_FIRSTHDR(&message)->cmsg_type == IP_TTL);
}

// Echoes until the reply has had time to earn a lease, and checks each one's TTL or hop limit.
static void expect_hop_limit(int limit) {
    for (int round = 0; round < 50; round++, usleep(200)) {
        char control[64];
        struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
        say(client, "how far?");
        reply(server, expect(server, "how far?"), "so far");
        CHECK(recvmsg(client, &message, 0) == 0 && *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message)) == limit);
    }
}

static void hop_limits(void) {
    server = bound("::", PORT, 0);
    set_option(server, IPPROTO_IP, IP_TTL, 255);
    set_option(server, IPPROTO_IPV6, IPV6_UNICAST_HOPS, 200);
    for (int is_v6 = 0; is_v6 < 2; is_v6++) {
        int level = is_v6 ? IPPROTO_IPV6 : IPPROTO_IP;
        client = client_of(is_v6 ? SERVER_IPV6 : SERVER_IPV4, PORT);
        set_option(client, level, is_v6 ? IPV6_RECVHOPLIMIT : IP_RECVTTL, 1);
        warm(server, client);
        expect_hop_limit(is_v6 ? 200 : 255);
        set_option(server, level, is_v6 ? IPV6_UNICAST_HOPS : IP_TTL, 100);
        expect_hop_limit(100);
    }
}

static void hearing_of_errors(void) {
    open_pair();
    set_option(server, IPPROTO_IP, IP_RECVERR, 1);
    Address gone = local_address(client);
    close(client);
    struct pollfd entry = {server, 0, 0};
    UNTIL((sendto(server, "still there?", 12, 0, NAME(gone), gone.len), poll(&entry, 1, 50) == 1));
    CHECK(entry.revents == POLLERR);
    CHECK(recv(server, (char[64]){0}, 64, MSG_ERRQUEUE) == 12);
}

// Serves a client whose datagrams always find the server asleep in the kernel, where the library cannot wake it.
static void serve_unseen(bool (*wait)(void), ssize_t (*receive)(int, void *, size_t, int)) {
    client = client_of(SERVER_IPV4, PORT);
    for (int round = 0; round < 100; round++) {
        say(client, "unseen");
        CHECK(wait() && receive(server, (char[16]){0}, 16, MSG_DONTWAIT) == 6);
        CHECK_FAILS(receive(server, NULL, 0, MSG_DONTWAIT), EAGAIN);
        usleep(1000);
    }
}

static int unseen_set;
static bool hooked_poll(void) { return is_readable(server, PATIENCE_MS); }
static bool unhooked_poll(void) {
    int (*kernels_poll)(struct pollfd *, nfds_t, int) = unhooked("poll");
    return kernels_poll(&(struct pollfd){server, POLLIN, 0}, 1, PATIENCE_MS) == 1;
}
static bool hooked_epoll(void) {
    is_readable(server, 1);
    return epoll_wait(unseen_set, &(struct epoll_event){0}, 1, PATIENCE_MS) == 1;
}

static void escaping_the_library(void) {
    server = bound("0.0.0.0", PORT, 0);
    serve_unseen(hooked_poll, unhooked("recv"));
    close(server);
    server = bound("0.0.0.0", PORT, 0);
    serve_unseen(unhooked_poll, recv);
    close(server);

    int (*kernels_epoll_ctl)(int, int, int, struct epoll_event *) = unhooked("epoll_ctl");
    server = bound("0.0.0.0", PORT, 0);
    unseen_set = epoll_create1(0);
    CHECK(kernels_epoll_ctl(unseen_set, EPOLL_CTL_ADD, server, &(struct epoll_event){EPOLLIN, {0}}) == 0);
    serve_unseen(hooked_epoll, recv);
}

// The test counts the system calls between the two marks.
static void looking_at_an_empty_socket(void) {
    open_pair();
    CHECK(!is_readable(server, 200) && !is_readable(server, 1));
    getppid();
    for (int round = 0; round < 1000; round++) {
        fd_set set;
        int len;
        FD_ZERO(&set);
        FD_SET(server, &set);
        CHECK_FAILS(recv(server, NULL, 0, MSG_DONTWAIT), EAGAIN);
        CHECK(!is_readable(server, 0) && select(server + 1, &set, NULL, NULL, &(struct timeval){0}) == 0);
        CHECK(ioctl(server, FIONREAD, &len) == 0 && len == 0);
    }
    getppid();
}

// `signal` has calls restarted, until `siginterrupt` says otherwise.
static void interrupting_an_unserved_port(void) {
    server = bound("0.0.0.0", 9999, 0);
    signal(SIGUSR1, count_signal);
    pthread_t thread = start_sleeper(in_recv, server);
    UNTIL(pthread_kill(thread, SIGUSR1) == 0 && signals_handled > 3);
    CHECK(pthread_tryjoin_np(thread, NULL) == EBUSY);

    // Looked up, since the header marks it as deprecated.
    int (*set_interrupting)(int, int) = dlsym(RTLD_DEFAULT, "siginterrupt");
    CHECK(set_interrupting(SIGUSR1, 1) == 0);
    CHECK(interrupt(thread, SIGUSR1) == -EINTR);
}

int main(int count, char **arguments) {
#define SCENARIO(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        SCENARIO(time_outs), SCENARIO(signals), SCENARIO(cancelling), SCENARIO(shutting_down), SCENARIO(threads),
        SCENARIO(joining_a_waiting_epoll), SCENARIO(an_unread_port_holds_up_no_other), SCENARIO(other_addresses),
        SCENARIO(sending), SCENARIO(connected), SCENARIO(reusing_a_port), SCENARIO(reusing_a_port_in_several_processes),
        SCENARIO(closing_and_binding_again), SCENARIO(duplicating), SCENARIO(forking), SCENARIO(daemonising),
        SCENARIO(executing), SCENARIO(inheriting), SCENARIO(timestamps), SCENARIO(escaping_the_library),
        SCENARIO(forking_for_each_datagram), SCENARIO(forking_for_each_client), SCENARIO(passing_the_socket),
        SCENARIO(executing_while_connected), SCENARIO(inheriting_a_connection), SCENARIO(jumping_out_of_a_handler),
        SCENARIO(a_signal_beside_a_busy_port), SCENARIO(ending_the_main_thread_first), SCENARIO(looking_at_an_empty_socket),
        SCENARIO(interrupting_an_unserved_port), SCENARIO(hop_limits), SCENARIO(hearing_of_errors),
    };
    CHECK(count == 2 && setenv("SELF", arguments[0], 1) == 0);
    for (size_t i = 0; i < COUNT(scenarios); i++) {
        if (strcmp(scenarios[i].name, arguments[1]) == 0) return scenarios[i].run(), 0;
    }
    return 2;
}
