"""A real Prometheus that scrapes daemons, and evaluates the shipped alert rules."""

import json
import time
import urllib.parse
import urllib.request

from tests.harness.daemon_tools import tool
from tests.harness.lab import ROOT, wait_for

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
METRICS = "--metrics=0.0.0.0:9791"  # A daemon needs this option to be scraped from another host.
SCRAPE_SECONDS = 1
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(host, port, path="metrics", address="127.0.0.1"):
    """Returns the page, or an empty string if the server is not ready yet."""
    try:
        with host.entered(), DIRECT.open(f"http://{address}:{port}/{path}", timeout=30) as page:
            return page.read().decode()
    except urllib.error.HTTPError as error:
        assert error.code == 503, error.read()
    except urllib.error.URLError:
        pass
    return ""


def series(host, expression):
    page = get(host, 9090, "api/v1/query?" + urllib.parse.urlencode({"query": expression}))
    return json.loads(page)["data"]["result"] if page else []


def query(host, expression):
    return [float(row["value"][1]) for row in series(host, expression)]


class Prometheus:
    """Runs on `host`, and scrapes the `targets`, whose instance label is their name. Its job is not
    named verbsd, since the rules must not depend on that."""

    def __init__(self, host, targets, rules=ALERTS):
        self.host, self.dir = host, host.lab.scratch("/dev/shm")
        self.add(*targets)
        (self.dir / "prometheus.yml").write_text(json.dumps({
            "global": {"scrape_interval": f"{SCRAPE_SECONDS}s", "evaluation_interval": "500ms"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "rdma", "file_sd_configs": [
                {"files": ["*.json"], "refresh_interval": "1s"}]}]}))
        self.process = host.start(tool("prometheus"), f"--config.file={self.dir}/prometheus.yml",
                                  "--web.listen-address=127.0.0.1:9090",
                                  f"--storage.tsdb.path={self.dir}/tsdb")

    def add(self, *hosts, **labels):
        for host in hosts:
            target = self.dir / host.name
            target.write_text(json.dumps([{"targets": [f"{host.ipv4}:9791"],
                                           "labels": {"instance": host.name} | labels}]))
            target.rename(f"{target}.json")

    def remove(self, host):
        (self.dir / f"{host.name}.json").unlink()

    def until(self, expression):
        def holds():
            # Nothing changes between evaluations, and each query costs CPU time.
            time.sleep(0.1)
            return query(self.host, expression)

        wait_for(lambda: not self.process.running or holds(), expression, 90)
        assert self.process.running, self.process.output

    def until_scraped(self, *hosts):
        """Waits for a new scrape of each. A counter's increase shows only after a first scrape."""
        self.until(f"count(timestamp(verbsd_build_info{{{instances(hosts)}}}) > {time.time()})"
                   f" == {len(hosts)}")

    def until_evaluated(self):
        """Waits until the rules have run on what is now stored. None may have failed."""
        times = set()

        def evaluated():
            (group,) = json.loads(get(self.host, 9090, "api/v1/rules"))["data"]["groups"]
            assert [rule for rule in group["rules"] if rule["health"] == "err"] == []
            times.add(group["lastEvaluation"])
            return len(times) > 2  # The first to end may have begun too early.

        wait_for(evaluated, "the rules to run", 90)

    def alerts_ever(self, host):
        """Returns the names of the alerts that have been pending or firing for the host."""
        which = instances([host])
        names = {row["metric"]["alertname"]
                 for row in series(self.host, f"last_over_time(ALERTS{{{which}}}[1d])")}
        # A scrape can take no longer than its interval, which is too short for a loaded machine.
        if query(self.host, f"max_over_time(scrape_duration_seconds{{{which}}}[1d])"
                            f" > {0.9 * SCRAPE_SECONDS}"):
            names.discard("VerbsdDown")
        return names

    def assert_no_alerts(self, *hosts):
        """Checks that nothing that the hosts' daemons have done so far made an alert pending."""
        self.until_scraped(*hosts)
        self.until_evaluated()
        alerts = {host.ipv4: self.alerts_ever(host) for host in hosts}
        assert not any(alerts.values()), f"there were alerts: {alerts}"


def instances(hosts):
    return f'instance=~"{"|".join(host.name for host in hosts)}"'


def watch(*hosts):
    """Starts a Prometheus on the first host, for daemons that have the option METRICS. Returns a
    function which asserts that no alert has been pending on any of them since."""
    prometheus = Prometheus(hosts[0], hosts)
    prometheus.until_scraped(*hosts)
    return lambda: prometheus.assert_no_alerts(*hosts)
