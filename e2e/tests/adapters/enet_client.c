// A client of the system's libenet: enet_client ADDRESS PORT plain|packed
//
// It sends its connection request and then obeys signals. The first SIGUSR1 lets it finish the handshake, each later
// one has it check a round of echoes, SIGHUP has it ask to be dropped, and SIGUSR2 has it disconnect.

#include <enet/enet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ENetHost *host;
static ENetPeer *server;

static void require(int holds, const char *what) {
    if (!holds) {
        printf("failed: %s\n", what);
        exit(1);
    }
}

static ENetEvent expect(ENetEventType type) {
    ENetEvent event;
    // In short waits, because libenet retransmits nothing during one.
    while (enet_host_service(host, &event, 5) == 0) continue;
    require(event.type == type, "the expected event");
    return event;
}

static void check_echo(enet_uint8 channel, size_t len, enet_uint32 flags) {
    enet_uint8 *bytes = malloc(len);
    for (size_t i = 0; i < len; i++) bytes[i] = rand() % 16;
    require(enet_peer_send(server, channel, enet_packet_create(bytes, len, flags)) == 0, "a send");
    ENetEvent echo = expect(ENET_EVENT_TYPE_RECEIVE);
    require(echo.channelID == channel && echo.packet->dataLength == len, "the echo's channel and length");
    require(memcmp(echo.packet->data, bytes, len) == 0, "the echo's bytes");
    enet_packet_destroy(echo.packet);
    free(bytes);
}

int main(int argc, char **argv) {
    sigset_t orders;
    sigemptyset(&orders);
    sigaddset(&orders, SIGUSR1);
    sigaddset(&orders, SIGUSR2);
    sigaddset(&orders, SIGHUP);
    sigprocmask(SIG_BLOCK, &orders, NULL);
    setbuf(stdout, NULL);

    require(argc == 4 && enet_initialize() == 0, "the start");
    ENetAddress address = {.port = atoi(argv[2])};
    require(enet_address_set_host_ip(&address, argv[1]) == 0, "the address");
    require((host = enet_host_create(NULL, 1, 2, 0, 0)) != NULL, "a host");
    if (strcmp(argv[3], "packed") == 0) {
        host->checksum = enet_crc32;
        enet_host_compress_with_range_coder(host);
    }
    server = enet_host_connect(host, &address, 2, 0);
    enet_peer_timeout(server, 0, 60000, 60000);
    enet_host_flush(host);
    puts("started");

    sigwaitinfo(&orders, NULL);
    expect(ENET_EVENT_TYPE_CONNECT);
    enet_host_flush(host);
    puts("connected");

    for (int round = 1;;) {
        int order = sigtimedwait(&orders, NULL, &(struct timespec){0});
        if (order == SIGUSR1) {
            check_echo(0, 100, ENET_PACKET_FLAG_RELIABLE);
            check_echo(1, 300000, ENET_PACKET_FLAG_RELIABLE);
            printf("round %d\n", round++);
        } else if (order == SIGUSR2) {
            enet_peer_disconnect(server, 0);
        } else if (order == SIGHUP) {
            enet_peer_send(server, 0, enet_packet_create("kick", 4, ENET_PACKET_FLAG_RELIABLE));
        }
        ENetEvent event;
        if (enet_host_service(host, &event, 5) > 0) {
            if (event.type == ENET_EVENT_TYPE_DISCONNECT) break;
            printf("heard %.*s\n", (int)event.packet->dataLength, event.packet->data);
        }
    }
    puts("disconnected");
}
