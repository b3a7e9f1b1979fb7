"""The bundle, and the confinement that a container engine gives a process, made with bubblewrap."""

import ctypes
import errno
import functools
import subprocess

from tests.harness.lab import BUILD, MIB

# The system calls that Docker's default profile refuses to a container with no capabilities.
DOCKER_REFUSES = """acct add_key bpf chroot clock_settime delete_module fanotify_init finit_module
    fsconfig fsmount fsopen fspick get_mempolicy init_module io_uring_enter io_uring_register
    io_uring_setup ioperm iopl kcmp kexec_file_load kexec_load keyctl lookup_dcookie mbind
    migrate_pages mount mount_setattr move_mount move_pages open_by_handle_at open_tree
    perf_event_open personality pidfd_getfd pivot_root process_madvise quotactl quotactl_fd reboot
    request_key set_mempolicy set_mempolicy_home_node setdomainname sethostname setns settimeofday
    swapoff swapon sysfs syslog umount2 unshare userfaultfd ustat vhangup""".split()
DOCKER = dict.fromkeys(DOCKER_REFUSES, errno.EPERM) | {"clone3": errno.ENOSYS}

# This needs only perftest and a shell. `verbsctl` must be on the PATH.
PERFTEST = """
    run="verbsctl run -- ib_write_bw -F -n 100 -d roce_lo -x 1"
    $run >/dev/null &
    until grep -qs ':4853 [0:]* 0A' /proc/net/tcp /proc/net/tcp6; do kill -0 $!; sleep 0.1; done
    $run 127.0.0.1
    wait $!
"""


def cm_exchange(device):
    """Returns a script that runs rdma_server and rdma_client on the private daemon."""
    return f"""
        verbsctl run --device {device} rdma_server &
        until verbsctl res cm_id | grep -q LISTEN; do kill -0 $!; sleep 0.1; done
        verbsctl run --device {device} rdma_client; wait $!"""


def tarball():
    return next((BUILD / "deploy/bundle").glob("verbsd-*.tar.gz"))


def unpack_bundle(directory):
    directory.mkdir(parents=True)
    subprocess.run(["tar", "-xf", tarball(), "--strip-components=1", "-C", directory], check=True)
    return directory


@functools.cache
def seccomp_filter(lab, refusals):
    """Returns a file of BPF that gives each of these system calls its errno, which may be 0."""
    allow, fail = 0x7fff0000, 0x50000
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(allow))
    for call, error in refusals:
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        assert seccomp.seccomp_rule_add(rules, fail | error, number, 0) == 0, call
    path = lab.scratch() / "filter.bpf"
    with path.open("wb") as file:
        assert seccomp.seccomp_export_bpf(rules, file.fileno()) == 0
    return path


def confined(lab, uid, mounts=(), env=None, refusals=DOCKER):
    """Returns a command prefix for process 1 of a container in the caller's network namespace. It
    has a read-only root, no capabilities and no home. `mounts` are bubblewrap's arguments."""
    root = []
    for name in ("bin", "etc", "lib", "lib64", "sbin", "usr"):
        root += ["--ro-bind-try", f"/{name}", f"/{name}"]
    variables = {"PATH": "/opt/verbsd/bin:/usr/sbin:/usr/bin"} | (env or {})
    return ["sh", "-c", 'exec "$@" 9<"$0"', seccomp_filter(lab, tuple(refusals.items())),
            "bwrap", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--as-pid-1",
            "--die-with-parent", "--seccomp", 9, *root, "--proc", "/proc", "--dev", "/dev",
            "--ro-bind", "/sys", "/sys", "--perms", "1777", "--dir", "/tmp", "--dir", "/run",
            "--dir", "/opt", "--perms", "1777", "--size", 64 * MIB, "--tmpfs", "/dev/shm", *mounts,
            "--remount-ro", "/", "--remount-ro", "/dev", "--chdir", "/",
            "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--inh-caps=-all",
            "--bounding-set=-all", "--no-new-privs", "--pdeathsig=keep",
            "env", "-i", *(f"{name}={value}" for name, value in variables.items())]
