link_sources = files('af_packet_link.cc')
link_needs = []
