"""An echo server on asyncio, which adds each client's address to its reply."""

import asyncio
import sys


class Echo(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport
        print("listening", flush=True)

    def datagram_received(self, data, addr):
        self.transport.sendto(data + f" from {addr[0]}:{addr[1]}".encode(), addr)


async def main():
    await asyncio.get_running_loop().create_datagram_endpoint(Echo, local_addr=("0.0.0.0", int(sys.argv[1])))
    await asyncio.Event().wait()


asyncio.run(main())
