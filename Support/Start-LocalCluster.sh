#!/usr/bin/env bash
# Runs a local cluster in the foreground, as site-a with metrics exposed, until Ctrl-C or SIGTERM.
# The cluster has one node. A node that is killed stays down.
#
#   MQ_LOCAL_CLUSTER_DIR    where node-N/ and node-N.pid are kept (default: target/local-cluster);
#                           STORNAMICS_LOCAL_CLUSTER_DIR is taken too
#   MQ_LOCAL_CLUSTER_PORT   the first node's port (default: 9101)
#   MQ_BIN                  the mq to run (default: build one)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

(($# == 0)) || die "this script takes no arguments; its settings are listed at its top"
directory=${MQ_LOCAL_CLUSTER_DIR:-${STORNAMICS_LOCAL_CLUSTER_DIR:-$root/target/local-cluster}}
first_port=${MQ_LOCAL_CLUSTER_PORT:-9101}
nodes=(1)

mq=${MQ_BIN:-}
if [[ -z $mq ]]; then
    cargo build --release --locked --manifest-path "$root/Cargo.toml"
    mq=${CARGO_TARGET_DIR:-$root/target}/release/mq
fi

pid_files=()
# shellcheck disable=SC2317 # The trap calls it.
stop() {
    local running
    mapfile -t running < <(jobs -pr)
    ((${#running[@]} == 0)) || kill -TERM "${running[@]}" 2>/dev/null || true
    wait || true
    rm -f "${pid_files[@]}"
}
trap stop EXIT
trap 'exit 0' INT TERM

mkdir -p "$directory"
for node in "${nodes[@]}"; do
    port=$((first_port + node - 1))
    ! is_listening "$port" || die "port $port is taken; stop what uses it, or set MQ_LOCAL_CLUSTER_PORT"
    "$mq" serve --data-dir "$directory/node-$node" --listen "127.0.0.1:$port" \
        --node-id "node-$node" --site site-a --metrics-exposure http &
    pid_files+=("$directory/node-$node.pid")
    echo $! >"$directory/node-$node.pid"
    wait_for_port "$port" $! || die "node-$node did not start"
done

echo "site-a is running from $directory; stop it with Ctrl-C"
wait
die "every node has stopped"
