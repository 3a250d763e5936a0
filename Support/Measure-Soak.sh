#!/usr/bin/env bash
# Runs a mixed load with retention on, and prints the broker's memory, files and disk for each tenth of the time.
#
# Usage: Support/Measure-Soak.sh [MINUTES]     (default: 30)
#
# It installs Debian's curl, jq and kcat if they are missing.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian curl:curl jq:jq kcat:kcat
prepare_measuring measure-soak
port=$(free_port)
kafka=127.0.0.1:$(free_port)
seconds=$((${1:-30} * 60))
end=$((SECONDS + seconds))
start_broker "$port" --kafka-listen "$kafka" --audit-max-bytes 1MiB --scrub-interval 1m --metrics-exposure http
broker=$!

cli() { "$mq" cli --target "127.0.0.1:$port" "$@"; }
api() { curl --silent --show-error --fail-with-body --noproxy '*' -X "$1" -d "${3:-}" "http://127.0.0.1:$port/v1/$2"; }

# Usage: every SECONDS COMMAND...
every() {
    while ((SECONDS < end)); do
        "${@:2}"
        sleep "$1"
    done
}

kept='{"max_age_ms": 60000, "max_bytes": 33554432}'
{
    api PUT streams/orders '{"partitions": 4, "retention": '"$kept"'}'
    api PUT streams/copies '{"retention": '"$kept"'}'
    api PUT streams/tapped '{"retention": '"$kept"'}'
    api PUT streams/keyed '{"cleanup": "compact", "segment_bytes": 1048576}'
    api PUT streams/orders/subscriptions/jobs '{"journal_retention": '"$kept"', "dead_letter_retention": '"$kept"'}'
    api PUT routers/copy '{"source": "orders", "unmatched": "copies"}'
    api PUT taps/sample '{"stream": "orders", "to_stream": "tapped"}'
} >/dev/null

# Acknowledges what it gets, or now and then makes it dead letters.
work_once() {
    local ids verb=ack
    ((RANDOM % 50)) || verb=reject
    ids=$(api POST streams/orders/subscriptions/jobs/receive '{"consumer_id": "w", "max_records": 1000}' | jq -c '{delivery_ids: [.deliveries[].delivery_id]}')
    [[ $ids == *'[]'* ]] || api POST "streams/orders/subscriptions/jobs/$verb" "$ids"
}

# Makes a stream, fills it, drains it and deletes it; then looks around as an operator does.
churn() {
    "$mq" bench --target "127.0.0.1:$port" --drain 50000
    cli metrics
    cli overview
}

orders=$(seq -f '%0200.0f' 500)
keyed=$(seq -f "%g:$(printf '%0100d' 0)" 1000)
loads=()
every 0.25 echo "$orders" | cli publish orders --message-id order &>"$work/published" &
loads+=($!)
every 1 echo "$keyed" | kcat -P -b "$kafka" -t keyed -K: -X enable.idempotence=true &
loads+=($!)
every 0.1 work_once >/dev/null &
loads+=($!)
every 20 churn >/dev/null &
loads+=($!)
timeout "$seconds" "$mq" cli --target "127.0.0.1:$port" group consume orders readers --follow --raw >/dev/null &
timeout "$seconds" kcat -q -b "$kafka" -G readers copies >/dev/null &

echo '| Minute | Resident MiB | Without code, MiB | Open files | Data MiB | sled MiB |'
echo '|---|---|---|---|---|---|'
for ((tenth = 1; tenth <= 10; tenth++)); do
    while ((SECONDS < end - seconds * (10 - tenth) / 10)); do
        sleep 2
        echo "$(resident_mib "$broker") $(anonymous_mib "$broker") $(open_files "$broker") $(du -sm "$work/$port" 2>/dev/null | cut -f1)" \
            "$(du -cm "$work/$port"/shards/*/sled 2>/dev/null | tail -n 1 | cut -f1)"
    done | awk -v minute=$((tenth * seconds / 600)) '
        { for (field = 1; field <= 5; field++) if ($field > most[field]) most[field] = $field }
        END { print "|", minute, "|", most[1], "|", most[2], "|", most[3], "|", most[4], "|", most[5], "|" }'
done
for load in "${loads[@]}"; do
    wait "$load" || die "a load failed"
done
cat "$work/published"
api GET streams/orders/subscriptions/jobs | jq -c '{acked, ready, lost}'
cli health
