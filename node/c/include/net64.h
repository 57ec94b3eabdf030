// The Net64 SDK for C and C++. Licensed under MIT or Apache-2.0.
//
// There are two layers:
//
// - A net64_socket stands in for a UDP socket. When one of its calls fails, it returns -1 and sets errno.
// - A net64_inbox and a net64_outbox give events, and copy nothing that they receive. When one of their calls fails, it
//   returns a negative NET64_E_ code.
//
// After either kind of failure, net64_last_error() has a message.
//
// Any thread may use a socket. Every other handle is for one thread at a time. A null pointer is an error, unless the
// call says otherwise or the length that goes with the pointer is zero. Nothing unwinds out of a call.
//
// A call must return: do not cancel its thread, or longjmp out of it. A child of fork() must neither use nor free its
// parent's handles.

#ifndef NET64_H
#define NET64_H

// Generated from the net64-c crate. To change it, edit that and run `NET64_BLESS=1 cargo test -p net64-c`.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#include <winsock2.h>
#include <ws2tcpip.h>
#else
#include <sys/socket.h>
#endif
#include <sys/types.h>

#ifdef _MSC_VER
typedef intptr_t ssize_t;
#endif

// A pointer is null, or a setting or an address cannot be used.
#define NET64_E_INVALID -1

// There is no room at the moment, or the node that was to take a session has stalled. Flush, and try again later.
#define NET64_E_FULL -2

// The session is pending, so it can be sent only three times as much as it has sent.
#define NET64_E_NOT_ACCEPTED -3

// The session is not one of this node's open sessions.
#define NET64_E_CLOSED -4

// The payload is longer than net64_max_payload().
#define NET64_E_TOO_LARGE -5

// There is no router at the moment. The node attaches to the next one by itself.
#define NET64_E_DETACHED -6

// The session is being handed off, or its hand-off is not at the step that the call is for.
#define NET64_E_HAND_OFF -7

// The node has left or never existed, or is not one that a session can be handed to.
#define NET64_E_NO_SUCH_NODE -8

// No router answered in time.
#define NET64_E_NO_ROUTER -9

// The router will not serve this node or this user, or is older than this library.
#define NET64_E_REFUSED -10

// A system call failed, or the router broke the protocol.
#define NET64_E_SYSTEM -11

// This library has a bug. Free the handle.
#define NET64_E_PANIC -12

// The call is about a key, and the node is unlisted.
#define NET64_E_NO_CLUSTER -13

// A new client has sent its first packet, which is the next event. The session is pending.
#define NET64_OPENED 1

// A client has sent the datagram in `data`, which arrived at `arrived_ns`. net64_event_info() says more of it.
#define NET64_PACKET 2

// The router has closed the session, for `reason`.
#define NET64_CLOSED 3

// An accepted session of a node that has left is now this node's.
#define NET64_INHERITED 4

// net64_send_first() has opened or accepted this session.
#define NET64_CONNECTED 5

// net64_send_first() could not send to `peer`, for `reason`.
#define NET64_UNREACHABLE 6

// A packet with the session's token has come from another address, `peer`. That packet is the next event.
#define NET64_NEW_ADDRESS 7

// `node` has sent the message in `data`.
#define NET64_MESSAGE 8

// `node` has ended, and had not finished reading the last `unread` of this node's messages.
#define NET64_NODE_LEFT 9

// You called net64_begin_hand_off(), and have now had the session's last packet. Give its state to net64_hand_off().
#define NET64_FENCED 10

// `node` offers the session, with its state in `data`. Accept it or refuse it.
#define NET64_OFFERED 11

// The hand-off has succeeded, and the session now belongs to `node`.
#define NET64_HANDED_OFF 12

// The hand-off has failed, for `reason`, and the session is still this node's.
#define NET64_STAYED 13

// `node` owns the key in `data`, under `fence`. Both are zero if the key has no owner. The key has no NUL after it.
#define NET64_OWNER 14

// This node gets no new sessions from now on. `node` is the listed node that has taken its port over, or zero.
#define NET64_DRAINING 15

// This node was draining, and gets new sessions again.
#define NET64_SERVING 16

