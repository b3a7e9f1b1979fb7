"""QEMU guests, started by kernel-peer, that run rxe, siw or verbsd."""

import contextlib
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.harness.lab import BUILD, Process, wait_for

KERNEL_PEER = Path(__file__).parent / "kernel-peer"
NIC = "0000:00:09.0"
SIW_MODULE = os.environ.get("VERBSD_SIW_MODULE")
needs_siw = pytest.mark.skipif(
    not SIW_MODULE, reason="Debian's kernels lack siw: name a siw.ko in VERBSD_SIW_MODULE")

_serial = itertools.count()


class Guest:
    """A guest that runs rxe by default. It has the methods of Host that run_pair needs."""

    def __init__(self, lab, switch, *options, number=2):
        self.lab, self.name = lab, f"{os.getpid()}-{next(_serial)}"
        self.ipv4, self.ipv6 = f"192.0.2.{number}", f"fd00::{number}"
        subprocess.run([KERNEL_PEER, "prepare"], check=True)
        lab.cleanup.callback(subprocess.run, [KERNEL_PEER, "down", self.name], check=True)
        subprocess.run([KERNEL_PEER, "up", self.name, "--netns", switch.name, *options,
                        "--addr", f"{self.ipv4}/24", "--addr", f"{self.ipv6}/64"], check=True)
        switch.ip(f"link set kp-{self.name} master bridge0")

    def start(self, *command):
        return Process(self.lab, [KERNEL_PEER, "exec", self.name, "--", *command])

    def start_rdma(self, *command):
        return self.start(*command)

    def shell(self, script):
        return self.start("sh", "-ec", script).finish()

    def is_listening(self):
        return "LISTEN" in self.start("sh", "-c", "ss -ltn; rdma res show cm_id").finish()


class SiwGuest(Guest):
    is_iwarp = True

    def __init__(self, lab, switch, number=2, share=BUILD / "tests"):
        """The guest has a /tmp of its own, where it would not otherwise find `share`."""
        super().__init__(lab, switch, "--siw", SIW_MODULE, "--share", share, number=number)

    def configure(self, wanted):
        for name in ("mpa_crc_required", "peer_to_peer"):
            self.shell(f"echo {wanted.get(name, 0)} >/sys/module/siw/parameters/{name}")


class VerbsdGuest(Guest):
    def __init__(self, lab, switch, nic=None, number=3):
        kind = ["--nic", f"{nic},addr=9"] if nic else ["--driver", "none"]
        super().__init__(lab, switch, *kind, "--share", lab.installed, number=number)
        self.netdev = self.device = None

    def start_rdma(self, *command):
        flags = ["--device", self.device] if self.device else []
        return self.start(self.lab.verbsctl, "run", *flags, "--", *command)

    def is_listening(self):
        return bool(self.shell(f"ss -Hltn; {self.lab.verbsctl} status --json | grep cm_listeners "
                               "|| true"))

    def report(self, part):
        return json.loads(self.start(self.lab.verbsctl, part, "--json").finish())

    def refusal(self, *options):
        return self.start(self.lab.verbsd, *options).finish(1)

    @contextlib.contextmanager
    def serving(self, netdev, *options, prefix=()):
        self.netdev = netdev
        daemon = self.start("sh", "-c", 'echo $$ >/run/pid; exec "$@"', "-", *prefix,
                            self.lab.verbsd, "--netdev", netdev, *options)
        daemon.until(lambda: "ready" in daemon.output, "starting", 300)
        try:
            yield daemon
        finally:
            self.shell("kill $(cat /run/pid)")
            daemon.finish()

    def until_up(self, mtu=1024):
        def is_up():
            device = self.report("status")["devices"][f"roce_{self.netdev}"]
            return (device["state"], device["mtu"]) == ("up", mtu) \
                and self.ipv4 in device["gids"].values()
        wait_for(is_up, "the port", 120)

    def bind(self, driver):
        self.shell(f"cd /sys/bus/pci/devices/{NIC}; echo {driver} >driver_override; "
                   f"[ ! -e driver ] || echo {NIC} >driver/unbind; "
                   f"echo {NIC} >/sys/bus/pci/drivers_probe")
