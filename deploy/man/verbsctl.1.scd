verbsctl(1)

# NAME

verbsctl - run programs on verbsd, and see what it is doing

# SYNOPSIS

*verbsctl* _COMMAND_ [_OPTION_]...

# DESCRIPTION

Root and the daemon's own user see every program's objects and packets. Others
see their own. With *--json*, a command prints JSON in place of its tables.

# COMMANDS

*run* [*--device* _NAME_]... [*--private*] [*--name* [_DEVICE_=]_NAME_]... [*--share-pages*] -- _PROGRAM_...
	Execute the program with verbsd's devices, or only those named. If the host's
	daemon is down, wait 5 seconds for it and then fail. If the host has none, or
	with *--private*, start a private one that reaches only this host and exits
	when unused; *--name* has that daemon rename roce_lo, or _DEVICE_.
	*--share-pages* moves memory regions (MRs) to pages that the daemon maps too.

*status* [*--json*]
	Show the daemon's devices, GIDs, workers and limits.

*res* [qp|cq|mr|cm_id] [*--device* _NAME_] [*--pid* _PID_] [*--json*]
	List the objects that programs hold.

*counters* [_DEVICE_] [*--nonzero*] [*--json*]
	Show each device's and each port's counters.

*top* [*--interval* _TIME_] [*--count* _N_] [*--json*]
	Show rates and worker load, every second unless told otherwise.

*capture* _DEVICE_ [*-w* _FILE_] [*--snaplen* _BYTES_] [_FILTER_]...
	Write the device's packets as pcapng, to the file or to standard output.
	Start it before an iWARP connection is made, or Wireshark cannot dissect
	that connection.

*debug* [*--device* _NAME_] [_FILTER_]...
	Print a line for each packet, change of state, event and completion of QPs.

*doctor* [*--json*]
	Check the set-up, and name a remedy for each fault. The exit status is 1 if a
	check failed.

*--version*, *--help*
	Print that, and exit.

# FILTERS

*capture* and *debug* run until they are interrupted, and take:

*--qp* _QPN_, *--pid* _PID_
	Only that QP, or that process's QPs.

*--count* _N_, *--duration* _TIME_
	Stop after so many records, or so long.

# ENVIRONMENT

VERBSD_RUNTIME_DIR
	Which daemon to use. The default is the one in _/run/verbsd_, and then the
	user's own.

VERBSD_ALLOW_DUMPABLE
	Set it to 1 for a program that changes its user and then forks. The shim
	may then make the child dumpable for the instant that it needs to open the
	child's memory.

# EXAMPLES

```
verbsctl run -- ib_write_bw -d roce_eth0 -x 1 192.0.2.1
verbsctl run --name mlx5_0 -- ./script-that-expects-hardware
verbsctl run -- rdma link add rxe0 type rxe netdev eth0
verbsctl capture roce_eth0 | wireshark -k -i -
```

# SEE ALSO

*verbsd*(8), *verbsd.toml*(5)
