verbsd.toml(5)

# NAME

verbsd.toml - the settings of verbsd

# DESCRIPTION

_/etc/verbsd/verbsd.toml_ is TOML, in UTF-8. Choices may be in any letter case.
Times need a unit ("500ms", "30s"), and sizes may have one ("512MiB", "1.5GB").
*verbsd --check-config* _FILE_ prints every key with its value.

A reload applies [logging] and [limits]. The rest needs a restart.

# [[device]]

One for each interface, or for each of its transports.

*netdev*
	The interface. One that is missing is served when it appears.

*port*
	A PCI address or vdev string for DPDK to own. *link* is then "dpdk", and
	*netdev* names the TAP that the daemon makes, by default dpdk0 and so on.

*transport*
	"roce", "iwarp" or "both" (the default).

*link*
	"af_packet", "af_xdp", "socket", "dpdk", or "none" to reach only this host.
	"auto" (the default) is socket.

*name*
	In place of roce\_NETDEV or iwarp\_NETDEV. With both transports it names
	the RoCE device.

# [workers]

*count*
	Datapath threads, from 1 (the default) to 32.

*poll*
	"adaptive" (the default) spins while that pays, "interrupt" sleeps whenever
	it is idle, and "busy" takes a core for each worker.

*adaptive_moderation*
	Delay completion events while that raises throughput. Default false.

*packet_buffers*
	Buffers for each worker. The default, 0, is as many as the links need.

# [logging]

*level*
	"error", "warning", "info" (the default) or "debug".

# [metrics]

*listen*
	Where Prometheus finds /metrics: "IPV4:PORT", a port alone for loopback,
	or "off" (the default). There is no authentication.

*lifespan*
	How often the counters in the sysfs tree are rewritten. Default "1s".

# [roce]

*ecn*
	Send RC packets as ECN-capable, and slow down on a CNP. Default true.

*bulk_leg*
	With a peer that is verbsd too, send RC packets under its grants, and
	retransmit only what is lost. Default true.

*max_mtu*
	The largest RDMA MTU that a port may have, from 256 to 4096. Default 4096.

# [iwarp]

*mpa_revision*
	The highest MPA revision to negotiate: 1 or 2 (the default).

*crc*, *markers*
	Request MPA CRCs or markers from the peer. Defaults true and false.

*peer_to_peer*
	Let the accepting end send first. Default true.

*extensions*
	Atomics and immediate data, from RFC 7306. Default true.

*port_mapper*
	Ask and answer other hosts' port mappers, on UDP port 3935. Default true.

*receive_wait*
	How long a SEND waits for a receive work request (WR). Default "1s".

*timeout*
	How long a peer has to connect, to close, or to answer TCP. Default "30s".

# [limits.per_user] and [limits.overall]

The most that one user, and that all users together, may hold: a number, or
"unlimited". A verb that would pass a limit fails with ENOMEM, or with EMFILE
for *descriptors*. *verbsctl status* shows each limit and its use.

The three limits on memory, and *descriptors*, are "auto" by default. One user
may then have an eighth of the machine's or the cgroup's memory for each of the
three, and half of the daemon's file descriptors. All users may have a quarter,
and three quarters.

*clients*
	Connections to the daemon. Those of root and the daemon's own user are not
	counted.

*contexts*, *pds*, *ahs*, *mrs*, *mws*, *channels*, *cqs*, *srqs*, *qps*, *cm_ids*
	Open devices, and the objects of those kinds.

*half_open*
	Connection requests that have reached a listener and are not yet established.

*taps*
	Runs of *verbsctl capture*, *debug* and *doctor --peer*.

*memberships*
	Attachments of QPs to multicast groups, and joins through the RDMA CM.

*shared_regions*, *shared_memory*
	Memory regions (MRs) in shared pages, and their size. Further MRs use the
	memory descriptor.

*ring_memory*
	The size of all queues.

*object_memory*
	The memory that the daemon itself needs for objects, reports and captures.

*descriptors*
	The file descriptors that the daemon needs for connections, open devices,
	channels, multicast groups and iWARP connections.

# SEE ALSO

*verbsd*(8), *verbsctl*(1)
