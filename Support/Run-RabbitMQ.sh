#!/usr/bin/env bash
# Runs RabbitMQ 4 on loopback until it is told to stop, as a peer for benchmarks and tests.
#
# Usage: Support/Run-RabbitMQ.sh install
#        Support/Run-RabbitMQ.sh serve DIRECTORY PORT [PLUGIN]
#        Support/Run-RabbitMQ.sh ctl DIRECTORY ARGUMENT...
#
# micromamba puts conda-forge's build in MQ_RABBITMQ_PREFIX (default: target/rabbitmq).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

prefix=${MQ_RABBITMQ_PREFIX:-${CARGO_TARGET_DIR:-$root/target}/rabbitmq}
if [[ ! -x $prefix/bin/rabbitmq-server ]]; then
    command -v micromamba >/dev/null || die "install micromamba, which fetches RabbitMQ 4"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge 'rabbitmq-server>=4.2,<4.3' >&2
fi
[[ ${1:?give install, serve or ctl} != install ]] || exit 0

home=${2:?give a directory}
mkdir -p "$home"
[[ $1 != serve ]] || free_port >"$home/epmd-port"
export PATH=$prefix/bin:$PATH HOME=$home RABBITMQ_NODENAME=peer@localhost ERL_EPMD_ADDRESS=127.0.0.1
export ERL_FLAGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
ERL_EPMD_PORT=$(<"$home/epmd-port")
export ERL_EPMD_PORT
[[ $1 != ctl ]] || exec "$prefix/lib/rabbitmq/sbin/rabbitmqctl" --quiet "${@:3}"

echo "[${4:-}]." >"$home/plugins"
cat >"$home/rabbitmq.conf" <<END
listeners.tcp.1 = 127.0.0.1:${3:?give a port}
distribution.listener.interface = 127.0.0.1
END
pids=()
trap 'kill "${pids[@]}" 2>/dev/null || true; wait' EXIT
# Erlang would start a port mapper of its own, on every address, and leave it running.
epmd -address 127.0.0.1 -port "$ERL_EPMD_PORT" &
pids+=($!)
RABBITMQ_DIST_PORT=$(free_port) RABBITMQ_CONFIG_FILE=$home/rabbitmq.conf RABBITMQ_ENABLED_PLUGINS_FILE=$home/plugins \
    RABBITMQ_MNESIA_BASE=$home RABBITMQ_LOG_BASE=$home RABBITMQ_LOGS=- RABBITMQ_PID_FILE=$home/pid \
    "$prefix/lib/rabbitmq/sbin/rabbitmq-server" &
pids+=($!)
wait $!
