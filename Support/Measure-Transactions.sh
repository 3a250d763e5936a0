#!/usr/bin/env bash
# Measures Kafka's Java producer with a commit every 100 ms, beside a plain one.
#
# Usage: Support/Measure-Transactions.sh [RUNS]     (default: 5)
#
# The broker keeps its data under MQ_BENCH_DIR (default: target/).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

jars=${CARGO_TARGET_DIR:-$root/target}/kafka-clients/java
install_kafka_jars "$jars"
prepare_measuring measure-transactions
javac -Xlint:all,-path,-classfile -Werror -classpath "$jars/*" -d "$work" "$root/Support/MeasureTransactions.java"
port=$(free_port)
kafka=127.0.0.1:$(free_port)
start_broker "$port" --kafka-listen "$kafka"

printf '| Records/s | Plain | Transactional | Ratio |\n|---|---|---|---|\n'
for size in 100 1024; do
    rm -f "$work"/{plain,transactional}
    for ((run = 0; run < ${1:-5}; run++)); do
        for kind in plain transactional; do
            sync
            java -Dslf4j.internal.verbosity=ERROR -classpath "$jars/*:$work" MeasureTransactions "$kafka" "$size" "$kind" >>"$work/$kind"
            "$mq" cli --target "127.0.0.1:$port" stream delete measure --yes >/dev/null
        done
    done
    awk -v size="$size" -v a="$(median plain)" -v b="$(median transactional)" \
        'BEGIN { printf "| %d B | %d | %d | %.2f |\n", size, a, b, b / a }'
done