// `node` has come, or was there when this node attached. Only a node that has the option `watch_nodes` gets this.
#define NET64_NODE_JOINED 17

// A newer router gave a reason that this library does not know.
#define NET64_REASON_OTHER 0

// The client fell silent.
#define NET64_REASON_IDLE 1

// The node did not accept the session in time.
#define NET64_REASON_NOT_ACCEPTED 2

// The offer of the session has been taken back.
#define NET64_REASON_RECALLED 3

// The router has been replaced.
#define NET64_REASON_ROUTER_GONE 4

// None of the addresses that the router serves has a route to the peer.
#define NET64_REASON_NO_ROUTE 5

// The peer is a client of another user's node in the pool.
#define NET64_REASON_TAKEN 6

// The router has no room for another session.
#define NET64_REASON_NO_ROOM 7

// The other node refused the session.
#define NET64_REASON_REFUSED 8

// The other node has ended.
#define NET64_REASON_NODE_LEFT 9

// One of the two nodes took too long.
#define NET64_REASON_TIMED_OUT 10

// An operator has closed the session.
#define NET64_REASON_KICKED 11

// The client talks to another host, which can no longer relay it.
#define NET64_REASON_HOST_LOST 12

// The router's table was full, and the session made way for a new one.
#define NET64_REASON_EVICTED 13

// The node is on another host.
#define NET64_STATE_UNKNOWN 0

// The node gets new sessions.
#define NET64_STATE_SERVING 1

// The node has said that it is not ready.
#define NET64_STATE_NOT_READY 2

// The node has stopped reading its packets.
#define NET64_STATE_STALLED 3

// The node has been drained, or another has taken over from it.
#define NET64_STATE_DRAINING 4

// The inbox spins for a moment before it sleeps, if packets have lately arrived within that moment.
#define NET64_WAIT_ADAPTIVE 0

// The inbox never sleeps, so its thread needs a core of its own.
#define NET64_WAIT_SPIN 1

// The inbox sleeps as soon as it is empty.
#define NET64_WAIT_SLEEP 2

// A receive fails with EAGAIN instead of waiting. So does a send, if the router is stuck.
#define NET64_NONBLOCK 1

// Only net64_socket_accept() and net64_socket_admit() let a client in. Until then, sending it more than three times as
// much as it has sent fails with EACCES. Sending to it when it has no session fails with ENOTCONN, unless its address
// is a broadcast or multicast one.
#define NET64_MANUAL_ACCEPT 2

// Sends are held back until net64_socket_flush(), or until a receive has to fetch more packets from the router.
#define NET64_BUFFERED 4

// The receiving half of a node.
typedef struct net64_inbox net64_inbox;

// The sending half of a node. Each call is queued, and the router sees it after the next net64_flush(). A send that
// finds the outbox full waits for the router to catch up, and fails if that makes no room in a quarter of a second.
typedef struct net64_outbox net64_outbox;

// The rooms of one node. Each room of a pool is on one node at a time, and its players are brought there. When the node is
// drained, its rooms move to another with their players. Messages and states that start with the byte 255 and "N64room"
// belong to the rooms.
typedef struct net64_rooms net64_rooms;

// Stands in for a bound UDP socket. Each datagram is copied once.
typedef struct net64_socket net64_socket;

// Says when each tick is due. The times do not drift, however long each tick takes.
typedef struct net64_ticks net64_ticks;

