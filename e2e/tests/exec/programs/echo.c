// An echo server on the ports that its arguments name. It waits in `select`, or with BLOCKING set in `recvfrom`.
// A datagram that says "hang" makes it sleep for ever.

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <unistd.h>

static void echo(int fd) {
    static char buffer[65536];
    struct sockaddr_storage from;
    socklen_t from_len = sizeof from;
    ssize_t len = recvfrom(fd, buffer, sizeof buffer, 0, (struct sockaddr *)&from, &from_len);
    if (len == 4 && memcmp(buffer, "hang", 4) == 0) pause();
    if (len >= 0) sendto(fd, buffer, len, 0, (struct sockaddr *)&from, from_len);
}

int main(int count, char **arguments) {
    fd_set all;
    int last = 0;
    FD_ZERO(&all);
    for (int i = 1; i < count; i++) {
        struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(atoi(arguments[i]))};
        last = socket(AF_INET6, SOCK_DGRAM, 0);
        if (bind(last, (struct sockaddr *)&address, sizeof address) != 0) return perror("bind"), 1;
        FD_SET(last, &all);
    }
    printf("listening as %d\n", getpid());
    fflush(stdout);

    while (getenv("BLOCKING")) echo(last);
    for (;;) {
        fd_set ready = all;
        if (select(last + 1, &ready, NULL, NULL, NULL) < 0) return perror("select"), 1;
        for (int fd = 0; fd <= last; fd++) {
            if (FD_ISSET(fd, &ready)) echo(fd);
        }
    }
}
