#!/usr/bin/env bash
# Measures the memory that mq and RabbitMQ need for 10,000 durable queues, and for 1,000 exclusive
# queues that are made and dropped each second. Each run has a new broker.
#
# Usage: Support/Compare-Queues.sh [RUNS]
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

prepare_measuring compare-queues
run_peers --help >/dev/null
bash "$root/Support/Run-RabbitMQ.sh" install

for load in lasting temporary; do
    flags=()
    [[ $load == lasting ]] || flags=(--temporary)
    for broker in mq RabbitMQ; do
        for ((run = 0; run < ${1:-3}; run++)); do
            port=$(free_port)
            if [[ $broker == mq ]]; then
                start_broker "$(free_port)" --amqp-listen "127.0.0.1:$port"
                pid=${pids[0]}
            else
                bash "$root/Support/Run-RabbitMQ.sh" serve "$work/$port" "$port" >>"$work/log" 2>&1 &
                pids=($!)
                wait_for_port "$port" $! || die "RabbitMQ did not start: $(cat "$work/log")"
                pid=$(<"$work/$port/pid")
            fi
            figures=$(run_peers queues "127.0.0.1:$port" "$pid" "${flags[@]}")
            echo "${figures% *}" >>"$work/$load-$broker-rate"
            echo "${figures#* }" >>"$work/$load-$broker-mib"
            # RabbitMQ would take minutes to close so many queues.
            kill -9 "$pid"
            wait "${pids[@]}" 2>/dev/null || true
            pids=()
        done
        echo "$broker, $load queues: $(median "$load-$broker-rate") made a second, $(median "$load-$broker-mib") MiB at most"
    done
done
