#!/usr/bin/env bash
# Runs the same publish loads on mq, NATS JetStream and Redis Streams, all on loopback.
#
# Usage: Support/Compare-Peers.sh [--seconds N] [--runs N]
#
# It installs Debian's nats-server and redis-server if they are missing. The brokers keep their
# data under MQ_BENCH_DIR (default: target/), which should be on the disk that you want to measure.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian nats-server:nats-server redis-server:redis-server
cargo build --release --locked --manifest-path "$root/Cargo.toml" --package mq --package mq-peers
bin=${CARGO_TARGET_DIR:-$root/target}/release

work=$(mktemp -d "${MQ_BENCH_DIR:-$bin/..}/compare-peers.XXXXXX")
pids=()
finish() {
    if ((${#pids[@]})); then
        kill "${pids[@]}" 2>/dev/null || true
        wait "${pids[@]}" 2>/dev/null || true
    fi
    rm -rf "$work"
}
trap finish EXIT

# Usage: start NAME PORT COMMAND...
start() {
    local name=$1 port=$2
    shift 2
    "$@" >"$work/$name.log" 2>&1 &
    pids+=($!)
    wait_for_port "$port" $! || {
        cat "$work/$name.log" >&2
        die "$name did not start"
    }
}

mq_port=$(free_port)
start mq "$mq_port" "$bin/mq" serve --data-dir "$work/mq" --listen "127.0.0.1:$mq_port"
nats_port=$(free_port)
start nats "$nats_port" nats-server --jetstream --store_dir "$work/nats" --addr 127.0.0.1 --port "$nats_port"
redis_port=$(free_port)
start redis "$redis_port" redis-server --bind 127.0.0.1 --port "$redis_port" --dir "$work" \
    --appendonly yes --appendfsync always --save '' --auto-aof-rewrite-percentage 0

echo "$("$bin/mq" --version); $(nats-server --version); $(redis-server --version | cut -d' ' -f1-3)"
echo "$(nproc) cores, shared by the broker and the client; data on $(df --output=fstype "$work" | tail -n 1)"
"$bin/mq-peers" --mq "127.0.0.1:$mq_port" --nats "127.0.0.1:$nats_port" --redis "127.0.0.1:$redis_port" "$@"
