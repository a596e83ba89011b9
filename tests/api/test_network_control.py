"""`publish` and `set_network`, on a sandbox that is running."""

import socket
import subprocess

import pytest

import cerco
from servers import Greeter, serving

SERVER = """
import socket, sys
with socket.create_server(("127.0.0.1", 8000)) as server:
    print(flush=True)
    server.accept()[0].sendall(sys.argv[1].encode())
"""
CLIENT = """
import socket, sys
client = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
print(client.recv(8).decode(), end="", flush=True)
if sys.argv[2:]:
    client.recv(1)
"""


@pytest.fixture(params=[False, True], ids=["ordinary", "disposable"])
def start(here, need, request):
    need("bwrap")
    return lambda policy=None: cerco.Sandbox(policy, backend="bubblewrap", disposable=request.param)


def test_two_sandboxes_publish_the_same_port(start):
    with start() as one, start() as other:
        for box in (one, other):
            argv = ["python3", "-c", SERVER, box.run_id]
            with box.popen(argv, stdout=subprocess.PIPE) as server:
                server.stdout.readline()
                with socket.create_connection(("127.0.0.1", box.publish(8000))) as client:
                    assert client.recv(100).decode() == box.run_id
        ports = [box.publish(8000) for box in (one, one, other)]
        assert ports[0] == ports[1] != ports[2]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", ports[0]))
    with pytest.raises(cerco.SandboxClosedError):
        one.publish(8000)


def test_going_offline_cuts_open_connections_and_refuses_new_ones(start):
    with serving(Greeter) as server:
        client = ["python3", "-c", CLIENT, str(server.port)]
        with start(cerco.Policy(network={"allow": [f"localhost:{server.port}"]})) as box:
            with box.popen([*client, "stay"], stdout=subprocess.PIPE) as staying:
                assert staying.stdout.readline() == b"welcome\n"
                box.set_network(allow=[])
                staying.wait(30)
            assert (box.run(client).stdout, len(server.seen)) == (b"", 1)
            box.set_network()
            assert box.run(client).stdout == b"welcome\n"


def test_a_sandbox_that_began_offline_can_be_given_a_host_but_not_a_denied_one(start):
    with serving(Greeter) as wanted, serving(Greeter) as denied:
        hosts = [f"localhost:{each.port}" for each in (wanted, denied)]
        for policy in (None, cerco.Policy(network={"deny": hosts[1:]})):
            with start(policy) as box:
                box.set_network(hosts, deny=[] if policy else hosts[1:])
                said = [box.run(["python3", "-c", CLIENT, str(s.port)]) for s in (wanted, denied)]
                assert ([each.stdout for each in said], denied.seen) == ([b"welcome\n", b""], [])


def test_a_fork_of_a_sandbox_that_went_offline_is_offline(here):
    with serving(Greeter) as server:
        policy = cerco.Policy(network={"allow": [f"localhost:{server.port}"]})
        with cerco.Sandbox(policy, disposable=True) as box:
            for allow, expected in ((None, b"welcome\n"), ([], b"")):
                box.set_network(allow)
                with box.fork() as other:
                    said = other.run(["python3", "-c", CLIENT, str(server.port)])
                    assert said.stdout == expected


def test_bad_hosts_and_ports_are_refused(here):
    with cerco.Sandbox() as box:
        for work in (
            lambda: box.set_network("example.com"),
            lambda: box.set_network(["http://a b"]),
            lambda: box.publish(0),
            lambda: box.publish("80"),
        ):
            with pytest.raises(cerco.UsageError):
                work()
