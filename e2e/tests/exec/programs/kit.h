// What the C programs share. Each is a server and its own clients, whose sockets it opens on the clients' host.
//
// CLIENT_NET names that host's network namespace. UNDER_NET64 is set if the program runs under `net64 exec`.

#pragma once
#define _GNU_SOURCE

#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/udp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PORT 7777
#define SERVER_IPV4 "192.0.2.1"
#define SERVER_IPV6 "2001:db8::1"
#define PATIENCE_MS 30000
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

#define CHECK(condition)                                                                        \
    do {                                                                                        \
        if (!(condition)) {                                                                     \
            fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno);   \
            _exit(1);                                                                           \
        }                                                                                       \
    } while (0)
#define CHECK_FAILS(call, error) CHECK((call) == -1 && errno == (error))

// Repeats until a condition holds.
#define UNTIL(condition)                                                                        \
    for (long until_ = now_ms() + PATIENCE_MS; !(condition); usleep(200)) CHECK(now_ms() < until_)

typedef struct {
    struct sockaddr_storage storage;
    socklen_t len;
} Address;
#define NAME(address) ((struct sockaddr *)&(address).storage)

static inline long now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static inline Address address_of(const char *ip, int port) {
    Address address = {0};
    struct sockaddr_in *v4 = (void *)&address.storage;
    struct sockaddr_in6 *v6 = (void *)&address.storage;
    bool is_v6 = strchr(ip, ':');
    address.storage.ss_family = is_v6 ? AF_INET6 : AF_INET;
    address.len = is_v6 ? sizeof *v6 : sizeof *v4;
    v4->sin_port = htons(port);
    CHECK(inet_pton(address.storage.ss_family, ip, is_v6 ? (void *)&v6->sin6_addr : (void *)&v4->sin_addr) == 1);
    return address;
}

static inline void set_option(int fd, int level, int name, int value) {
    CHECK(setsockopt(fd, level, name, &value, sizeof value) == 0);
}

static inline void set_timeout(int fd, long ms) {
    struct timeval time = {ms / 1000, ms % 1000 * 1000};
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
}

// Returns one of the C library's own functions, which no preloaded library stands in front of.
static inline void *unhooked(const char *name) {
    return dlsym(dlopen("libc.so.6", RTLD_NOW), name);
}

// Binds a server's socket. `option` is one of the socket level's to set first, IPV6_V6ONLY, or zero.
static inline int bound(const char *ip, int port, int option) {
    Address address = address_of(ip, port);
    int fd = socket(address.storage.ss_family, SOCK_DGRAM, 0);
    if (option) set_option(fd, option == IPV6_V6ONLY ? IPPROTO_IPV6 : SOL_SOCKET, option, 1);
    CHECK(bind(fd, NAME(address), address.len) == 0);
    return fd;
}

// Opens a socket on the clients' host, connected to the server. It has the same port in every run.
static inline int client_of(const char *ip, int port) {
    static int next_port = 20000;
    int home = open("/proc/thread-self/ns/net", O_RDONLY);
    int away = open(getenv("CLIENT_NET"), O_RDONLY);
    Address address = address_of(ip, port);
    CHECK(setns(away, CLONE_NEWNET) == 0);
    int fd = socket(address.storage.ss_family, SOCK_DGRAM, 0);
    CHECK(setns(home, CLONE_NEWNET) == 0);
    Address own = address_of(strchr(ip, ':') ? "::" : "0.0.0.0", next_port++);
    CHECK(((int (*)(int, struct sockaddr *, socklen_t))unhooked("bind"))(fd, NAME(own), own.len) == 0);
    close(home);
    close(away);
    CHECK(connect(fd, NAME(address), address.len) == 0);
    set_timeout(fd, PATIENCE_MS);
    return fd;
}

static inline Address local_address(int fd) {
    Address address = {.len = sizeof address.storage};
    CHECK(getsockname(fd, NAME(address), &address.len) == 0);
    return address;
}

static inline void say(int fd, const char *text) {
    CHECK(send(fd, text, strlen(text), 0) == (ssize_t)strlen(text));
}

// Receives a datagram, checks that it is this text, and returns its sender.
static inline Address expect(int fd, const char *text) {
    char buffer[256] = {0};
    Address from = {.len = sizeof from.storage};
    CHECK(recvfrom(fd, buffer, sizeof buffer - 1, 0, NAME(from), &from.len) >= 0);
    if (strcmp(buffer, text) != 0) fprintf(stderr, "expected \"%s\", and got \"%s\"\n", text, buffer);
    CHECK(strcmp(buffer, text) == 0);
    return from;
}

static inline void reply(int fd, Address to, const char *text) {
    CHECK(sendto(fd, text, strlen(text), 0, NAME(to), to.len) == (ssize_t)strlen(text));
}

static inline bool is_readable(int fd, int timeout_ms) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

// Echoes one datagram, and returns whether it bypassed the kernel's socket.
static inline bool echo_bypasses_kernel(int server, int client) {
    ssize_t (*kernels_recv)(int, void *, size_t, int) = unhooked("recv");
    say(client, "warm");
    CHECK(is_readable(server, PATIENCE_MS));
    bool has_bypassed = kernels_recv(server, NULL, 0, MSG_PEEK | MSG_DONTWAIT) < 0;
    reply(server, expect(server, "warm"), "warm");
    expect(client, "warm");
    return has_bypassed;
}

// Echoes until the client's datagrams come by the router, if there is one.
static inline void warm(int server, int client) {
    UNTIL(echo_bypasses_kernel(server, client) == (getenv("UNDER_NET64") != NULL));
}

// Returns whether every other thread of this process is asleep.
static inline bool others_sleep(void) {
    bool all = true;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], state = 'S';
        snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
        FILE *file = atoi(task->d_name) > 0 && atoi(task->d_name) != gettid() ? fopen(path, "r") : NULL;
        if (!file) continue;
        all &= fscanf(file, "%*d (%*[^)]) %c", &state) != 1 || state == 'S';
        fclose(file);
    }
    closedir(tasks);
    return all;
}
