#!/usr/bin/env bash
# Runs the same loads on mq, NATS JetStream, Redis Streams and RabbitMQ, all on loopback.
#
# Usage: Support/Compare-Peers.sh [--seconds N] [--latency-seconds N] [--backlog N] [--runs N]
#                                 [--only publish|drain|replay|latency] [--chart FILE]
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

rabbit=${MQ_RABBITMQ_PREFIX:-${CARGO_TARGET_DIR:-$root/target}/rabbitmq}
if [[ ! -x $rabbit/bin/rabbitmq-server ]]; then
    command -v micromamba >/dev/null || die "install micromamba, which fetches RabbitMQ 4"
    micromamba create --yes --quiet --prefix "$rabbit" --channel conda-forge 'rabbitmq-server>=4,<5' >&2
fi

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
start_broker "$mq_port" --kafka-listen "127.0.0.1:$kafka_port"
nats_port=$(free_port)
start nats "$nats_port" nats-server --jetstream --store_dir "$work/nats" --addr 127.0.0.1 --port "$nats_port"
redis_port=$(free_port)
start redis "$redis_port" redis-server --bind 127.0.0.1 --port "$redis_port" --dir "$work" \
    --appendonly yes --appendfsync always --save '' --auto-aof-rewrite-percentage 0

# Erlang would start a port mapper of its own, on every address, and leave it running.
epmd_port=$(free_port)
start epmd "$epmd_port" "$rabbit/bin/epmd" -address 127.0.0.1 -port "$epmd_port"
rabbit_port=$(free_port)
mkdir "$work/rabbit"
echo '[].' >"$work/rabbit/plugins"
cat >"$work/rabbit/rabbitmq.conf" <<EOF
listeners.tcp.1 = 127.0.0.1:$rabbit_port
distribution.listener.interface = 127.0.0.1
EOF
start rabbit "$rabbit_port" env PATH="$rabbit/bin:$PATH" HOME="$work/rabbit" \
    ERL_EPMD_PORT="$epmd_port" ERL_EPMD_ADDRESS=127.0.0.1 \
    RABBITMQ_NODENAME=bench@localhost RABBITMQ_DIST_PORT="$(free_port)" \
    RABBITMQ_CONFIG_FILE="$work/rabbit/rabbitmq.conf" RABBITMQ_ENABLED_PLUGINS_FILE="$work/rabbit/plugins" \
    RABBITMQ_MNESIA_BASE="$work/rabbit" RABBITMQ_LOG_BASE="$work/rabbit" RABBITMQ_LOGS=- \
    ERL_FLAGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}' \
    "$rabbit/lib/rabbitmq/sbin/rabbitmq-server"

echo "$("$mq" --version); $(nats-server --version); $(redis-server --version | cut -d' ' -f1-3);" \
    "$(grep -om1 'RabbitMQ [0-9][0-9.]*' "$work/rabbit.log"); $(kcat -V | grep -om1 'librdkafka [0-9][0-9.]*')"
echo "$(nproc) cores, shared by the broker and the client; data on $(df --output=fstype "$work" | tail -n 1)"
noting_stolen_time run_peers nodes --mq "127.0.0.1:$mq_port" --nats "127.0.0.1:$nats_port" --redis "127.0.0.1:$redis_port" \
    --rabbit "127.0.0.1:$rabbit_port" --kafka "127.0.0.1:$kafka_port" --work "$work" "$@"
