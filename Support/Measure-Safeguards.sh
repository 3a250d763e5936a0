#!/usr/bin/env bash
# Measures what keys, quotas, audit and metrics cost, and what a tenant that hammers on its quota
# costs another.
#
# Usage: Support/Measure-Safeguards.sh [RUNS]     (default: 7)
#
# The brokers keep their data under MQ_BENCH_DIR (default: target/).
#
# "With" has an API key, all quotas, audit counts and a scrape each second. The neighbour has 64 connections, and
# sends again as soon as it is refused.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

runs=${1:-7}
prepare_measuring measure-safeguards

admin() { "$mq" cli --target "127.0.0.1:$guarded" --api-key-file "$work/admin" "$@"; }

bare=$(free_port)
start_broker "$bare" --audit-traffic false
guarded=$(free_port)
head -c 24 /dev/urandom | base64 >"$work/admin"
start_broker "$guarded" --auth-mode api-key --admin-key-file "$work/admin" --metrics-exposure http

quotas=()
for quota in publish_records_per_second publish_bytes_per_second read_bytes_per_second \
    requests_per_second stored_bytes streams consumer_groups connections; do
    quotas+=(--quota "$quota=1000000000000")
done
for name in quiet noisy; do
    admin tenant create "$name" "${quotas[@]}" >/dev/null
    admin principal create "$name" --tenant "$name" --grant 'publish,manage,purge:mq-bench-*' "${quotas[@]}" >/dev/null
    admin key create "$name" >"$work/$name" 2>/dev/null
done
admin tenant update noisy --quota publish_records_per_second=5000 >/dev/null

while admin metrics >/dev/null; do sleep 1; done &
pids+=($!)

echo "| Load | Without | With | Ratio | With a neighbour hammering | Ratio |"
echo "|---|---|---|---|---|---|"
for load in "4 100" "64 1"; do
    read -r connections batch <<<"$load"
    flags=(--duration 3s --connections "$connections" --batch "$batch")
    rm -f "$work"/{without,with,beside}
    # They take turns, so that a slow spell of the machine hits all alike.
    for ((run = 0; run < runs; run++)); do
        sync
        rate without "$bare" "${flags[@]}"
        sync
        rate with "$guarded" "${flags[@]}" --api-key-file "$work/quiet"
        sync
        rate hammering "$guarded" --duration 3s --connections 64 --hammer --api-key-file "$work/noisy" &
        rate beside "$guarded" "${flags[@]}" --api-key-file "$work/quiet"
        wait $!
    done
    awk -v title="$connections × $batch × 100 B" -v a="$(median without)" -v b="$(median with)" -v c="$(median beside)" \
        'BEGIN { printf "| %s | %d | %d | %.2f | %d | %.2f |\n", title, a, b, b / a, c, c / b }'
done
echo "The neighbour got $(median hammering) records a second, on a quota of 5000."
