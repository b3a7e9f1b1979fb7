"""The applications that take longer, or that need more installed."""

import re
import subprocess

import pytest

from tests.harness import applications as app
from tests.harness.applications import ends_on, expect_traffic
from tests.harness.guests import Guest
from tests.harness.lab import run_pair, start_server, wait_for

RC = ["rc_bw", "rc_bi_bw", "rc_lat", "rc_rdma_read_bw", "rc_rdma_read_lat", "rc_rdma_write_bw",
      "rc_rdma_write_lat", "rc_rdma_write_poll_lat", "rc_compare_swap_mr", "rc_fetch_add_mr",
      "ver_rc_compare_swap", "ver_rc_fetch_add"]


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
@pytest.mark.parametrize("test", RC)
def test_qperf(pair, transport, test):
    ends = ends_on(transport, pair)
    with expect_traffic(ends, 1000):
        output = run_pair(*ends, "qperf", f"qperf {ends[0].ipv4} -cm1 -t 1 {test}",
                          server_ends=False)
    assert re.search(r"(bw|latency|msg_rate) += +[\d.]+ ", output), output


QPERF_WITHOUT_GID = [("uc_lat", "failed to modify QP to RTR"),
                     ("ud_lat", "failed to create address handle")]


def until_either_says(error, *ends):
    """Only the end that fails first is sure to say why: qperf may not pass that to the other."""
    wait_for(lambda: any(error in end.output for end in ends), f"'{error}' at either end", 120)


@pytest.mark.parametrize("test, error", QPERF_WITHOUT_GID)
def test_the_log_explains_why_qperf_has_no_uc_or_ud(pair, test, error):
    client, server = pair
    before = [len(host.daemon.output) for host in pair]
    serving = start_server(server, "qperf")
    calling = client.start_rdma("qperf", server.ipv4, test)
    calling.finish(1)
    until_either_says(error, calling, serving)
    assert any("RoCE needs a global route" in host.daemon.output[start:]
               for host, start in zip(pair, before))
    serving.stop()


@pytest.fixture(scope="module")
def newer():
    """The bin directory of conda-forge's programs, which bring their own rdma-core."""
    prefix = app.conda_forge()
    assert f"{prefix}/" in re.search(
        r"libibverbs.*", subprocess.check_output(["ldd", prefix / "bin/rping"], text=True))[0]
    return f"{prefix}/bin/"


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_newer_rdma_core(pair, newer, transport):
    ends = ends_on(transport, pair)
    common = f"-a {ends[0].ipv4} -C 10 -V -S 5000"
    with expect_traffic(ends, 20 * 5000):
        run_pair(*ends, f"{newer}rping -s {common}", f"{newer}rping -c {common}")


def test_newer_ucx(pair, newer):
    app.ucx_info(pair[0], newer)
    for test, size in app.UCX_TESTS:
        # See test_the_programs_own_faults_show_on_rxe_too.
        avoid = "UCX_TLS=ud_verbs " if test in ("ucp_put_bw", "ucp_get") else ""
        app.ucx_perftest(ends_on("roce", pair), test, size, avoid + newer)


@pytest.mark.parametrize("transport, endpoint", app.FABRIC_ENDPOINTS)
def test_newer_libfabric(pair, newer, transport, endpoint):
    """conda-forge's package has no fi_pingpong, so Debian's runs with conda-forge's library."""
    libraries = f"env LD_LIBRARY_PATH={newer}../lib "
    assert newer in pair[0].run(*libraries.split(), "sh", "-c", "ldd $(which fi_pingpong)")
    app.fi_pingpong(ends_on(transport, pair), endpoint, libraries)


def test_the_programs_own_faults_show_on_rxe_too(lab, newer):
    """Both ends are in the guest, so verbsd has no part in these."""
    guest = Guest(lab, lab.switch(), "--mem", "2048")

    def fails_with(error, server, client):
        serving = guest.start("sh", "-c", server)
        serving.until(guest.is_listening, "listening", 120)
        calling = guest.start("sh", "-c", client)
        try:
            until_either_says(error, calling, serving)
        finally:
            for process in (calling, serving):
                process.stop()
            wait_for(lambda: not guest.is_listening(), "the server to go")

    # qperf names its peer by LID alone, and uses the RDMA CM only for RC.
    for test, error in QPERF_WITHOUT_GID:
        fails_with(error, "exec qperf", f"exec qperf {guest.ipv4} {test}")
    # fio asks for no RNR retries.
    job = "exec fio --thread --name=job --ioengine=rdma --port=8998 --bs=4k --size=8m"
    fails_with("RNR retry counter exceeded", f"{job} --rw=read --iodepth=4",
               f"{job} --rw=write --iodepth=4 --verb=send --hostname={guest.ipv4}")
    # After a put, UCX 1.22 flushes with a READ of rkey 0xff, its own mark for having no such key.
    ucx = ("exec env UCX_TLS=rc_verbs,ud_verbs UCX_UD_VERBS_ETH_DGID_CHECK=n UCX_LOG_LEVEL=debug "
           f"stdbuf -oL {newer}ucx_perftest")
    # A run of a few small puts can end without that flush.
    puts = "-t ucp_put_bw -s 65536 -n 200 -w 1"
    fails_with("remote access error", ucx, f"{ucx} {guest.ipv4} {puts}")
