// Prints what becomes of receives that wait: among threads, and under signals. With the argument "kernel" it uses an
// ordinary UDP socket, whose output is the right one. The end-to-end tests run it both ways, and compare.

#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <net64.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

// The socket under test is `sock`, or else `fd`.
static net64_socket *sock;
static int fd;
static struct sockaddr_in address;

static void set_timeout_ms(int ms) {
    struct timeval time = {ms / 1000, ms % 1000 * 1000};
    if (sock) assert(net64_socket_set_read_timeout(sock, (uint64_t)ms * 1000) == 0);
    else assert(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time) == 0);
}

// Returns zero if a datagram came, and otherwise errno.
static int receive(bool may_wait) {
    char byte;
    if (!sock) return recv(fd, &byte, 1, may_wait ? 0 : MSG_DONTWAIT) < 0 ? errno : 0;
    if (!may_wait) net64_socket_set_flags(sock, NET64_NONBLOCK);
    int outcome = net64_recvfrom(sock, &byte, 1, NULL, NULL) < 0 ? errno : 0;
    if (!may_wait) net64_socket_set_flags(sock, 0);
    return outcome;
}

static void send_datagram(void) {
    static int client;
    if (!client) client = socket(AF_INET, SOCK_DGRAM, 0);
    assert(sendto(client, "x", 1, 0, (struct sockaddr *)&address, sizeof address) == 1);
}

static void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL); }

// A thread that makes one receive.
typedef struct {
    pthread_t thread;
    atomic_int id;
    atomic_bool has_returned;
    int outcome;
} receiver;

static void *run_receiver(void *argument) {
    receiver *self = argument;
    self->id = gettid();
    self->outcome = receive(true);
    self->has_returned = true;
    return NULL;
}

static bool is_asleep(const receiver *self) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", self->id);
    FILE *file = fopen(path, "r");
    if (!file) return false;
    bool has_state = fscanf(file, "%*d %*s %c", &state) == 1;
    fclose(file);
    return has_state && state == 'S';
}

static void start(receiver *self) {
    *self = (receiver){0};
    assert(pthread_create(&self->thread, NULL, run_receiver, self) == 0);
}

static void wait_until_asleep(const receiver *self) {
    while (!is_asleep(self) && !self->has_returned) nap();
}

static const char *finish(receiver *self) {
    pthread_join(self->thread, NULL);
    return self->outcome ? strerror(self->outcome) : "a datagram";
}

// If the time-outs added up, these would take 200 s.
static void time_outs_run_together(void) {
    static receiver receivers[200];
    time_t began = time(NULL);
    int timed_out = 0;
    set_timeout_ms(1000);
    for (int n = 0; n < 200; n++) start(&receivers[n]);
    for (int n = 0; n < 200; n++) timed_out += strcmp(finish(&receivers[n]), strerror(EAGAIN)) == 0;
    printf("%d time out %s\n", timed_out, time(NULL) - began < 50 ? "together" : "in turn");
}

static void each_waiting_thread_gets_a_datagram_and_none_holds_up_a_poll(void) {
    receiver receivers[4];
    set_timeout_ms(0);
    for (int n = 0; n < 4; n++) start(&receivers[n]);
    for (int n = 0; n < 4; n++) wait_until_asleep(&receivers[n]);
    printf("a call that may not wait: %s\n", strerror(receive(false)));
    for (int n = 0; n < 4; n++) send_datagram();
    for (int n = 0; n < 4; n++) printf("a waiting thread: %s\n", finish(&receivers[n]));
}

static void handle(int signal) { (void)signal; }

// Signals the second of two waiting threads until it returns, or 50 times.
static void signal_a_waiting_thread(int flags, int timeout_ms) {
    receiver first, second;
    assert(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handle, .sa_flags = flags}, NULL) == 0);
    set_timeout_ms(timeout_ms);
    start(&first);
    wait_until_asleep(&first);
    start(&second);
    for (int n = 0; n < 50 && !second.has_returned; n++) {
        wait_until_asleep(&second);
        pthread_kill(second.thread, SIGUSR1);
        nap();
    }
    wait_until_asleep(&second);

    if (!second.has_returned) send_datagram();
    send_datagram();
    const char *restart = flags ? "with" : "without";
    printf("%s SA_RESTART, time-out %d: %s, and %s\n", restart, timeout_ms, finish(&first), finish(&second));
}

int main(int argc, char **argv) {
    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (argc > 1 && strcmp(argv[1], "kernel") == 0) {
        socklen_t len = sizeof address;
        fd = socket(AF_INET, SOCK_DGRAM, 0);
        assert(bind(fd, (struct sockaddr *)&address, len) == 0);
        assert(getsockname(fd, (struct sockaddr *)&address, &len) == 0);
    } else {
        assert((sock = net64_socket_open(&(net64_options){0})));
        address.sin_port = htons((uint16_t)net64_socket_port(sock));
    }

    time_outs_run_together();
    each_waiting_thread_gets_a_datagram_and_none_holds_up_a_poll();
    signal_a_waiting_thread(0, 0);
    signal_a_waiting_thread(SA_RESTART, 0);
    signal_a_waiting_thread(SA_RESTART, 100000);
}