// How a node attaches. Start from a struct of zeros, which gives the defaults.
typedef struct net64_options {
  // The port to serve. Zero means any free port or, for a pool, the router's first port.
  uint16_t port;
  // Whether to share the port with other nodes.
  bool pool;
  // Whether to stay out of messages and hand-offs. A socket always does.
  bool unlisted;
  // Whether to get no new sessions, as after `net64 drain`.
  bool draining;
  // How to wait for events: one of the NET64_WAIT_ constants.
  uint8_t wait;
  // How long to wait for a router to start. Zero means for ever.
  uint32_t timeout_ms;
  // How long to wait for another router after the node's own has gone, before a receive fails. Zero means for ever.
  uint32_t rejoin_timeout_ms;
  // The most packets in a batch. Zero means all that the router keeps for the node.
  uint32_t max_batch;
  // The name by which `net64 status` and other nodes know this one, of up to 60 bytes. Null means the program's name.
  const char *name;
  // The path of the router's socket. Null means the variable NET64_CONTROL, or else the usual paths.
  const char *control;
  // Whether a session stays open for as long as the node sends to it, even if its client is silent. A socket's does.
  bool keep_while_sending;
  // Whether to take over from the node that owns the port or, in a pool, that has this name. That node keeps its sessions,
  // and gets no new ones.
  bool takeover;
  // Whether a new client of `port` must first return a cookie, which shows that it is at its address. Its side is
  // net64_answer_challenge().
  bool cookies;
  // Whether to serve on ordinary sockets, with no router. NET64_STANDALONE=1 in the environment does the same, and on
  // systems other than Linux every node does.
  bool standalone;
  // Whether to get NET64_NODE_JOINED and NET64_NODE_LEFT for every other node.
  bool watch_nodes;
  // Whether to pin the thread that attaches to `core`. Only Linux pins.
  bool pin;
  // The core to pin to.
  uint16_t core;
  // Further ports to own or share, such as one for queries, up to the first zero. A node has at most eight in all.
  uint16_t other_ports[8];
  // Reserved for later releases. It must be zeros.
  uint64_t reserved[5];
} net64_options;

// Something that happened. Fields that its kind does not have are zero. Skip the kinds that you do not know.
typedef struct net64_event {
  // What happened: NET64_OPENED, NET64_PACKET and so on.
  uint32_t kind;
  // Why it happened: one of the NET64_REASON_ constants.
  uint32_t reason;
  // The session's address. It is safe to keep: once the session has closed, it names nobody.
  uint64_t session;
  // Another node's address. It is safe to keep: once that node has left, it names nobody.
  uint64_t node;
  // The event's bytes, which are read-only. They are valid until net64_next() returns false or net64_recv() is called
  // again.
  const void *data;
  // The length of `data`.
  size_t len;
  // When the router took the packet in, on CLOCK_MONOTONIC.
  uint64_t arrived_ns;
  // How many of this node's messages the node that left had not read.
  uint64_t unread;
  // A number that is higher for each new owner of a key.
  uint64_t fence;
  // What net64_set_context() has set for the session.
  void *context;
  uint64_t reserved[1];
  // How many bytes of `peer` have been written.
  socklen_t peer_len;
  // The client's address. A link-local IPv6 client's has the index of its interface in `sin6_scope_id`.
  struct sockaddr_storage peer;
} net64_event;

// The address to which a packet came, and its TOS. A socket gives these with IP_PKTINFO and IP_RECVTOS.
typedef struct net64_packet_info {
  // The packet's TOS, or for IPv6 its traffic class. The upper six bits are its DSCP, and the lower two its ECN.
  uint8_t tos;
  // How many bytes of `local` have been written.
  socklen_t local_len;
  // The server's address that the client used. For a packet that was sent to a broadcast or multicast address, it is
  // the address from which replies come, or an unspecified one if the kernel will choose it.
  struct sockaddr_storage local;
  // When the router took the packet in, on CLOCK_MONOTONIC. Only a socket sets this: an event has its own.
  uint64_t arrived_ns;
  uint64_t reserved[3];
} net64_packet_info;

// A node, as net64_nodes() lists it. Its state and its sessions are as of at most a second ago.
typedef struct net64_node_info {
  // The node's address.
  uint64_t id;
  // How many sessions the node has, or -1 if it is on another host.
  int64_t sessions;
  // The node's first port.
  uint16_t port;
  // How the node is doing: one of the NET64_STATE_ constants.
  uint8_t state;
  // The node's name, with a NUL after it.
  char name[61];
  uint64_t reserved[4];
} net64_node_info;

// How many packets were lost on this host since the node attached. No packet is in two fields, and the counts go on
// across a restart or an upgrade of the router. `net64 status` shows the reasons.
typedef struct net64_losses {
  // The packets of this node's sessions that it never saw.
  uint64_t received;
  // The datagrams and messages that the node had sent, and that the router then dropped.
  uint64_t sent;
  // The datagrams that the outbox had no room for, and those that a socket was given while there was no router.
  uint64_t refused;
  // The packets for this node's port that were dropped before they were known to be any node's, such as first packets.
  uint64_t port;
  // The packets that XDP or the device dropped, whose port is not known. An isolated node is not told of them.
  uint64_t router;
  uint64_t reserved[4];
} net64_losses;

