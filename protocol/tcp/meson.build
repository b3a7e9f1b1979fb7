tcp_sources = []
