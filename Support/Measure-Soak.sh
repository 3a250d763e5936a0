#!/usr/bin/env bash
# Runs a mixed load with retention on, and prints the broker's memory, files and disk for each tenth of the time.
#
# Usage: Support/Measure-Soak.sh [MINUTES]     (default: 30)
#
# The load uses HTTP, sessions, Kafka, AMQP, MQTT bridges and push. It installs their clients, Mosquitto and nginx from Debian.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian curl:curl jq:jq kcat:kcat amqp-publish:amqp-tools mosquitto:mosquitto mosquitto_pub:mosquitto-clients nginx:nginx-light
prepare_measuring measure-soak
port=$(free_port)
kafka=127.0.0.1:$(free_port)
amqp=127.0.0.1:$(free_port)
mqtt=$(free_port)
hook=$(free_port)
seconds=$((${1:-30} * 60))
mosquitto -p "$mqtt" &>/dev/null &
pids+=($!)
cat >"$work/nginx.conf" <<END
daemon off; master_process off; pid $work/nginx.pid; events {}
http { access_log off; server { listen 127.0.0.1:$hook; return 204; } }
END
nginx -e stderr -c "$work/nginx.conf" &
pids+=($!)
end=$((SECONDS + seconds))
start_broker "$port" --kafka-listen "$kafka" --amqp-listen "$amqp" --mqtt-allow 127.0.0.1 --webhook-allow 127.0.0.1 \
    --audit-max-bytes 1MiB --scrub-interval 1m --metrics-exposure http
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
    for stream in readings commands ticks; do
        api PUT "streams/$stream" '{"retention": '"$kept"'}'
    done
    cli bridge create in --mqtt "mqtt://127.0.0.1:$mqtt" --topic 'sensors/#' --to readings
    cli bridge create out --mqtt "mqtt://127.0.0.1:$mqtt" --topic commands --from commands
    cli subscription create readings hook --push "http://127.0.0.1:$hook"
    cli schedule create tick --stream ticks --every 1s
    cli subscription create ticks fair --fair-by-key
    cli queue create mail
    cli exchange bind amq.topic --queue mail --key 'mail.#'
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
    cli dead-letter discard orders jobs --yes
    cli metrics
    cli overview
}

# Sends mail and takes it, while a temporary queue watches.
use_amqp() {
    timeout 1 amqp-consume --url "amqp://$amqp" --exchange amq.topic --routing-key '#' --count 1 cat 2>/dev/null &
    seq 20 | amqp-publish --url "amqp://$amqp" --exchange amq.topic --routing-key mail.new --line-buffered
    amqp-consume --url "amqp://$amqp" --queue mail --count 20 cat
    wait $! || true
}

# Publishes in a transaction, and cancels what it has published.
use_jobs() {
    local id=$RANDOM$RANDOM$SECONDS
    api POST transactions '{"publish": [{"stream": "commands", "records": [{"payload": 1}]},
        {"stream": "ticks", "records": [{"payload": 2, "message_id": "'"$id"'", "delay_ms": 5000}]}]}'
    cli job cancel ticks "$id"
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
every 1 use_amqp >/dev/null &
loads+=($!)
every 1 use_jobs >/dev/null &
loads+=($!)
every 1 mosquitto_pub -h 127.0.0.1 -p "$mqtt" -q 1 -t sensors/1 -m 21.5 --repeat 100 &
loads+=($!)
timeout "$seconds" "$mq" cli --target "127.0.0.1:$port" work ticks fair -- true &>/dev/null &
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
for queue in orders/jobs mail/amqp readings/hook commands/bridge.out ticks/fair; do
    echo "$queue $(api GET "streams/${queue/\//\/subscriptions\/}" | jq -c '{acked, ready, lost}')"
done
cli health