// The game's side of its rooms. Only `can_move` may be null. None of these may throw, or use the rooms or the outbox.
typedef struct net64_room_calls {
  // What `open` is given.
  void *context;
  // Makes a room, or returns null to refuse. `state` is null for a new room, and otherwise what `save` gave on another node.
  void *(*open)(void *context, const char *name, const void *state, size_t len);
  // A player has come in, with the greeting that was given to net64_rooms_join().
  void (*enter)(void *room, uint64_t session, const void *greeting, size_t len);
  // A player has sent a packet, which was given to net64_rooms_deliver() on whichever node.
  void (*receive)(void *room, uint64_t session, const void *payload, size_t len);
  // A player has gone.
  void (*leave)(void *room, uint64_t session);
  // Returns all that another node needs to go on with the room, and writes its length to `len`. It is copied at once.
  const void *(*save)(void *room, size_t *len);
  // Says whether the room may move now.
  bool (*can_move)(void *room);
  // Frees a room, which has lost its last player or has moved.
  void (*close)(void *room);
  // Reserved for later releases. It must be zeros.
  uint64_t reserved[4];
} net64_room_calls;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the version of the library that is loaded, such as "0.1.0".
const char *net64_version(void);

// Describes the last failure on this thread. The text is valid until this thread calls net64_last_error() again.
const char *net64_last_error(void);

// For a client of a node that has `cookies`. If the datagram is a challenge, this turns it into the answer to send back,
// and returns 1. Otherwise it returns 0.
int net64_answer_challenge(void *datagram,
                           size_t len);

// Attaches to the router, and writes the two halves of the node to `inbox` and `outbox`. If no router is running, this
// waits for one. The port is served until both halves are freed.
int net64_attach(const struct net64_options *options, struct net64_inbox **inbox, struct net64_outbox **outbox);

// Frees an inbox. A null pointer does nothing.
void net64_inbox_free(struct net64_inbox *inbox);

// Returns the port that the node serves.
int net64_inbox_port(const struct net64_inbox *inbox);

// Returns a new file descriptor for poll(). When it is readable, call net64_recv() with a time-out of zero. It stays
// readable until that returns 0. Ask for it between batches. Never read from it, and close it when you are done.
// On Windows it is a SOCKET, for WSAPoll().
int net64_inbox_descriptor(struct net64_inbox *inbox);

// Returns 1 if the node has a router, and 0 while it waits for the next. Ask between batches.
int net64_is_attached(struct net64_inbox *inbox);

// Sets the `context` of the session's further events, which is a place for your own data. NET64_CLOSED and NET64_HANDED_OFF
// are the last to have it. After net64_close(), which brings no event, set it to null.
int net64_set_context(struct net64_inbox *inbox,
                      uint64_t session,
                      void *context);

// Takes one batch of events, which you then read with net64_next(). A batch has a bounded size. If you have not read
// all of the last batch, the rest of that is the next one.
//
// This waits for up to `timeout_us` microseconds, or for ever if that is negative. It returns 1 if there is a batch. It
// returns 0 if the time is up, if a signal handler has interrupted the wait, or if the outbox needs a flush, as when
// the node has just moved to another router.
int net64_recv(struct net64_inbox *inbox, int64_t timeout_us);

// Writes the batch's next event to `event`, and returns true. At the end of the batch it returns false, and gives the
// batch's frames back to the router.
bool net64_next(struct net64_inbox *inbox, struct net64_event *event);

// Writes the local address and the TOS of the event that net64_next() has just given. It fails with NET64_E_INVALID
// unless that event is NET64_PACKET, NET64_OPENED or NET64_NEW_ADDRESS.
int net64_event_info(const struct net64_inbox *inbox, struct net64_packet_info *info);

