tcp_tests = []
