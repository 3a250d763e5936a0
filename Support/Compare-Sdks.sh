#!/usr/bin/env bash
# Publishes and works jobs from Python and Node.js: with mq's SDKs, and with pika and amqplib on a
# RabbitMQ quorum queue.
#
# Usage: Support/Compare-Sdks.sh [RUNS [JOBS]]
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

prepare_measuring compare-sdks
sdks=$(cd "$work" && pwd)/sdks
install_sdks "$sdks"
install_python "$sdks" pika==1.5.2
npm install --silent --no-audit --no-fund --prefix "$sdks" amqplib@2.4.4
cp "$root"/Support/sdks/load.* "$sdks"

mq_port=$(free_port)
start_broker "$mq_port"
bash "$root/Support/Run-RabbitMQ.sh" install
rabbit_port=$(free_port)
bash "$root/Support/Run-RabbitMQ.sh" serve "$work/rabbit" "$rabbit_port" >"$work/rabbit.log" 2>&1 &
pids+=($!)
wait_for_port "$rabbit_port" $! || die "RabbitMQ did not start: $(cat "$work/rabbit.log")"

clients=(python asyncio pika typescript amqplib)
for ((run = 0; run < ${1:-5}; run++)); do
    for client in "${clients[@]}"; do
        program=("$sdks/bin/python" "$sdks/load.py")
        [[ $client != typescript && $client != amqplib ]] || program=(node "$sdks/load.mjs")
        port=$mq_port
        [[ $client != pika && $client != amqplib ]] || port=$rabbit_port
        sync
        rates=$(timeout 120 "${program[@]}" "$client" "127.0.0.1:$port" "${2:-100000}")
        echo "${rates% *}" >>"$work/$client-publish"
        echo "${rates#* }" >>"$work/$client-work"
    done
done
for client in "${clients[@]}"; do
    echo "$client: publishes $(median "$client-publish") and works $(median "$client-work") jobs a second"
done