// Lists the nodes, this one among them. It writes the first `room` to `nodes`, and returns how many there are.
int net64_nodes(struct net64_outbox *outbox, struct net64_node_info *nodes, size_t room);

// Says whether the node can do its job. While it cannot, the router's readiness check fails, and a node that this one has
// taken over from gets the new clients again.
int net64_set_ready(struct net64_outbox *outbox,
                    bool is_ready);

// Has the router give this node no new sessions, or give it some again. NET64_DRAINING or NET64_SERVING follows.
int net64_set_draining(struct net64_outbox *outbox, bool is_draining);

// Returns this node's address.
uint64_t net64_id(struct net64_outbox *outbox);

// Returns the address of a node that has this name, or zero if there is none.
uint64_t net64_find(struct net64_outbox *outbox, const char *name);

// Asks for NET64_NODE_LEFT when `node` ends. Sending that node a message has the same effect.
int net64_watch_node(struct net64_outbox *outbox, uint64_t node);

// Queues a message for another node. The recipient gets this node's messages once each and in order. If it ends first,
// NET64_NODE_LEFT says how many it had not read. While it has too many unread, this fails with NET64_E_FULL.
int net64_send_message(struct net64_outbox *outbox, uint64_t node, const void *payload, size_t len);

// Queues a message for the node that net64_find() gives for `name`. Unless `to` is null, it writes that node's address there.
int net64_send_message_to(struct net64_outbox *outbox,
                          const char *name,
                          const void *payload,
                          size_t len,
                          uint64_t *to);

// Begins to pass an accepted session to another node of the pool. NET64_FENCED follows, and in the end NET64_HANDED_OFF
// or NET64_STAYED. Keep the session's state until one of those two.
int net64_begin_hand_off(struct net64_outbox *outbox, uint64_t session, uint64_t node);

// Gives a session's state to the node that is to take it. Call this once, after NET64_FENCED.
int net64_hand_off(struct net64_outbox *outbox, uint64_t session, const void *state, size_t len);

// Turns down a session that another node has offered, which then stays with that node.
int net64_refuse(struct net64_outbox *outbox, uint64_t session);

// Asks to own a key among the nodes of this host or cluster, now or whenever it becomes free. NET64_OWNER reports each owner.
int net64_claim_key(struct net64_outbox *outbox,
                    const char *key);

// Gives up a key that this node owns, or stops competing for one that it has claimed.
int net64_release_key(struct net64_outbox *outbox, const char *key);

// Asks for NET64_OWNER for each key that starts with the prefix and has an owner, and then for each change.
int net64_watch_keys(struct net64_outbox *outbox, const char *prefix);

// Undoes a call of net64_watch_keys() with the same prefix.
int net64_unwatch_keys(struct net64_outbox *outbox, const char *prefix);

// Flushes an outbox, and frees it. A null pointer does nothing.
void net64_outbox_free(struct net64_outbox *outbox);

// Hands all that is queued to the router. Call it after each batch or tick.
int net64_flush(struct net64_outbox *outbox);

// Writes the node's counts of lost packets to `losses`.
int net64_get_losses(struct net64_outbox *outbox, struct net64_losses *losses);

// Returns the most bytes in a datagram, a message or a session's state.
int net64_max_payload(struct net64_outbox *outbox);

// Sets the TOS, or for IPv6 the traffic class, of every datagram that is queued from now on, as IP_TOS does for a
// socket. It starts as zero. This makes no system call, so you may change it for each send.
int net64_set_tos(struct net64_outbox *outbox, int tos);

// Returns what net64_set_tos() has set.
int net64_get_tos(struct net64_outbox *outbox);

// Forbids or allows fragmenting the datagrams that are queued from now on. By default it is allowed. While it is
// forbidden, a datagram that is too long for its path is dropped, and the call that queues it still succeeds.
int net64_set_dont_fragment(struct net64_outbox *outbox, bool dont_fragment);

// Returns 1 if net64_set_dont_fragment() has forbidden fragmenting, and otherwise 0.
int net64_get_dont_fragment(struct net64_outbox *outbox);

// Queues a copy of `payload` as a datagram for the session's client.
int net64_send(struct net64_outbox *outbox, uint64_t session, const void *payload, size_t len);

