"""verbsd inside a QEMU guest, for what needs a machine of its own: a PCI NIC, huge pages, VLANs."""

import re

import pytest

from tests.harness.guests import NIC, Guest, VerbsdGuest
from tests.harness.lab import NOBODY, ROOT, SHARED_LINKS, Lab, result_rows, run_tool
from tests.harness.stock_tools import rping

VIRTIO = "virtio-net-pci,disable-legacy=on,iommu_platform=on"


def rping_both_ways(one, other):
    for server, client in ((one, other), (other, one)):
        rping(server, client, size=9000)


def check_port(guest, peer):
    guest.shell(f"ip addr add {guest.ipv4}/24 dev dpdk0")
    guest.until_up()
    assert "1 received" in peer.run("ping", "-c", "1", "-w", "30", guest.ipv4)
    rping_both_ways(guest, peer)
    for operation in ("write", "read"):
        assert result_rows(run_tool(guest, peer, f"ib_{operation}_bw -x 1 -F -n 20 -u 18"))


def switch_and_peer(lab):
    switch = lab.switch()
    peer = lab.host_on(switch, 1, mtu=9000)
    peer.ip(f"link set {peer.netdev} mtu 1500")
    peer.start_daemon()
    return switch, peer


def test_a_nic_behind_an_iommu_with_interrupts_and_either_page_size(lab):
    switch, peer = switch_and_peer(lab)
    guest = VerbsdGuest(lab, switch, VIRTIO)
    assert "is bound to virtio-pci: give it to DPDK" \
        in guest.refusal("--netdev", "dpdk0", "--dpdk-port", NIC)
    guest.bind("vfio-pci")
    with guest.serving("dpdk0", "--dpdk-port", NIC) as daemon:
        assert "receive interrupts" in daemon.output and "ordinary pages" in daemon.output
        check_port(guest, peer)

    guest.shell("echo 128 >/proc/sys/vm/nr_hugepages")
    with guest.serving("dpdk0", "--dpdk-port", NIC, "--workers", "2") as daemon:
        assert "huge pages" in daemon.output
        check_port(guest, peer)
        switch.ip(f"link set kp-{guest.name} mtu 9000")
        peer.ip(f"link set {peer.netdev} mtu 9000")
        guest.shell("ip link set dpdk0 mtu 9000")
        guest.until_up(mtu=4096)
        assert "1 received" in peer.run("ping", "-c", "1", "-w", "30", "-s", "8972", guest.ipv4)
        rping_both_ways(guest, peer)


def with_capabilities_of(*units):
    """Returns a command prefix that runs as the service does with these files: not as root."""
    text = "".join((ROOT / "deploy/systemd" / unit).read_text() for unit in units)
    names = " ".join(re.findall("^AmbientCapabilities=(.*)", text, re.MULTILINE)).split()
    wanted = ",".join(name.lower().replace("cap_", "+") for name in names)
    return [*NOBODY, f"--inh-caps={wanted}", f"--ambient-caps={wanted}"]


def test_a_nic_through_uio_needs_huge_pages_and_no_more_than_its_drop_in(lab):
    switch, peer = switch_and_peer(lab)
    guest = VerbsdGuest(lab, switch, "e1000")
    guest.bind("uio_pci_generic")
    guest.shell("echo 4 >/proc/sys/vm/nr_hugepages")
    assert "too few huge pages: 8 MiB are free" \
        in guest.refusal("--netdev", "dpdk0", "--dpdk-port", NIC)
    guest.shell("echo 64 >/proc/sys/vm/nr_hugepages")
    service = with_capabilities_of("verbsd.service.in", "link-dpdk.conf", "link-dpdk-no-iommu.conf")
    guest.shell("chmod 755 /run; rm -rf /run/verbsd; install -d -o 65534 /run/verbsd")
    with guest.serving("dpdk0", "--dpdk-port", NIC, prefix=["env", "VERBSD_RUNTIME_DIR=/run/verbsd",
                                                            *service]):
        check_port(guest, peer)


@pytest.fixture(scope="module")
def on_a_vlan(installed):
    """A verbsd guest and an rxe guest with addresses only on VLAN 5, so untagged traffic fails."""
    with Lab(installed) as lab:
        switch = lab.switch()
        guests = VerbsdGuest(lab, switch, "virtio-net-pci"), Guest(lab, switch)
        for guest in guests:
            guest.shell("ip addr flush dev eth0 scope global; "
                        "ip link add link eth0 name eth0.5 type vlan id 5; "
                        f"ip addr add {guest.ipv4}/24 dev eth0.5; ip link set eth0.5 up")
        yield guests


@pytest.mark.parametrize("link", SHARED_LINKS)
def test_a_vlan_interface_against_rxe(on_a_vlan, link):
    ours, rxe = on_a_vlan
    with ours.serving("eth0.5", "--link", link):
        ours.until_up()
        rping_both_ways(ours, rxe)
