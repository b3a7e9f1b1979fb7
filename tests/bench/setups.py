"""Each set-up takes a Lab, and gives a client and a server."""

import os

from tests.harness.guests import Guest, SiwGuest, VerbsdGuest
from tests.harness.lab import Host, serve, wait_for

CPUS = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


def veth(link=None, mtu=1500, *options):
    """Joins two hosts by veth. With no link, it starts no daemons."""
    def set_up(lab):
        hosts = lab.cabled_hosts(CPUS, mtu, links=(link, link))
        for host in hosts:
            wait_for(lambda: "state UP" in host.ip(f"link show {host.netdev}"), "the carrier")
        return serve(hosts, *options) if link else hosts
    return set_up


def memif(mtu, served=True):
    def set_up(lab):
        hosts = lab.memif_hosts(CPUS, mtu)
        return serve(hosts) if served else hosts
    return set_up


def bridged(*options):
    """Segmentation offload is off, so that the bridge drops single packets, not GSO bursts."""
    def set_up(lab):
        switch = lab.switch()
        hosts = [lab.host_on(switch, number, link="socket", cpu=cpu)
                 for number, cpu in enumerate(CPUS, 1)]
        for host in hosts:
            host.switch = switch
            host.run("ethtool", "-K", host.netdev, "tso", "off", "tx-udp-segmentation", "off")
        return serve(hosts, *options)
    return set_up


def routed(lab):
    """Behind a bridge, TCP Small Queues would count the switch's queue as the sender's own."""
    router = Host(lab)
    router.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    hosts = [Host(lab, cpu, "socket") for cpu in CPUS]
    for number, (host, subnet) in enumerate(zip(hosts, ("192.0.2", "198.51.100")), 1):
        host.switch = router
        host.plug("wire", router, f"port{number}")
        router.configure(f"port{number}", 254, subnet=subnet)
        host.configure("wire", number, subnet=subnet)
        host.ip(f"route add default via {subnet}.254")
        host.run("ethtool", "-K", "wire", "tso", "off", "tx-udp-segmentation", "off")
    return serve(hosts)


def one_host(lab):
    """Both programs and a private daemon share two cores."""
    host = Host(lab, ",".join(map(str, CPUS)))
    host.netdev, host.ipv4 = "lo", "127.0.0.1"
    host.start_rdma("sh", "-c", "echo started; exec sleep 3600").until_it_says("started")
    return host, host


def let_siw_talk_to_itself(switch):
    """Two of siw's races also strike between two siw guests, where no verbsd can avoid them. So the
    switch drops the caller's segments for 300 ms after each MPA reply, and each first FIN."""
    is_reply = f"@th,256,80 0x{b'MPA ID Rep'.hex()}"  # After a header with timestamps.
    switch.run("nft", "add table bridge accepting; add set bridge accepting ports "
               "{ type inet_service; flags dynamic, timeout; timeout 300ms; }; "
               "add chain bridge accepting forward { type filter hook forward priority 1; }; "
               f'add rule bridge accepting forward iifname "kp-*" meta l4proto tcp {is_reply} '
               "update @ports { tcp dport }; "
               "add rule bridge accepting forward tcp sport @ports drop")
    switch.run("nft", "add set bridge accepting had_fin "
               "{ type inet_service . inet_service; flags dynamic, timeout; timeout 10s; }; "
               'add rule bridge accepting forward oifname "kp-*" tcp flags & fin == fin '
               "tcp sport . tcp dport != @had_fin add @had_fin { tcp sport . tcp dport } drop")


def guests(stack):
    def set_up(lab):
        switch = lab.switch()
        if stack == "rxe":
            return [Guest(lab, switch, number=number) for number in (2, 3)]
        if stack == "siw":
            let_siw_talk_to_itself(switch)
            pair = [SiwGuest(lab, switch, number) for number in (2, 3)]
            for guest in pair:
                guest.configure({"mpa_crc_required": 1})
            return pair
        pair = [VerbsdGuest(lab, switch, number=number) for number in (2, 3)]
        for guest in pair:
            lab.cleanup.enter_context(guest.serving("eth0"))
            guest.until_up()
            guest.device = f"{stack}_eth0"
            guest.is_iwarp = stack == "iwarp"
        return pair
    return set_up
