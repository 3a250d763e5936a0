#!/usr/bin/env bash
# Measures time and memory at one size and at ten times it: bytes stored, streams, and waiting consumers.
#
# Usage: Support/Measure-Scale.sh [stored|streams|waiting]...
#
# It needs curl, 12 GiB under MQ_BENCH_DIR (default: target/), and leave to open 11,000 files.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

prepare_measuring measure-scale
ulimit -n 11000

cli() { "$mq" cli --target "127.0.0.1:$port" --retry-for 0s "$@"; }
api() { curl --silent --show-error --fail --noproxy '*' "${@:2}" "http://127.0.0.1:$port/v1/streams/$1" >/dev/null; }
cpu_ms() { awk '{ print ($14 + $15) * 10 }' "/proc/$broker/stat"; }

# Usage: timed LABEL COMMAND...
timed() {
    local started
    started=$(date +%s%3N)
    "${@:2}"
    printf '%s %d ms; ' "$1" $(($(date +%s%3N) - started))
}

# Usage: start OPEN_FILES
start() {
    (ulimit -n "$1" && exec "$mq" serve --data-dir "$work/data" --listen "127.0.0.1:$port" >>"$work/log" 2>&1) &
    broker=$!
    pids=("$broker")
    wait_until_ready "$port" "$broker" || die "the broker did not start: $(cat "$work/log")"
}

crash() {
    kill -9 "$broker"
    wait "$broker" 2>/dev/null || true
}

# Every record is 1 KiB and has a message id, so dedup is at its bound in both shards.
publish() {
    head -n "$2" < <(yes "$(head -c 768 /dev/urandom | base64 -w 0)") | cli publish big --message-id "$1" &>/dev/null
}

read_back() {
    (($(cli read big --raw | wc -l) >= $1)) || die "records are missing"
}

stored() {
    local records=$(($1 * 1024 * 1024))
    printf '%d GiB: ' "$1"
    start 1024
    cli stream create big --partitions 2 >/dev/null
    timed publish publish fill "$records"
    printf 'peak %d MiB; ' "$(peak_mib "$broker")"
    publish more 500000 &
    sleep 1
    crash
    wait $! || true
    timed "ready after kill -9" start 1024
    timed read read_back "$records"
    echo "peak $(peak_mib "$broker") MiB"
}

streams() {
    local count=$(($1 * 1000)) before
    printf '%d streams: ' "$count"
    start 1024
    timed create api "s[1-$count]" -X PUT
    timed "publish to each" api "s[1-$count]/records" -d '{"payload": 1}'
    sleep 15
    before=$(cpu_ms)
    sleep 10
    printf 'idle %d ms of CPU a second; peak %d MiB; %d files; ' $((($(cpu_ms) - before) / 10)) "$(peak_mib "$broker")" "$(open_files "$broker")"
    crash
    timed "ready after kill -9" start 1024
    timed "read each" api "s[1-$count]/records"
    echo
}

waiting() {
    local count=$(($1 * 1000)) number socket sockets=() body status before
    printf '%d waiting consumers: ' "$count"
    start 11000
    api s -X PUT
    api s/subscriptions/q -X PUT -d '{"max_in_flight": 100000, "lease_ms": 300000}'
    before=$(cpu_ms)
    for ((number = 0; number < count; number++)); do
        body='{"consumer_id": "'$number'", "max_records": 1, "wait_ms": 300000}'
        exec {socket}<>"/dev/tcp/127.0.0.1/$port"
        printf 'POST /v1/streams/s/subscriptions/q/receive HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s' ${#body} "$body" >&"$socket"
        sockets+=("$socket")
    done
    sleep 1
    printf 'arriving %d ms of CPU; ' $(($(cpu_ms) - before))
    timed "a publish for each" api "s/records#[1-$count]" -d '{"payload": 1}'
    for socket in "${sockets[@]}"; do
        read -r _ status _ <&"$socket"
        [[ $status == 200 ]] || die "a consumer got $status"
        exec {socket}>&-
    done
    echo "peak $(peak_mib "$broker") MiB"
}

# Usage: idle LABEL. It waits for the first built-in probe.
idle() {
    start 1024
    sleep 35
    echo "idle, $1: $(resident_mib "$broker") MiB, of which $(anonymous_mib "$broker") is not shared code"
    crash
    rm -r "$work/data"
}

port=$(free_port)
# A file that was just written is cached in large pieces, and each is mapped whole.
cp "$mq" "$work/mq"
mq=$work/mq
idle "just installed"
sync "$mq"
dd if="$mq" iflag=nocache count=0 status=none
idle "as after a boot"
(($#)) || set -- stored streams waiting
for kind in "$@"; do
    for size in 1 10; do
        case $kind in
        stored) stored "$size" ;;
        streams) streams "$size" ;;
        waiting) waiting "$size" ;;
        *) die "there is no measurement named $kind" ;;
        esac
        crash
        rm -r "$work/data"
    done
done
