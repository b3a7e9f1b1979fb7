"""QEMU migrates a machine, and writes and reads a disk that tgt serves over iSER."""

import json
import os
import socket

import pytest

from tests.harness.applications import ends_on, expect_traffic
from tests.harness.checked_traffic import TRANSPORTS
from tests.harness.daemon_tools import tool
from tests.harness.lab import MIB, wait_for

SIZE = 16 * MIB


@pytest.fixture
def image(lab):
    path = lab.dir / "image"
    path.write_bytes(os.urandom(SIZE))
    return path


class Machine:
    """A stopped machine, and its monitor, which speaks QMP."""

    def __init__(self, host, lab, *options):
        ours, path = socket.socket(socket.AF_UNIX), lab.dir / host.name
        self.qemu = host.start_rdma("qemu-system-x86_64", "-accel", "tcg", "-m", "64", "-S",
                                    "-nodefaults", "-display", "none",
                                    "-qmp", f"unix:{path},server=on,wait=off", *options)
        lab.cleanup.callback(self.qemu.stop)
        with ours:
            wait_for(lambda: ours.connect_ex(str(path)) == 0, "QEMU's monitor")
            ours.settimeout(120)
            self.monitor = lab.cleanup.enter_context(ours.makefile("rw"))
        self.call("qmp_capabilities")

    def call(self, command, **arguments):
        print(json.dumps({"execute": command, "arguments": arguments}), file=self.monitor,
              flush=True)
        for message in map(json.loads, self.monitor):
            assert "error" not in message, self.qemu.output
            if "return" in message:
                return message["return"]
        pytest.fail(f"QEMU ended:\n{self.qemu.output}")

    def until_migrated(self):
        def status():
            return self.call("query-migrate").get("status")

        wait_for(lambda: status() in ("completed", "failed"), "the migration to end", 120)
        assert status() == "completed", self.qemu.output


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_migration(pair, lab, image, transport):
    server, client = ends = ends_on(transport, pair)
    uri, address, copy = f"rdma:{server.ipv4}:4444", 16 * MIB, lab.dir / "copy"
    destination = Machine(server, lab, "-incoming", "defer")
    destination.call("migrate-incoming", uri=uri)
    source = Machine(client, lab, "-device", f"loader,file={image},addr={address},force-raw=on")
    with expect_traffic(ends, SIZE):
        source.call("migrate", uri=uri)
        source.until_migrated()
        destination.until_migrated()
    destination.call("pmemsave", val=address, size=SIZE, filename=str(copy))
    assert copy.read_bytes() == image.read_bytes()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_iser(pair, lab, image, transport):
    server, client = ends = ends_on(transport, pair)
    target, disk, copy = "iqn.2026-01.test:disk", lab.dir / "disk", lab.dir / "copy"
    disk.write_bytes(bytes(SIZE))
    env = {"TGT_IPC_SOCKET": str(lab.dir / "tgtd")}
    # On iWARP, iSER needs the TCP port that plain iSCSI would take.
    tgtd = server.start_rdma(tool("tgtd"), "-f", "--iscsi", f"portal={server.ipv4}:3262", env=env)
    lab.cleanup.callback(tgtd.kill)  # It ignores SIGTERM while it has a target.
    tgtd.until((lab.dir / "tgtd.0").exists, "listening")
    for words in (f"new --mode target -T {target}", f"new --mode logicalunit --lun 1 -b {disk}",
                  "bind --mode target -I ALL", "bind --mode target -Q iqn.2008-11.org.linux-kvm"):
        server.run(tool("tgtadm"), *f"--lld iser --tid 1 --op {words}".split(), env=env)

    # qemu-img crashes on iSER requests of more than 256 KiB.
    remote = ("driver=blkdebug,max-transfer=262144,image.driver=iscsi,image.transport=iser,"
              f"image.portal={server.ipv4}:3260,image.target={target},image.lun=1")
    with expect_traffic(ends, 2 * SIZE):
        client.start_rdma("qemu-img", "convert", "-n", "-f", "raw", image,
                          "--target-image-opts", remote).finish()
        client.start_rdma("qemu-img", "convert", "--image-opts", remote, copy).finish()
    assert disk.read_bytes() == copy.read_bytes() == image.read_bytes()
