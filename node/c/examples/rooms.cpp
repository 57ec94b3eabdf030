// A chat room on the event layer. Rooms share a port. "go ROOM" takes a guest to another, with the count of its lines.
//
//   c++ -std=c++17 rooms.cpp $(pkg-config --cflags --libs net64) -o rooms && ./rooms NAME

#include <net64.h>

#include <cstring>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace {

void check(int result) {
    if (result < 0) throw std::runtime_error(net64_last_error());
}

class Room {
public:
    Room(std::string name, net64_outbox *out) : name_(std::move(name)), out_(out) {}

    void handle(const net64_event &event) {
        const std::string_view data(static_cast<const char *>(event.data), event.len);
        switch (event.kind) {
        case NET64_PACKET:
            hear(event.session, data);
            break;
        case NET64_FENCED:
            check(net64_hand_off(out_, event.session, &lines_[event.session], sizeof(uint64_t)));
            break;
        case NET64_OFFERED:
            if (data.size() != sizeof(uint64_t)) return check(net64_refuse(out_, event.session));
            std::memcpy(&lines_[event.session], data.data(), data.size());
            check(net64_accept(out_, event.session));
            say(event.session, "came in");
            break;
        case NET64_HANDED_OFF:
        case NET64_CLOSED:
            lines_.erase(event.session);
            break;
        default:
            break;
        }
    }

private:
    void hear(uint64_t session, std::string_view line) {
        // A real game accepts only after a handshake, because a source address can be forged.
        if (lines_[session]++ == 0) check(net64_accept(out_, session));
        if (line.substr(0, 3) != "go ") return say(session, line);
        const uint64_t room = net64_find(out_, std::string(line.substr(3)).c_str());
        if (net64_begin_hand_off(out_, session, room) < 0) say(session, "found no way out");
    }

    void say(uint64_t session, std::string_view words) {
        const std::string text = name_ + " #" + std::to_string(lines_[session]) + ": " + std::string(words.substr(0, 1000));
        std::vector<uint64_t> guests;
        for (const auto &guest : lines_) guests.push_back(guest.first);
        // A line that cannot be sent now is lost, as it would be on a socket.
        net64_broadcast(out_, guests.data(), guests.size(), text.data(), text.size());
    }

    std::string name_;
    net64_outbox *out_;
    std::unordered_map<uint64_t, uint64_t> lines_;
};

}  // namespace

int main(int argc, char **argv) try {
    net64_options options{};
    options.pool = true;
    options.name = argc > 1 ? argv[1] : "lobby";
    net64_inbox *inbox;
    net64_outbox *out;
    check(net64_attach(&options, &inbox, &out));
    const std::unique_ptr<net64_inbox, decltype(&net64_inbox_free)> inbox_owner(inbox, net64_inbox_free);
    const std::unique_ptr<net64_outbox, decltype(&net64_outbox_free)> out_owner(out, net64_outbox_free);
    std::cout << options.name << " is open on port " << net64_inbox_port(inbox) << std::endl;

    Room room(options.name, out);
    while (true) {
        check(net64_recv(inbox, -1));
        net64_event event;
        while (net64_next(inbox, &event)) room.handle(event);
        net64_flush(out);
    }
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
