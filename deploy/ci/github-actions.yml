on: push
jobs:
  rdma-tests:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update && sudo apt-get install -y ibverbs-providers librdmacm-dev
      - run: curl -fsSL "${{ vars.VERBSD_BUNDLE_URL }}" | tar -xz -C "$RUNNER_TEMP"
      - run: echo "$RUNNER_TEMP"/verbsd-*/bin >>"$GITHUB_PATH"
      - run: verbsctl run --name rxe0 -- make check
