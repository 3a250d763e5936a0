#!/usr/bin/env bash
# Measures the broker's memory and the time of each call on jobs, with few delayed jobs and with many.
#
# Usage: Support/Measure-Jobs.sh [JOBS]     (default: 10000000, and a tenth of that)
#
# Each size gets a new broker, whose data is kept under MQ_BENCH_DIR (default: target/).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

largest=${1:-10000000}
install_debian curl:curl
prepare_measuring measure-jobs

# Usage: call FILE PATH CURL_ARGUMENT...
# Adds the milliseconds of one call to FILE.
call() {
    curl --silent --show-error --fail --output /dev/null --write-out '%{time_total}\n' "$MQ_TARGET/v1/streams/work/$2" "${@:3}" |
        awk '{ printf "%.1f\n", $1 * 1000 }' >>"$work/$1"
}

echo '| Delayed jobs | Status, ms | Reschedule, ms | Cancel, ms | A page of 100, ms | Peak memory, MiB |'
for jobs in $((largest / 10)) "$largest"; do
    port=$(free_port)
    start_broker "$port"
    export MQ_TARGET=http://127.0.0.1:$port
    "$mq" cli stream create work >/dev/null
    "$mq" cli subscription create work jobs >/dev/null
    awk -v jobs="$jobs" 'BEGIN { for (n = 0; n < jobs; n++)
        printf "{\"payload\": \"%0100d\", \"message_id\": \"job-%d\", \"delay_ms\": %d}\n", n, n, 3600000 * (1 + rand()) }' |
        "$mq" cli publish work --format records >/dev/null
    for number in $(shuf --input-range "0-$((jobs - 1))" --head-count 201); do
        call "status$jobs" "jobs/job-$number"
        call "reschedule$jobs" "jobs/job-$number/reschedule" --data '{"delay_ms": 600000}'
        call "cancel$jobs" "jobs/job-$number/cancel" --request POST
        call "list$jobs" "jobs?state=delayed&page=0:$number"
    done
    echo "| $jobs | $(median "status$jobs") | $(median "reschedule$jobs") | $(median "cancel$jobs") |" \
        "$(median "list$jobs") | $(peak_mib "${pids[0]}") |"
    kill "${pids[0]}"
    wait "${pids[0]}"
    pids=()
done
