#!/usr/bin/env bash
# Builds the last release, runs a cluster of it, and upgrades that to this checkout.
#
# Usage: Support/Test-Upgrade.sh [COMMIT]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

commit=${1:-7494060399207be69ef6764bb654aad0bc5d4c1a}
old=${CARGO_TARGET_DIR:-$PWD/target}/release-$commit
mkdir -p "$old"
git archive "$commit" | tar --extract --directory "$old"
CARGO_TARGET_DIR=$old/target cargo build --locked --manifest-path "$old/Cargo.toml"
MQ_OLD_BIN=$old/target/debug/mq cargo test --workspace --test upgrade
