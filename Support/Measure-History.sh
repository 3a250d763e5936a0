#!/usr/bin/env bash
# Measures what history and indexes cost, and how long a trace takes among 1 and 10 million records.
#
# Usage: Support/Measure-History.sh [RUNS]     (default: 7)
#
# The brokers keep their data under MQ_BENCH_DIR (default: target/).
#
# Each record has a message id, a correlation id, a type and a key. "Without" has no indexes and no journal.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

runs=${1:-7}
prepare_measuring measure-history
bare=$(free_port)
start_broker "$bare" --indexes false
full=$(free_port)
start_broker "$full"

# Usage: compare TITLE FLAG_WITHOUT FLAG...
compare() {
    rm -f "$work"/{without,with}
    for ((run = 0; run < runs; run++)); do
        sync
        rate without "$bare" ${2:+"$2"} "${@:3}"
        sync
        rate with "$full" "${@:3}"
    done
    awk -v title="$1" -v a="$(median without)" -v b="$(median with)" \
        'BEGIN { printf "| %s | %d | %d | %.2f |\n", title, a, b, b / a }'
}

printf '| Records/s | Without | With | Ratio |\n|---|---|---|---|\n'
compare "Publish 4 × 100 × 100 B" "" --labels --duration 4s
compare "Drain 4 × 100 × 100 B" --no-journal --labels --drain 500000

printf '\n| Records | First traces ms | Later traces ms | Scan ms | Scan ÷ later |\n|---|---|---|---|---|\n'
for records in 1000000 10000000; do
    "$mq" bench --target "127.0.0.1:$full" --labels --drain "$records" --trace | awk -v records="$records" '
        $1 == "first" { first = $3 }
        $1 == "trace" { trace = $3 }
        $1 == "scan" { printf "| %d | %.2f | %.2f | %d | %d |\n", records, first, trace, $3, $3 / trace }'
done
