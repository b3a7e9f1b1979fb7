verbsctl(1)

# NAME

verbsctl - run programs on verbsd, and see what it is doing

# SYNOPSIS

*verbsctl* _COMMAND_ [_OPTION_]...

# DESCRIPTION

Root and the daemon's own user see every program's objects and packets. Others
see their own. With *--json*, a command prints JSON in place of its tables.

# COMMANDS

*run* [*--device* _NAME_]... [*--private*] [*--name* [_DEVICE_=]_NAME_]... [*--log-level* _LEVEL_] [*--share-pages*] [_TEST_]... -- _PROGRAM_...
	Execute the program with verbsd's devices, or only those named. If the host's
	daemon is down, wait 5 seconds for it and then fail. If the host has none, or
	with *--private*, start a private one that reaches only this host and exits
	when unused; *--name* has that daemon rename roce_lo, or _DEVICE_.
	*--share-pages* moves memory regions (MRs) to pages that the daemon maps too.
	*--log-level* has a private daemon log at error, warning, info or debug. If
	the shim cannot reach the program, as when it is static or setuid, say so on
	standard error, and execute it all the same.

*status* [*--json*]
	Show the daemon's devices, GIDs, workers and limits.

*res* [qp|cq|mr|cm_id] [*--device* _NAME_] [*--pid* _PID_] [*--json*]
	List the objects that programs hold. A QP has its queue depths, MTU, counters,
	last error, and the age of its oldest work request.

*counters* [_DEVICE_] [*--nonzero*] [*--json*]
	Show each device's and each port's counters.

*top* [*--interval* _TIME_] [*--count* _N_] [*--json*]
	Show rates, worker load, and the stalled and busiest QPs, every second unless
	told otherwise.

*capture* _DEVICE_ [*-w* _FILE_] [*--snaplen* _BYTES_] [_FILTER_]...
	Write the device's packets as pcapng, to the file or to standard output.
	Start it before an iWARP connection is made, or Wireshark cannot dissect
	that connection.

*debug* [*--device* _NAME_] [_FILTER_]...
	Print a line for each packet, change of state, event and completion of QPs. A
	packet that is dropped is shown with the reason.

*doctor* [*--since* _TIME_] [*--peer* _ADDRESS_ [*--port* _PORT_]] [*--json*]
	Check the set-up, explain the failures of the last 5 minutes or of _TIME_, and
	name a remedy for each. *--peer* also tries the path to that host on each
	transport, and measures the largest packet that passes. *--port* names an iWARP
	listener there. The exit status is 1 if a check failed.

*fault add* _SPEC_, *fault list* [*--json*], *fault clear* [_ID_]
	Inject a fault into your programs on a running daemon, and print its _ID_;
	list the faults; or remove one, or all that you have added.

*lab* *--hosts* _N_ [*--set* _KEY_=_VALUE_]... [_TEST_]... -- _PROGRAM_...
	Run the program with _N_ hosts at hand, in a user namespace that needs no
	root and leaves nothing behind. Host _I_ has eth0 at 192.0.2.I, the name
	host1, host2 and so on, and a daemon with those settings.

*lab exec* _I_ [*--device* _NAME_]... [*--share-pages*] [_TEST_]... -- _PROGRAM_...
	Within a lab, run the program on host _I_ with verbsd's devices. With no --,
	a shell gets the words, as with ssh. mpirun uses it unless told otherwise.

*--version*, *--help*
	Print that, and exit.

# TESTS

These cover the program and its descendants. A run that fails one exits with
status 1, unless the program has failed too.

*--fault* _SPEC_
	Inject a fault.

*--check* [*--ignore* _KIND_]...
	Report misuse of the verbs, and fail if there is any. The kinds are buffer,
	receive, unsignalled, memlock, cq, events, capacity, key and attributes. A
	note, such as of objects that are left at exit, is no failure.

*--require-traffic*
	Fail if no work request succeeds.

# FAULTS

A _SPEC_ is a comma-separated list of these words.

drop=5%, delay=2ms, jitter=1ms, reorder=5%, duplicate=5%, corrupt=5%, rate=100Mbit, ecn=5%
	What happens to packets. These may be combined.

partition, port=down
	All traffic is lost, and with the second the port is seen to be down.

status=retry\_exc\_err
	A work request completes with that error.

event=qp\_fatal, event=cq\_err, event=device\_fatal
	That object fails.

call=ibv\_reg\_mr,errno=ENOMEM
	That call fails.

device=NAME, pid=PID, qp=QPN, peer=ADDRESS, opcode=write, direction=in, user=NAME
	What the fault is aimed at.

nth=N, after=TIME, for=TIME, seed=N
	When it acts, and which random choices it makes.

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
verbsctl run --fault drop=5%,seed=7 --check --require-traffic -- make check
verbsctl lab --hosts 2 -- mpirun -H host1,host2 ./program
verbsctl capture roce_eth0 | wireshark -k -i -
```

# SEE ALSO

*verbsd*(8), *verbsd.toml*(5)
