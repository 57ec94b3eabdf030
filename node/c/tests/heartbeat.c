// Only sends: a datagram to a port on loopback for each SIGUSR1, by each of the two layers. The end-to-end tests run it.

#include <arpa/inet.h>
#include <assert.h>
#include <net64.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    assert(argc == 3);
    struct sockaddr_in master = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    master.sin_port = htons((uint16_t)atoi(argv[1]));

    net64_inbox *inbox;
    net64_outbox *out;
    net64_socket *sock = net64_socket_open(&(net64_options){.pool = true});
    assert(sock);
    assert(net64_attach(&(net64_options){.port = (uint16_t)atoi(argv[2])}, &inbox, &out) == 0);

    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    puts("attached");
    fflush(stdout);

    for (int signal; sigwait(&signals, &signal) == 0;) {
        assert(net64_sendto(sock, "socket", 6, (struct sockaddr *)&master, sizeof master) == 6);
        assert(net64_send_first(out, (struct sockaddr *)&master, sizeof master, "events", 6) == 0);
        assert(net64_flush(out) == 0);
    }
}
