// An echo server on Java's channels, which adds each client's address to its reply. It waits in a selector if it is given a
// second argument, and otherwise in the receive.

import java.net.InetSocketAddress;
import java.nio.ByteBuffer;
import java.nio.channels.DatagramChannel;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;

public class Echo {
    public static void main(String[] arguments) throws Exception {
        var channel = DatagramChannel.open().bind(new InetSocketAddress(Integer.parseInt(arguments[0])));
        var selector = Selector.open();
        if (arguments.length > 1) {
            channel.configureBlocking(false).register(selector, SelectionKey.OP_READ);
        }
        System.out.println("listening");

        var buffer = ByteBuffer.allocate(2000);
        while (true) {
            var from = (InetSocketAddress) channel.receive(buffer.clear());
            if (from == null) {
                selector.select(key -> {});
            } else {
                buffer.put((" from " + from.getAddress().getHostAddress() + ":" + from.getPort()).getBytes());
                channel.send(buffer.flip(), from);
            }
        }
    }
}
