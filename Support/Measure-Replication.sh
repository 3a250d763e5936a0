#!/usr/bin/env bash
# Measures how fast a replication worker catches up, beside the rate at which the same records were published.
#
# Usage: Support/Measure-Replication.sh [RUNS]     (default: 5)
#
# The brokers keep their data under MQ_BENCH_DIR (default: target/).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

prepare_measuring measure-replication
from=$(free_port)
start_broker "$from" --site site-a
to=$(free_port)
start_broker "$to" --site site-b

printf '| Records/s | Publishing | Catching up | Ratio |\n|---|---|---|---|\n'
for size in 100 1024; do
    rm -f "$work"/{published,shipped}
    for ((run = 0; run < ${1:-5}; run++)); do
        sync
        "$mq" bench --target "127.0.0.1:$from" --size "$size" --duration 3s --replicate-to "127.0.0.1:$to" |
            awk -v work="$work" '$1 == "records/s" { print $2 >>(work "/published") } $1 == "catch-up/s" { print $2 >>(work "/shipped") }'
    done
    awk -v size="$size" -v a="$(median published)" -v b="$(median shipped)" \
        'BEGIN { printf "| 4 × 100 × %d B | %d | %d | %.2f |\n", size, a, b, b / a }'
done
