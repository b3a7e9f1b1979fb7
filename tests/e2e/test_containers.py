"""A private daemon in a locked-down container, and the pods of deploy/kubernetes. No engine runs
them: each container gets the namespaces, user and mounts that its manifest asks for."""

import errno
import os
import re
import sys
import urllib.request

import pytest
import yaml

from tests.harness.containers import DOCKER, PERFTEST, cm_exchange, confined, unpack_bundle
from tests.harness.lab import ROOT, TIMEOUT, Host, result_rows, wait_for

UID = 1000670000  # OpenShift picks such a uid, which is in no passwd file.
# gVisor describes no CPU in sysfs, punches no holes, and may not keep an affinity.
GVISOR = DOCKER | {"fallocate": errno.EOPNOTSUPP, "sched_setaffinity": 0}
NO_CPUS = ["--tmpfs", "/sys/devices/system"]
IWARP = cm_exchange("iwarp_lo")


@pytest.fixture(scope="module")
def in_image(shared_lab):
    return ["--ro-bind", unpack_bundle(shared_lab.dir / "bundle"), "/opt/verbsd"]


@pytest.mark.parametrize("refusals, mounts", [(DOCKER, []), (GVISOR, NO_CPUS)],
                         ids=["docker", "gvisor"])
def test_a_private_daemon_in_a_locked_down_container(lab, in_image, refusals, mounts):
    host = Host(lab, cpu=max(os.sched_getaffinity(0)))
    mounts = [*mounts, "--dir", f"/tmp/verbsd-{UID}"]  # The image's build has left this.
    output = host.run(*confined(lab, UID, in_image + mounts, refusals=refusals), "sh", "-ec",
                      f"if touch /tmp/x; then exit 1; fi; cat /proc/self/status; {PERFTEST}{IWARP}")
    assert result_rows(output) and "rdma_client: end 0" in output
    assert re.search(r"CapBnd:\s0+\n", output) and re.search(r"Seccomp:\s2", output)


def test_process_1_does_not_have_the_daemon_to_wait_for(lab, in_image):
    waits = "import os; print(os.getpid()); os.waitpid(-1, os.WNOHANG)"
    output = Host(lab).run(*confined(lab, UID, in_image), "verbsctl", "run", sys.executable, "-uc",
                           waits, status=1)
    assert output.startswith("1\n") and "ChildProcessError" in output


def manifest(name):
    return yaml.safe_load((ROOT / f"deploy/kubernetes/{name}.yaml").read_text())


class Kubelet:
    """Runs pods in a host's network namespace, which is the node's or the pod's own."""

    def __init__(self, host, in_image):
        self.host, self.in_image, self.node = host, in_image, host.lab.scratch("/dev/shm")

    def volume(self, volume):
        if "emptyDir" in volume:
            path = self.node / volume["name"]
            path.mkdir(exist_ok=True)
            path.chmod(0o777)
            return path
        path = self.node / volume["hostPath"]["path"].lstrip("/")
        if volume["hostPath"]["type"] == "DirectoryOrCreate":
            path.mkdir(0o755, parents=True, exist_ok=True)
        return path

    def start(self, pod, container, command):
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True}
        volumes = {volume["name"]: self.volume(volume) for volume in pod["volumes"]}
        mounts = [word for mount in container["volumeMounts"] for word in (
            "--ro-bind" if mount.get("readOnly") else "--bind", volumes[mount["name"]],
            mount["mountPath"])]
        fields = {"status.hostIP": self.host.ipv4}
        env = {variable["name"]: fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
               for variable in container.get("env", [])}
        prefix = confined(self.host.lab, pod["securityContext"]["runAsUser"],
                          self.in_image + mounts, env)
        return self.host.start(*prefix, *(re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word)
                                          for word in command))

    def passes_probe(self, pod, container):
        probe = container.get("startupProbe") or container["readinessProbe"]
        return self.start(pod, container, probe["exec"]["command"]).popen.wait(TIMEOUT) == 0

    def run(self, pod, *arguments):
        """Returns the process of the last container, whose command gets the arguments."""
        for container in pod.get("initContainers", []) + pod["containers"]:
            is_main = container in pod["containers"]
            process = self.start(pod, container, [*container["command"], *arguments * is_main])
            if container["name"] == "verbsd":
                process.until(lambda: self.passes_probe(pod, container), "passing its probe")
            elif not is_main:
                process.finish()
        return process


@pytest.fixture
def kubelets(lab, in_image):
    hosts = Host(lab), Host(lab)
    hosts[0].plug("eth0", hosts[1], "eth0")
    for number, host in enumerate(hosts, 1):
        host.configure("eth0", number)
    return [Kubelet(host, in_image) for host in hosts]


def check_perftest(kubelets, pod):
    server = kubelets[0].run(pod, "-n", "100")
    server.until(kubelets[0].host.is_listening, "listening")
    assert result_rows(kubelets[1].run(pod, "-n", "100", kubelets[0].host.ipv4).finish())
    server.finish()


@pytest.mark.parametrize("name", ["daemonset", "sidecar"])
def test_a_daemon_that_lacks_its_interface_fails_its_probe(lab, in_image, name):
    spec = manifest(name)["spec"]
    pod = spec["template"]["spec"] if "template" in spec else spec
    daemon = next(container for container in pod["initContainers"] + pod["containers"]
                  if container["name"] == "verbsd")
    kubelet = Kubelet(Host(lab), in_image)
    kubelet.host.ipv4 = "127.0.0.1"
    kubelet.start(pod, daemon, daemon["command"]).until_it_says("ready")
    assert not kubelet.passes_probe(pod, daemon)


def test_two_pods_with_sidecars(kubelets):
    check_perftest(kubelets, manifest("sidecar")["spec"])


def test_pods_on_two_nodes_with_the_daemonset_and_its_monitor(kubelets):
    template, monitor = manifest("daemonset")["spec"]["template"], manifest("podmonitor")["spec"]
    client = manifest("client")["spec"]
    assert template["spec"]["hostNetwork"] and client["hostNetwork"]
    daemons = [kubelet.run(template["spec"]) for kubelet in kubelets]
    # The next pod finds the files of the last, which was killed.
    daemons[0].kill()
    wait_for(lambda: not kubelets[0].host.run("ss", "-Hltun"), "the daemon to end")
    kubelets[0].run(template["spec"])
    check_perftest(kubelets, client)

    labels = template["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"] == labels and labels[monitor["jobLabel"]] == "verbsd"
    ports = {port["name"]: port["containerPort"]
             for port in template["spec"]["containers"][0]["ports"]}
    port = ports[monitor["podMetricsEndpoints"][0]["port"]]
    with kubelets[1].host.entered():
        text = urllib.request.urlopen(f"http://{kubelets[0].host.ipv4}:{port}/metrics").read()
    assert re.search(rb'^verbsd_rcvd_bytes_total\{device="roce_eth0".*\} [1-9]', text, re.M)
