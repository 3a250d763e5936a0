#!/usr/bin/env bash
# Measures memory and the time to be ready after kill -9, with many gibibytes stored.
#
# Usage: Support/Measure-Recovery.sh [GIBIBYTES]     (default: 5)
#
# Every record is 1 KiB and has a message id, so dedup is at its bound in both shards. The broker
# is killed while it is being published to. Its data is kept under MQ_BENCH_DIR (default: target/).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

records=$((${1:-5} * 1024 * 1024))
cargo build --release --locked --manifest-path "$root/Cargo.toml"
bin=${CARGO_TARGET_DIR:-$root/target}/release
work=$(mktemp -d "${MQ_BENCH_DIR:-$bin/..}/measure-recovery.XXXXXX")
address=127.0.0.1:$(free_port)
broker=
trap '[[ -z $broker ]] || kill "$broker"; wait; rm -rf "$work"' EXIT

cli() { "$bin/mq" cli --target "$address" --retry-for 0s "$@"; }
now_ms() { date +%s%3N; }

# Usage: publish ID-PREFIX COUNT
publish() {
    head -n "$2" < <(yes "$(head -c 768 /dev/urandom | base64 -w 0)") | cli publish big --message-id "$1"
}

start() {
    "$bin/mq" serve --data-dir "$work/data" --listen "$address" >>"$work/log" 2>&1 &
    broker=$!
    until cli ready &>/dev/null; do
        kill -0 "$broker" || die "the broker did not start: $(cat "$work/log")"
    done
}

start
cli stream create big --partitions 2 >/dev/null
publish fill "$records"
echo "peak memory while publishing: $(peak_mib "$broker") MiB"

for round in 1 2 3; do
    publish "round-$round" $((records / 5)) &>/dev/null &
    sleep 1
    kill -9 "$broker"
    wait "$broker" $! 2>/dev/null || true
    started=$(now_ms)
    start
    echo "ready $(($(now_ms) - started)) ms after kill -9"
done

echo "read back $(cli read big --raw | wc -l) records from $(du -sh "$work/data" | cut -f1)"
echo "peak memory while recovering and reading: $(peak_mib "$broker") MiB"
