#!/usr/bin/env bash
# Puts the same load on clusters of 3, 6 and 12 nodes, all on loopback, and shows what it costs a node.
#
# Usage: Support/Measure-Growth.sh [--runs N]
#
# It installs Debian's iproute2 if that is missing. The data is under MQ_BENCH_DIR (default: target/).
#
# Two cores can't show a cluster taking more. So the SDK publishes 24,000 records of 1 KiB a second to 48 streams,
# and the kernel counts each node's disk, network and CPU for 12 s.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian ss:iproute2
prepare_measuring measure-growth
echo "$("$mq" --version); $(nproc) cores, shared by all nodes and the client"
noting_stolen_time run_peers growth --mq "$mq" --work "$work" "$@"