// Queues a datagram as net64_send() does, but gives this one another TOS than net64_set_tos() has set.
int net64_send_tos(struct net64_outbox *outbox, uint64_t session, const void *payload, size_t len, int tos);

// Queues a datagram that `write` puts straight into the frame that the NIC will read, which saves a copy.
//
// `write` is given `context` and a buffer of `max_len` bytes, and returns how many of them it filled. It must neither
// throw an exception nor use the outbox.
int net64_send_with(struct net64_outbox *outbox,
                    uint64_t session,
                    size_t max_len,
                    size_t (*write)(void *context, void *buffer, size_t max_len),
                    void *context);

// Sends one reply to a pending session, even if it is more than three times what that session has sent. Use this only
// when you know that the client is real, as when a server browser has just returned your challenge.
int net64_send_vouched(struct net64_outbox *outbox, uint64_t session, const void *payload, size_t len);

// Queues the same datagram for each of the sessions, and returns how many it was queued for. The payload is written only
// once. A session for which net64_send() would fail is left out.
int net64_broadcast(struct net64_outbox *outbox,
                    const uint64_t *sessions,
                    size_t count,
                    const void *payload,
                    size_t len);

// Declares that a pending session's client is real, or takes a session that another node has offered.
int net64_accept(struct net64_outbox *outbox, uint64_t session);

// Accepts a session without declaring that its client is real. Use this if your handshake can be forged. The session
// can be sent any amount, and is safe from floods only after a few seconds of traffic in both directions.
int net64_admit(struct net64_outbox *outbox, uint64_t session);

// Ends a session, after the datagrams that are already queued for it.
int net64_close(struct net64_outbox *outbox, uint64_t session);

// Sends a datagram to any address that you trust, and opens an accepted session with that address. NET64_CONNECTED or
// NET64_UNREACHABLE follows, unless the node has already accepted a session with it. The address may be a broadcast or
// multicast one, and whoever answers then opens a session of their own.
int net64_send_first(struct net64_outbox *outbox,
                     const struct sockaddr *peer,
                     socklen_t peer_len,
                     const void *payload,
                     size_t len);

// Sends as net64_send_first() does, from `source`, which must be an address that the router serves. Its port is ignored.
// Use this to answer a client whose session has ended, from the address that net64_event_info() gave.
int net64_send_first_from(struct net64_outbox *outbox,
                          const struct sockaddr *source,
                          socklen_t source_len,
                          const struct sockaddr *peer,
                          socklen_t peer_len,
                          const void *payload,
                          size_t len);

// Sends as net64_send_first() does, from another of the node's ports than its first.
int net64_send_first_from_port(struct net64_outbox *outbox,
                               uint16_t port,
                               const struct sockaddr *peer,
                               socklen_t peer_len,
                               const void *payload,
                               size_t len);

// Returns 1 if the router places the sessions of this node's pool by tokens, and otherwise 0.
int net64_pool_has_tokens(struct net64_outbox *outbox);

// Sends a datagram to the address in a session's last NET64_NEW_ADDRESS, so that the client can prove that it is there.
// The router sends at most three times the bytes that came from that address.
int net64_challenge_address(struct net64_outbox *outbox,
                            uint64_t session,
                            const struct sockaddr *peer,
                            socklen_t peer_len,
                            const void *payload,
                            size_t len);

// Sends the session's replies, from now on, to the address in its last NET64_NEW_ADDRESS. Do this only for a packet that
// you have authenticated.
int net64_confirm_address(struct net64_outbox *outbox,
                          uint64_t session,
                          const struct sockaddr *peer,
                          socklen_t peer_len);

// Starts with no room, and writes the handle to `rooms`. It keeps a copy of `calls`.
int net64_rooms_new(struct net64_outbox *outbox, const struct net64_room_calls *calls, struct net64_rooms **rooms);

// Closes every room, and frees the handle. A null pointer does nothing.
void net64_rooms_free(struct net64_rooms *rooms);

// Takes in the event that net64_next() has just given. Call it for every one. It returns 1 if the event was only the rooms'
// own business, and otherwise 0.
int net64_rooms_handle(struct net64_rooms *rooms,
                       const struct net64_inbox *inbox,
                       struct net64_outbox *outbox);

