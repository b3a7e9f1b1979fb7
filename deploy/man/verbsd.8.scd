verbsd(8)

# NAME

verbsd - an RDMA network card made of software

# SYNOPSIS

*verbsd* [*--netdev* _IF_]... [_OPTION_]...

# DESCRIPTION

*verbsd* serves the RDMA devices roce\_IF (RoCEv2) and iwarp\_IF (iWARP) on
each interface. Unmodified libibverbs and librdmacm programs reach them through
*verbsctl run*. The interface keeps carrying all its other traffic.

With no *--netdev* or *--config*, the settings come from
_/etc/verbsd/verbsd.toml_. Flags override the file. *verbsd.toml*(5) explains
each setting.

# OPTIONS

*--netdev* _IF_
	An interface to serve, in place of the file's devices. May repeat.

*--config* _FILE_
	Read this file.

*--check-config* _FILE_
	Print the settings that the file gives, or its first error, and exit.

*--set* _KEY_=_VALUE_
	Any key outside [[device]], as in limits.per_user.qps=1000.

*--name* [_DEVICE_=]_NAME_
	Rename that device, or the first, for example to rxe0.

*--link* _KIND_
	The link of every device that has no DPDK port.

*--dpdk-port* _PORT_
	A PCI address or vdev string for DPDK to own. The *--netdev* before it
	names the port's TAP.

*--workers* _N_, *--poll* _CONTEXT_, *--packet-buffers* _N_, *--adaptive-moderation*
	The keys of [workers].

*--log-level* _LEVEL_
	The key logging.level.

*--metrics* [_ADDRESS_:]_PORT_
	The key metrics.listen.

*--roce-ecn*, *--roce-bulk-leg*, *--roce-max-mtu*
	The keys of [roce]. Each takes a number, or on or off.

*--iwarp-mpa-revision*, *--iwarp-crc*, *--iwarp-markers*, *--iwarp-peer-to-peer*, *--iwarp-extensions*, *--iwarp-port-mapper*, *--iwarp-receive-wait-ms*, *--iwarp-timeout-ms*
	The keys of [iwarp]. Each takes a number, or on or off.

*--socket-group* _GROUP_
	Serve only root, the daemon's own user and this group. The default is
	anyone.

*--private*
	Be the daemon that *verbsctl run* starts when there is none.

*--version*, *--help*
	Print that, and exit.

# SIGNALS

SIGHUP
	Read the file again, and apply its log level and limits. A bad file changes
	nothing.

SIGINT, SIGTERM
	Disconnect the peers of RDMA CM connections, and exit. Programs get
	IBV_EVENT_DEVICE_FATAL.

# SYSTEMD

_verbsd.service_ runs the daemon as the user verbsd, with no capability,
for the members of the group verbsd. A thread that stops for 30 seconds trips
the watchdog, and the daemon is restarted.

For the link af_packet, af_xdp or dpdk, copy its drop-in from
_/usr/share/verbsd/systemd_ to _/etc/systemd/system/verbsd.service.d_.

# ENVIRONMENT

VERBSD_RUNTIME_DIR
	The runtime directory, which holds the control socket. The default is
	_/run/verbsd_, or a directory of the user's own if that cannot be written.

# EXIT STATUS

0 after a signal to stop, 2 for an error in the flags or the file, and 1 for
any other failure.

# SEE ALSO

*verbsctl*(1), *verbsd.toml*(5)
