#!/usr/bin/env bash
# Runs the same loads on mq, NATS JetStream, Redis Streams and RabbitMQ, all on loopback.
#
# Usage: Support/Compare-Peers.sh [--seconds N] [--latency-seconds N] [--backlog N] [--runs N]
#                                 [--only publish|drain|replay|latency] [--amqp-only] [--chart FILE]
#
# It installs Debian's nats-server, redis-server and kcat if they are missing, and has micromamba put
# conda-forge's RabbitMQ 4 in MQ_RABBITMQ_PREFIX (default: target/rabbitmq). The brokers keep their
# data under MQ_BENCH_DIR (default: target/), which should be on the disk that you want to measure.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian nats-server:nats-server redis-server:redis-server kcat:kcat
prepare_measuring compare-peers
run_peers --help >/dev/null

bash "$root/Support/Run-RabbitMQ.sh" install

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
kafka_port=$(free_port)
amqp_port=$(free_port)
start_broker "$mq_port" --kafka-listen "127.0.0.1:$kafka_port" --amqp-listen "127.0.0.1:$amqp_port"
nats_port=$(free_port)
start nats "$nats_port" nats-server --jetstream --store_dir "$work/nats" --addr 127.0.0.1 --port "$nats_port"
redis_port=$(free_port)
start redis "$redis_port" redis-server --bind 127.0.0.1 --port "$redis_port" --dir "$work" \
    --appendonly yes --appendfsync always --save '' --auto-aof-rewrite-percentage 0
rabbit_port=$(free_port)
start rabbit "$rabbit_port" bash "$root/Support/Run-RabbitMQ.sh" serve "$work/rabbit" "$rabbit_port"

echo "$("$mq" --version); $(nats-server --version); $(redis-server --version | cut -d' ' -f1-3);" \
    "$(grep -om1 'RabbitMQ [0-9][0-9.]*' "$work/rabbit.log"); $(kcat -V | grep -om1 'librdkafka [0-9][0-9.]*')"
echo "$(nproc) cores, shared by the broker and the client; data on $(df --output=fstype "$work" | tail -n 1)"
noting_stolen_time run_peers nodes --mq "127.0.0.1:$mq_port" --nats "127.0.0.1:$nats_port" --redis "127.0.0.1:$redis_port" \
    --rabbit "127.0.0.1:$rabbit_port" --kafka "127.0.0.1:$kafka_port" --amqp "127.0.0.1:$amqp_port" \
    --work "$work" "$@"
