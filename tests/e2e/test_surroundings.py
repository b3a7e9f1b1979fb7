"""Where programs run: containers, crowded cores, and processes with no use for RDMA."""

import os
import socket
import sys
from pathlib import Path

import pytest

from tests.harness.applications import ucx_command
from tests.harness.lab import NOBODY, Host, result_rows, start_server

# A pingpong pair and an rping client. The container has only lo, so only RDMA reaches the server.
IN_CONTAINER = """
mount -t tmpfs tmpfs /run && mkdir /run/verbsd && mount --bind "$VERBSD_RUNTIME_DIR" /run/verbsd
unset VERBSD_RUNTIME_DIR
ip link set lo up
export LD_PRELOAD={shim}
ibv_rc_pingpong -g 1 -c &
until ss -Hltn | grep -q 18515; do sleep 0.1; done
ibv_rc_pingpong -g 1 -c 127.0.0.1
wait $!
VERBSD_DEVICES={transport}_wire1 rping -c -a {server} -C 3 -V -v
"""


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_an_application_in_a_rootless_container(own_hosts, transport):
    host, server = own_hosts
    start_server(server, "rping", "-s", "-a", "0.0.0.0")
    script = IN_CONTAINER.format(shim=host.lab.shim, transport=transport, server=server.ipv4)
    output = host.run(*NOBODY, "unshare", "--user", "--map-root-user", "--pid", "--kill-child",
                      "--mount", "--mount-proc", "--net", "sh", "-ec", script)
    assert output.count("1000 iters in") == 2 and "rdma-ping-2" in output
    assert host.counters()["local_pkts"] >= 2000
    assert server.counters(f"{transport}_wire2")["rdma_recvs"] == 6


def test_middleware_in_a_ci_job_with_no_root(user):
    def received():
        devices = user.report("counters").values()
        return sum(device["ports"]["1"]["rcvd_bytes"] for device in devices)

    user.ip("link set spare1 up")
    for command, more, expected in [
            ("fi_pingpong -p verbs -c -e rdm -I 50 -S 4096", "", "=50"),
            (ucx_command(), "-t tag_bw -s 4096 -n 100", "Final")]:
        server = start_server(user, *command.split())
        before = received()
        assert expected in user.start_rdma(*command.split(), user.ipv4, *more.split()).finish()
        server.finish()
        assert received() > before + 100 * 4096


DLVSYM_PROGRAM = """
import ctypes as c
libc = c.CDLL(None)
libc.dlvsym.restype = c.c_void_p
verbs = c.c_void_p(c.CDLL("libibverbs.so.1", c.RTLD_LOCAL)._handle)
def find(name, *types):
    return c.CFUNCTYPE(*types)(libc.dlvsym(verbs, name, b"IBVERBS_1.1"))
first = find(b"ibv_get_device_list", c.POINTER(c.c_void_p), c.c_void_p)(None)[0]
assert find(b"ibv_open_device", c.c_void_p, c.c_void_p)(first)
print(find(b"ibv_get_device_name", c.c_char_p, c.c_void_p)(first).decode())
"""


def test_a_program_that_loads_libibverbs_with_dlopen_and_dlvsym(own_hosts):
    assert own_hosts[0].start_rdma(sys.executable, "-c", DLVSYM_PROGRAM).finish() == "roce_wire1\n"


def test_programs_without_rdma_never_call_the_daemon(lab):
    host = Host(lab)
    host.runtime_dir.mkdir()
    (lab.dir / "seven.cc").write_text("int main() { return 7; }\n")
    script = (f"g++ seven.cc -o seven; ./seven; echo $?; exec 3>&- 384>&-; (echo a | tr a b); "
              f"{sys.executable} -c 'import os; os.closerange(3, 9999); os.system(\"echo c\")'")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as daemon:
        daemon.bind(str(host.runtime_dir / "control.sock"))
        daemon.listen()
        assert host.run("env", f"LD_PRELOAD={lab.shim}", "bash", "-c", script) == "7\nb\nc\n"
        with pytest.raises(BlockingIOError):
            daemon.accept()


@pytest.mark.parametrize("prefix, nice", [(["setsid"], -20), (["setsid", "timeout", 60], 0)])
def test_the_daemon_raises_the_priority_only_of_a_session_that_it_leads(lab, prefix, nice):
    host = Host(lab)
    host.netdev = "lo"
    host.start_daemon(prefix=prefix)
    host.start_rdma("ibv_devinfo").finish()
    group = Path(f"/proc/{host.report('status')['pid']}/autogroup")
    assert group.read_text().endswith(f" nice {nice}\n")


def test_more_spinning_programs_than_cores_all_finish(lab):
    """The four ib_write_lat processes poll plain memory, and so never yield their core."""
    host = Host(lab)
    host.netdev, host.prefix = "lo", ["taskset", "-c", min(os.sched_getaffinity(0))]
    host.start_daemon(prefix=["setpriv", "--bounding-set=-sys_nice"])
    clients = []
    for port, test in enumerate(["write_lat", "write_lat", "send_lat", "read_bw"], 7100):
        command = f"ib_{test} -x 1 -F -n 100 -p {port}".split()
        host.start_rdma(*command).until(lambda: f":{port}" in host.run("ss", "-Hltn"), "listening")
        clients.append(host.start_rdma(*command, "127.0.0.1"))
    assert [result_rows(client.finish())[0][1] for client in clients] == [100] * 4
