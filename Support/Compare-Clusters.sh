#!/usr/bin/env bash
# Compares three nodes of mq with three of NATS JetStream, all on loopback: publishing, and the
# time until writes resume after the leader's death. It also measures what idle streams cost.
#
# Usage: Support/Compare-Clusters.sh [--runs N]
#
# It installs Debian's nats-server if that is missing. The data is under MQ_BENCH_DIR (default: target/).
#
# Publishers go to the stream's leader. After it is killed, a client tries a survivor every 100 ms, for at most 30
# s. JetStream gets new nodes for each death, because its stream stops taking writes after three in a row.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian nats-server:nats-server
prepare_measuring compare-clusters
echo "$("$mq" --version); $(nats-server --version); $(nproc) cores, shared by all nodes and the client"
noting_stolen_time run_peers clusters --mq "$mq" --work "$work" "$@"
