"""The counters, as Prometheus, promtool and node_exporter read them."""

import json
import re
import subprocess

import pytest

from tests.harness.capture import capturing, rows_of
from tests.harness.daemon_tools import loopback_host, tool
from tests.harness.lab import ROOT, serve, start_pair, wait_for
from tests.harness.prometheus import ALERTS, get, query

DEPLOY = ROOT / "deploy"


def samples(text):
    return {line.rsplit(" ", 1)[0]: float(line.rsplit(" ", 1)[1])
            for line in text.splitlines() if not line.startswith("#")}


@pytest.fixture(scope="module")
def network(shared_lab):
    """A switch, a client that a Prometheus scrapes, and a server."""
    switch, client, server = shared_lab.bridged_hosts("af_packet")
    config = shared_lab.dir / "prometheus.yml"
    config.write_text(json.dumps({
        "global": {"scrape_interval": "500ms"}, "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "verbsd",
                            "static_configs": [{"targets": ["127.0.0.1:9791"]}]}]}))
    client.start(tool("prometheus"), f"--config.file={config}",
                 "--web.listen-address=127.0.0.1:9090",
                 f"--storage.tsdb.path={shared_lab.dir}/tsdb")
    serve([client], "--metrics=9791", "--set=metrics.lifespan=100ms")
    serve([server])
    return switch, client, server


def test_promtool_accepts_the_metrics(network):
    subprocess.run([tool("promtool"), "check", "metrics"], input=get(network[1], 9791), text=True,
                   check=True)


def test_the_endpoint_is_on_loopback_unless_told_otherwise(network, lab):
    _, client, server = network
    assert get(client, 9791) and not get(server, 9791, address=client.ipv4)
    host = loopback_host(lab, "--metrics=0.0.0.0:9000")
    assert "verbsd_build_info" in get(host, 9000, address="127.0.0.2")


def test_the_endpoint_waits_for_its_address(lab):
    host = loopback_host(lab, "--metrics=192.0.2.9:9000")
    assert "cannot serve metrics on 192.0.2.9:9000 yet" in host.daemon.output
    host.ip("addr add 192.0.2.9/32 dev lo")
    host.daemon.until_it_says("metrics at http://192.0.2.9:9000/metrics")
    assert "verbsd_build_info" in get(host, 9000, address="192.0.2.9")


def test_the_manual_lists_every_metric_that_is_not_a_counter_of_a_device(network):
    _, client, _ = network
    counted = {f"verbsd_{name}_total"
               for name in client.counters() | client.counters("iwarp_wire1")}
    exposed = set(re.findall(r"TYPE (verbsd_\w+)", get(client, 9791)))
    documented = set(re.findall(r"verbsd_[a-z_]+\b", (ROOT / "docs/metrics.md").read_text()))
    assert exposed - counted <= documented <= exposed


@pytest.fixture(scope="module")
def traffic(network):
    """Runs perftest across two scrapes. Gives the packets and bytes that tcpdump saw each way."""
    switch, client, server = network
    path = switch.lab.dir / "wire.pcap"
    wait_for(lambda: query(client, "up") == [1], "Prometheus to scrape")
    perftest = "ib_write_bw -x 1 -F -D 100 -s 2000 -t 1 -u 17"
    with capturing(switch, path, selection="udp port 4791", snap_length=64):
        serving, sending = start_pair(server, client, perftest, f"{perftest} {server.ipv4}")
        sending.until(lambda: query(client, "changes(verbsd_sent_bytes_total[1m]) >= 2"),
                      "two scrapes")
        for program, host in ((sending, client), (serving, server)):
            program.stop()
            wait_for(lambda: not host.resources(), "its QP to go")
    rows = rows_of(path, "ip.src", "ip.len")
    sizes = [[int(size) for source, size in rows if source == host.ipv4]
             for host in (client, server)]
    return [figure for one_way in sizes for figure in (len(one_way), sum(one_way))]


def latest(host, selector):
    """Returns the last samples even if they are stale, as they all are after one slow scrape."""
    return query(host, f"last_over_time({selector}[5m])")


def test_prometheus_counts_what_a_capture_does(network, traffic):
    def counted():
        return [latest(network[1], f'verbsd_{name}_total{{device="roce_wire1",port="1"}}')[0]
                for name in ("sent_pkts", "sent_bytes", "rcvd_pkts", "rcvd_bytes")]

    assert min(traffic) > 0
    wait_for(lambda: counted() == traffic, f"Prometheus to have {traffic}")
    for figure in ("busy_seconds", "bursts", "sleeps"):
        assert latest(network[1], f"verbsd_worker_{figure}_total")[0] > 0
    for gauge in ('resource_used{resource="qps",scope="per_user"}', "worker_contexts"):
        assert query(network[1], f"sum(max_over_time(verbsd_{gauge}[5m]))") == [1]


def test_node_exporter_reads_the_sysfs_tree(network, traffic):
    _, client, _ = network
    client.start(tool("prometheus-node-exporter"), "--collector.disable-defaults",
                 "--collector.infiniband", f"--path.sysfs={client.runtime_dir}/sys",
                 "--web.listen-address=127.0.0.1:9100")
    # The sysfs counters are in 4-byte words. RoCE packets are padded to those, so sums are exact.
    expected = {f'node_infiniband_port_{name}_total{{device="roce_wire1",port="1"}}': value
                for name, value in zip(("packets_transmitted", "data_transmitted_bytes",
                                        "packets_received", "data_received_bytes"), traffic)}
    expected['node_scrape_collector_success{collector="infiniband"}'] = 1
    expected['node_infiniband_state_id{device="iwarp_wire1",port="1"}'] = 4
    wait_for(lambda: expected.items() <= samples(get(client, 9100)).items(), f"{expected}")


def test_hw_counters_keep_device_and_port_apart(network, traffic):
    _, client, _ = network
    for name, counters in client.report("counters").items():
        for directory, wanted in (("", counters["device"]), ("ports/1", counters["ports"]["1"])):
            path = client.runtime_dir / "sys/class/infiniband" / name / directory / "hw_counters"
            wait_for(lambda: {file.name: int(file.read_text()) for file in path.iterdir()}
                     == wanted | {"lifespan": 100}, f"{path}")


def test_every_query_is_valid_and_selects_series_that_exist(network, traffic):
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    text = "\n".join(queries + [variable["query"] for variable in dashboard["templating"]["list"]])

    def filled(words):
        return re.sub(r"\$instance|\$device", ".*", words).replace("$__rate_interval", "1m")

    for expression in queries:
        query(network[1], filled(expression))
    selectors = set(re.findall(r"verbsd_\w+(?:{.*?})?", filled(text + ALERTS.read_text())))
    assert len(selectors) > 30
    assert [selector for selector in selectors if not latest(network[1], selector)] == []