// Goes on with the moves and the joins that have had to wait. Call it on every tick.
int net64_rooms_tick(struct net64_rooms *rooms, struct net64_outbox *outbox);

// Accepts a session, and brings it into the room of this name: here if no node has that, and else on the node that has.
int net64_rooms_join(struct net64_rooms *rooms,
                     struct net64_outbox *outbox,
                     uint64_t session,
                     const char *name,
                     const void *greeting,
                     size_t len);

// Takes a session out of its room. Call it before you close one, or let it join another.
int net64_rooms_leave(struct net64_rooms *rooms, struct net64_outbox *outbox, uint64_t session);

// Gives a packet to its session's room, even if that is moving. It does nothing for a session that is in no room.
int net64_rooms_deliver(struct net64_rooms *rooms,
                        struct net64_outbox *outbox,
                        uint64_t session,
                        const void *payload,
                        size_t len);

// Returns the room that a session is in, or null if it is in none or that is moving.
void *net64_room_of(struct net64_rooms *rooms, uint64_t session);

// Has a room of this node's move to another node of the pool. If that node refuses it or has left, the room stays.
int net64_rooms_hand_off(struct net64_rooms *rooms, const char *name, uint64_t node);

// Returns 1 if no room is here and no player is on the way in or out, so that a draining node may end. Otherwise it returns 0.
int net64_rooms_is_empty(const struct net64_rooms *rooms);

// Calls `visit` for each room that runs here, with its members. That may use the outbox, but not `rooms`.
int net64_rooms_each(struct net64_rooms *rooms, void (*visit)(void *context,
                                                              void *room,
                                                              const uint64_t *members,
                                                              size_t count), void *context);

// Calls `visit` for each room of the pool, with the node that has it. That may not use `rooms`.
int net64_rooms_directory(const struct net64_rooms *rooms,
                          void (*visit)(void *context, const char *name, uint64_t node),
                          void *context);

// Attaches to the router, and returns a socket, or null if that fails. If no router is running, this waits for one.
struct net64_socket *net64_socket_open(const struct net64_options *options);

// Returns another handle of the same socket, as dup() does, or null if that fails.
struct net64_socket *net64_socket_clone(const struct net64_socket *socket);

// Frees a handle, which no other thread may be using. The last one gives the port up. A null pointer does nothing.
void net64_socket_free(struct net64_socket *socket);

// Returns the port that the socket serves.
int net64_socket_port(const struct net64_socket *socket);

// Writes the socket's own address, as getsockname() does.
int net64_getsockname(const struct net64_socket *socket, struct sockaddr *address, socklen_t *len);

// Sets the socket's flags to any combination of NET64_NONBLOCK, NET64_MANUAL_ACCEPT and NET64_BUFFERED.
int net64_socket_set_flags(const struct net64_socket *socket, uint32_t flags);

// Makes a receive fail with EAGAIN once it has waited this long. Zero means that it waits for ever.
int net64_socket_set_read_timeout(const struct net64_socket *socket, uint64_t microseconds);

// Sets the TOS, or for IPv6 the traffic class, of every datagram that is sent from now on, as IP_TOS does.
int net64_socket_set_tos(const struct net64_socket *socket, int tos);

// Returns what net64_socket_set_tos() has set.
int net64_socket_get_tos(const struct net64_socket *socket);

// Returns 1 if net64_socket_set_dont_fragment() has forbidden fragmenting, and otherwise 0.
int net64_socket_get_dont_fragment(const struct net64_socket *socket);

// Forbids or allows fragmenting the datagrams that are sent from now on, as net64_set_dont_fragment() does for an
// outbox.
int net64_socket_set_dont_fragment(const struct net64_socket *socket, bool dont_fragment);

// Fails, once, if a datagram could not be sent to an address that had no session. With no route, errno is ENETUNREACH.
// The router finds such a failure only after the send has returned.
int net64_socket_take_error(const struct net64_socket *socket);

// Returns a new file descriptor for poll(), which stays readable until a receive fails with EAGAIN. About ten times a
// second it is readable with nothing to receive, so set NET64_NONBLOCK. Never read from it, and close it when you are done.
int net64_socket_descriptor(const struct net64_socket *socket);

