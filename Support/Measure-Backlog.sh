#!/usr/bin/env bash
# Measures the broker's memory and a subscription's drain rate, with a small backlog and a large one.
#
# Usage: Support/Measure-Backlog.sh [RECORDS]     (default: 10000000, and a tenth of that)
#
# Records are 100 B, and every tenth is delayed for an hour or two. Each backlog gets a new broker,
# whose data is kept under MQ_BENCH_DIR (default: target/).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

largest=${1:-10000000}
prepare_measuring measure-backlog

for records in $((largest / 10)) "$largest"; do
    port=$(free_port)
    start_broker "$port"
    echo "$records records waiting, $((records / 10)) of them delayed"
    "$mq" bench --target "127.0.0.1:$port" --drain $((records - records / 10)) --delayed $((records / 10))
    echo "peak memory  $(peak_mib "${pids[0]}") MiB"
    kill "${pids[0]}"
    wait "${pids[0]}"
    pids=()
done
