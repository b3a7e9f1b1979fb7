"""A Ceph cluster whose every message goes over RDMA: a monitor, and an OSD on each of two hosts."""

import os
import sys
import uuid

import pytest

from tests.harness.applications import ends_on, expect_traffic
from tests.harness.checked_traffic import TRANSPORTS
from tests.harness.daemon_tools import tool
from tests.harness.lab import MIB, ROOT

SIZE = 8 * MIB
CLUSTER = """\
[global]
fsid = {fsid}
mon_host = v2:{monitor}:3300
run_dir = {dir}
mon_data = {dir}/$name
osd_data = {dir}/$name
log_file = /dev/stderr
mon_cluster_log_to_file = false
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
mon_data_avail_crit = 0
osd_objectstore = memstore
osd_erasure_code_plugins =
osd_open_classes_on_start = false
osd_pool_default_size = 2
osd_pool_default_min_size = 2
osd_pool_default_pg_num = 1
osd_crush_chooseleaf_type = 0
ms_bind_msgr1 = false
ms_type = async+rdma
ms_async_rdma_receive_buffers = 2048
ms_async_rdma_receive_queue_len = 512
ms_async_rdma_send_buffers = 256
ms_async_rdma_buffer_size = 16384
"""
OF_TRANSPORT = {"roce": "ms_async_rdma_gid_idx = 1\n",
                "iwarp": "ms_async_rdma_type = iwarp\nms_async_rdma_cm = true\n"}


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_object_is_replicated_and_read_back(pair, lab, transport):
    server, client = ends = ends_on(transport, pair)
    cluster = CLUSTER.format(fsid=uuid.uuid4(), monitor=server.ipv4, dir=lab.dir)
    for host in ends:
        (lab.dir / host.name).write_text(
            f"{cluster}{OF_TRANSPORT[transport]}"
            f"ms_async_rdma_device_name = {transport}_{host.netdev}\n"
            f"[mon]\npublic_addr = {host.ipv4}\n[osd]\npublic_addr = {host.ipv4}\n")

    def start_daemon(host, kind, name, *options):
        (lab.dir / f"{kind}.{name}").mkdir()
        command = tool(f"ceph-{kind}"), "-c", lab.dir / host.name, "-i", name, *options
        host.start_rdma(*command, "--mkfs").finish()
        daemon = host.start_rdma(*command, "-f")
        lab.cleanup.callback(daemon.stop)
        return daemon

    def call(*words):
        client.start_rdma(sys.executable, ROOT / "tests/programs/ceph_client.py",
                          lab.dir / client.name, *words).finish()

    start_daemon(server, "mon", "a").until_it_says("is new leader")
    call("add", len(ends))
    for number, host in enumerate(ends):
        start_daemon(host, "osd", number, "--no-mon-config").until_it_says("booting -> active")

    source, copy = lab.dir / "source", lab.dir / "copy"
    source.write_bytes(os.urandom(SIZE))
    # One OSD shares the client's host, and what they exchange needs no packet.
    with expect_traffic(ends, SIZE):
        call("copy", source, copy)
    assert copy.read_bytes() == source.read_bytes()
