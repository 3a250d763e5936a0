#!/usr/bin/env bash
# Installs mq from the release archive and from the last commit, runs each outside the checkout,
# and builds the SDK in a project of its own. It takes two release builds.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
MQ_BENCH_DIR=${TMPDIR:-/tmp} prepare_measuring test-install
tar --extract --strip-components 1 --directory "$work" --file "$(bash "$root/Support/Build-Release.sh")"
cd "$work"
cargo install --locked --git "file://$root" --root "$work"

cargo new --quiet --vcs none outside
cp "$root/examples/publish_orders.rs" outside/src/main.rs
cargo add --quiet --manifest-path outside/Cargo.toml --git "file://$root" mq-client
cargo add --quiet --manifest-path outside/Cargo.toml anyhow serde_json tokio --features tokio/full
tree=$(cargo tree --manifest-path outside/Cargo.toml)
! grep -E ' (mq-(server|store|actors|model)|sled|axum|ractor) v' <<<"$tree" || die "the SDK pulls in the server"

for mq in "$work/mq" "$work/bin/mq"; do
    port=$(free_port)
    start_broker "$port"
    wait_until_ready "$port" $!
    export MQ_TARGET=http://127.0.0.1:$port
    cargo run --quiet --manifest-path outside/Cargo.toml
    "$mq" cli stream show orders >/dev/null
    curl --silent --show-error --fail --noproxy '*' "$MQ_TARGET/console/console.js" | cmp - "$root/src/http/console/dist/console.js"
    echo "${mq#"$work"/} works"
done
