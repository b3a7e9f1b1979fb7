"""Hosts whose programs see only the iWARP device."""

from tests.harness.lab import wait_for


class OnIwarp:
    """Wraps a Host so that its programs and counters are those of the iWARP device."""

    is_iwarp = True

    def __init__(self, host, device=None):
        self.host, self.device = host, device or f"iwarp_{host.netdev}"

    def __getattr__(self, name):
        return getattr(self.host, name)

    def start_rdma(self, *command, env=None, **options):
        return self.host.start_rdma(*command, env={"VERBSD_DEVICES": self.device} | (env or {}),
                                    **options)

    def counters(self):
        return self.host.counters(self.device)

    def until_counted(self, name, value):
        wait_for(lambda: self.counters()[name] == value, f"{name} to be {value}")
