"""Short runs of rdma-core's programs, which check their own data."""

from tests.lab import run_pair, run_tool, wait_for


def rping(server, client, address=None, count=5, size=60000):
    common = f"-a {address or server.ipv4} -C {count} -V -S {size}"
    output = run_pair(server, client, f"rping -s {common}", f"rping -c -v {common}")
    assert f"rdma-ping-{count - 1}" in output


def pingpong(server, client, options=""):
    assert "iters in" in run_tool(server, client, f"ibv_rc_pingpong -g 1 -c -n 20 {options}")


def mckey(sender, receiver, family, group):
    receiving = receiver.start_rdma("mckey", "-m", group, "-b", getattr(receiver, family))
    wait_for(lambda: group in receiver.ip("maddr"), "the kernel to join the group")
    sender.start_rdma("mckey", "-m", group, "-b", getattr(sender, family), "-s").finish()
    assert "return status 0" in receiving.finish()
    wait_for(lambda: group not in receiver.ip("maddr"), "the kernel to leave the group")
