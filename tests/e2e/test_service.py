"""What a service manager and an operator expect of the daemon. tests/interop has real systemd."""

import contextlib
import os
import signal
import socket
import subprocess
import time

import pytest

from tests.harness.daemon_tools import STRANGER, loopback_host, start_as, stuck_worker, verbsctl
from tests.harness.lab import NOBODY, ROOT, Host, result_rows, start_server, wait_for


def test_a_file_names_a_device_that_programs_then_use(lab):
    client, server = lab.cabled_hosts()
    config = lab.dir / "verbsd.toml"
    config.write_text('[[device]]\nnetdev = "wire1"\ntransport = "RoCE"\nname = "mlx5_0"\n',
                      encoding="utf-8-sig", newline="\r\n")
    client.daemon = client.start(lab.verbsd, "--config", config)
    client.daemon.until_it_says("ready")
    server.start_daemon("--name", "rxe0")
    assert list(client.report("counters")) == ["mlx5_0"]
    command = "ib_write_bw -x 1 -F -n 10 -d".split()
    start_server(server, *command, "rxe0")
    assert result_rows(client.start_rdma(*command, "mlx5_0", server.ipv4).finish())


def test_check_config_prints_the_settings_or_the_mistake(lab):
    host, example = Host(lab), ROOT / "config/verbsd.toml"
    assert 'listen = "127.0.0.1:9791"' in host.run(lab.verbsd, "--check-config", example)
    bad = lab.dir / "bad.toml"
    bad.write_text("\n[workers]\npoll = 'adaptiv'\n")
    for flag in ("--check-config", "--config"):
        output = host.run(lab.verbsd, flag, bad, status=2)
        assert f"{bad}:3: workers.poll" in output and "nearest is 'adaptive'" in output


def test_sighup_reloads_the_log_level_and_limits_unless_the_file_is_bad(lab):
    config = lab.dir / "verbsd.toml"
    config.touch()
    host = loopback_host(lab, "--config", config, "--set", "limits.overall.qps=9")

    def reload(text, says):
        config.write_text(text)
        host.daemon.popen.send_signal(signal.SIGHUP)
        host.daemon.until_it_says(says)
        status = host.report("status")
        return (status["last_reload_succeeded"], status["log_level"], len(status["workers"]),
                status["limits"]["contexts"]["per_user"], status["limits"]["qps"]["overall"])

    good = ("logging.level = 'debug'\nworkers.count = 2\n"
            "limits.per_user.contexts = 0\nlimits.overall.qps = 1\n")
    assert reload(good, "only a restart changes workers.count") == (True, "debug", 1, 0, 9)
    assert "Failed to open device" in host.start_rdma("ibv_devinfo").finish(None)
    bad = "limits.per_user.contexts = 5\nlogging.level = 'loud'\n"
    assert reload(bad, f"{config}:2: logging.level") == (False, "debug", 1, 0, 9)
    assert f"{config}:2" in verbsctl(host, "doctor", status=1)


def test_sd_notify_reports_readiness_and_pings_the_watchdog_unless_a_worker_is_stuck(lab):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(lab.dir / "notify"))

        def notifications():
            heard = []
            manager.setblocking(False)
            with pytest.raises(BlockingIOError):
                while True:
                    heard.append(manager.recv(100).decode())
            return heard

        env = {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "800000"}
        host = loopback_host(lab, "--workers=2", env=env)
        wait_for(lambda: "READY=1" in notifications(), "readiness")
        wait_for(lambda: "WATCHDOG=1" in notifications(), "a watchdog ping")
        with contextlib.ExitStack() as stuck:
            for worker in (0, 1):
                said = len(host.daemon.output)
                stuck.enter_context(stuck_worker(host.daemon.pid, worker))
                wait_for(lambda: f"worker {worker} is stuck" in host.daemon.output[said:],
                         "it to be noticed")
                notifications()
                time.sleep(0.3)
                assert notifications() == []
        wait_for(lambda: "WATCHDOG=1" in notifications(), "watchdog pings to resume")
        host.daemon.popen.terminate()
        wait_for(lambda: "STOPPING=1" in notifications(), "the stop notification")


def test_lines_for_the_journal_have_a_priority(lab):
    with open(lab.dir / "journal", "w+") as journal:
        stream = os.fstat(journal.fileno())
        subprocess.run([lab.verbsd, "--config", "no\nfile"], stderr=journal,
                       env={"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"})
        journal.seek(0)
        assert journal.read() == "<3>no\\x0afile: No such file or directory\n"


@pytest.mark.parametrize("transport", ["roce", "iwarp"])
def test_a_stop_disconnects_the_peers(own_hosts, transport):
    client, server = own_hosts
    device = f"{transport}_wire2"
    rping = ["env", f"VERBSD_DEVICES={transport}_wire1,{device}", "rping", "-a", server.ipv4]
    serving = start_server(server, *rping, "-s")
    pinging = client.start_rdma(*rping, "-c")
    pinging.until(lambda: server.counters(device)["rdma_recvs"] > 10, "pings")
    client.stop_daemon()
    serving.until_it_says("DISCONNECT EVENT")
    assert server.counters(device)["cm_disconnected"] == 1


def test_a_socket_group_keeps_others_out_and_they_are_told_how_to_join(lab):
    host = loopback_host(lab, "--socket-group", "nogroup")
    assert "PORT_ACTIVE" in start_as(host, NOBODY, "ibv_devinfo").finish()
    for command in (["status"], ["doctor"], ["run", "true"]):
        assert "usermod -aG nogroup" in verbsctl(host, *command, user=STRANGER, status=1)
    assert "no such group" in Host(lab).run(lab.verbsd, "--netdev=lo", "--socket-group=no-such",
                                            status=1)


@pytest.mark.parametrize("prefix", [[], ["setpriv", "--bounding-set=-all,+net_raw"]])
def test_af_packet_needs_only_the_units_capability_and_leaves_the_interface_as_it_is(lab, prefix):
    host, _ = lab.cabled_hosts(links=("af_packet", None))
    host.ip("link set wire1 promisc on")
    host.start_daemon(prefix=prefix)
    assert "PROMISC" in host.ip("link show wire1")
