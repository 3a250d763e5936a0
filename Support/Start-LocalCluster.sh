#!/usr/bin/env bash
# Runs a local cluster in the foreground, as site-a with metrics exposed, until Ctrl-C or SIGTERM.
# Its three nodes talk to each other 10 ports above their own. One that is killed stays down.
#
#   --with-site-b           also run a broker of the site site-b, 100 ports above the first node
#   MQ_LOCAL_CLUSTER_DIR    where node-N/ and node-N.pid are kept (default: target/local-cluster);
#                           STORNAMICS_LOCAL_CLUSTER_DIR is taken too
#   MQ_LOCAL_CLUSTER_PORT   the first node's port (default: 9101)
#   MQ_BIN                  the mq to run (default: build one)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

[[ $# == 0 || $* == --with-site-b ]] || die "the only argument is --with-site-b; other settings are listed at the top of this script"
directory=${MQ_LOCAL_CLUSTER_DIR:-${STORNAMICS_LOCAL_CLUSTER_DIR:-$root/target/local-cluster}}
first_port=${MQ_LOCAL_CLUSTER_PORT:-9101}
nodes=(1 2 3)

mq=${MQ_BIN:-}
[[ -n $mq ]] || build_release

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

# Usage: start NAME PORT FLAG...
start() {
    ! is_listening "$2" || die "port $2 is taken; stop what uses it, or set MQ_LOCAL_CLUSTER_PORT"
    "$mq" serve --data-dir "$directory/$1" --listen "127.0.0.1:$2" --metrics-exposure http "${@:3}" &
    pid_files+=("$directory/$1.pid")
    echo $! >"$directory/$1.pid"
    wait_for_port "$2" $! || die "$1 did not start"
}

mkdir -p "$directory"
peers=127.0.0.1:$((first_port + 10)),127.0.0.1:$((first_port + 11)),127.0.0.1:$((first_port + 12))
for node in "${nodes[@]}"; do
    start "node-$node" $((first_port + node - 1)) --node-id "node-$node" --site site-a \
        --cluster-listen "127.0.0.1:$((first_port + node + 9))" --peers "$peers"
done
for node in "${nodes[@]}"; do
    wait_until_ready $((first_port + node - 1)) "$(<"$directory/node-$node.pid")" || die "node-$node did not start"
done
(($# == 0)) || start site-b $((first_port + 100)) --node-id site-b-1 --site site-b

echo "site-a is running from $directory; stop it with Ctrl-C"
wait
die "every node has stopped"
