// An echo server on Mono, which adds each client's address to its reply. It waits in a task if it is given a second
// argument, and otherwise as LiteNetLib does.

using System;
using System.Net;
using System.Net.Sockets;
using System.Text;

static class Echo {
    static void Main(string[] arguments) {
        var server = new UdpClient(int.Parse(arguments[0])) { Ttl = 255, DontFragment = true };
        Console.WriteLine("listening");
        while (true) {
            IPEndPoint from = null;
            byte[] request;
            if (arguments.Length > 1) {
                var result = server.ReceiveAsync().Result;
                request = result.Buffer;
                from = result.RemoteEndPoint;
            } else if (server.Available > 0 || server.Client.Poll(500000, SelectMode.SelectRead)) {
                request = server.Receive(ref from);
            } else {
                continue;
            }
            var reply = Encoding.UTF8.GetBytes(Encoding.UTF8.GetString(request) + " from " + from);
            server.Send(reply, reply.Length, from);
        }
    }
}