// Receives a datagram as recvfrom() does. `from` and `from_len` may both be null. A signal handler makes a waiting
// call fail with EINTR, unless the handler has SA_RESTART and the socket has no read time-out.
ssize_t net64_recvfrom(const struct net64_socket *socket,
                       void *buffer,
                       size_t len,
                       struct sockaddr *from,
                       socklen_t *from_len);

// Receives as net64_recvfrom() does, but leaves the datagram for the next call, as MSG_PEEK does.
ssize_t net64_peekfrom(const struct net64_socket *socket,
                       void *buffer,
                       size_t len,
                       struct sockaddr *from,
                       socklen_t *from_len);

// Receives as net64_recvfrom() does, and also writes the datagram's local address and TOS to `info`.
ssize_t net64_recvfrom_info(const struct net64_socket *socket,
                            void *buffer,
                            size_t len,
                            struct sockaddr *from,
                            socklen_t *from_len,
                            struct net64_packet_info *info);

// Sends a datagram as sendto() does. If the address has no session this opens one, and the replies come to this socket.
ssize_t net64_sendto(const struct net64_socket *socket,
                     const void *payload,
                     size_t len,
                     const struct sockaddr *to,
                     socklen_t to_len);

// Sends as net64_sendto() does, but gives this one datagram another TOS than net64_socket_set_tos() has set.
ssize_t net64_sendto_tos(const struct net64_socket *socket,
                         const void *payload,
                         size_t len,
                         const struct sockaddr *to,
                         socklen_t to_len,
                         int tos);

// Sends a datagram to an address that you trust, such as a master server's. The session with that address is opened if
// need be and admitted, even with NET64_MANUAL_ACCEPT.
ssize_t net64_socket_send_first(const struct net64_socket *socket,
                                const void *payload,
                                size_t len,
                                const struct sockaddr *to,
                                socklen_t to_len);

// Declares that the client at this address is real, which keeps it safe from floods. It fails with ENOTCONN if the address
// has no session, or has only brought another address's token.
int net64_socket_accept(const struct net64_socket *socket,
                        const struct sockaddr *peer,
                        socklen_t peer_len);

// Lets a client in as net64_socket_accept() does, but does not vouch for it. Use this if your handshake can be forged.
int net64_socket_admit(const struct net64_socket *socket, const struct sockaddr *peer, socklen_t peer_len);

// Returns 1 if another address's token has come from `peer`, and writes that address to `old` as net64_recvfrom() writes
// a sender's. Otherwise it returns 0.
int net64_socket_moved_from(const struct net64_socket *socket,
                            const struct sockaddr *peer,
                            socklen_t peer_len,
                            struct sockaddr *old,
                            socklen_t *old_len);

// Moves the session whose token has come from `peer` to that address, and accepts it. Anybody who has seen a token can
// send it, so first make sure that this is the same player.
int net64_socket_confirm_address(const struct net64_socket *socket, const struct sockaddr *peer, socklen_t peer_len);

// Ends the sessions with this address, if there are any.
int net64_socket_close(const struct net64_socket *socket, const struct sockaddr *peer, socklen_t peer_len);

// Writes the socket's counts of lost packets to `losses`.
int net64_socket_losses(const struct net64_socket *socket, struct net64_losses *losses);

// Hands buffered sends to the router.
int net64_socket_flush(const struct net64_socket *socket);

// Starts now, with tick zero. A rate of zero counts as one.
struct net64_ticks *net64_ticks_new(uint32_t per_second);

// Frees the ticks. A null pointer does nothing.
void net64_ticks_free(struct net64_ticks *ticks);

// Returns the microseconds until the next tick, as a time-out for net64_recv(). That is zero if the tick is due.
int64_t net64_ticks_timeout(const struct net64_ticks *ticks);

// Returns true if the next tick is due, and writes its number to `tick` unless that is null. A loop that has fallen behind
// gets its ticks in a row. One that is more than a quarter of a second behind goes on from now.
bool net64_ticks_take(struct net64_ticks *ticks,
                      uint64_t *tick);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NET64_H */
