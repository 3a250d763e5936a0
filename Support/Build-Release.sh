#!/usr/bin/env bash
# Builds mq-VERSION-HOST.tar.gz and its checksum, and prints the archive's path.
#
# Usage: Support/Build-Release.sh [DIRECTORY]     (default: target/dist)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

build_release
host=$(rustc --print host-tuple)
name=$("$mq" --version | tr ' ' -)-$host
out=${1:-${mq%/*}/../dist}
mkdir -p "$out"
out=$(cd "$out" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/$name/Support"
install --strip "$mq" "$work/$name"

cd "$root"
bash Support/Test-Licenses.sh >&2
cp -r LICENSE README.md docs "$work/$name"
cp -rL Support/{helm,mq.service,prometheus-rules.yml,grafana-dashboard.json} "$work/$name/Support"
bash Support/Get-Sbom.sh >"$work/$name/sbom.cdx.json"
cargo metadata --locked --format-version 1 --filter-platform "$host" |
    jq --raw-output --slurpfile sbom "$work/$name/sbom.cdx.json" \
        '.packages[] | select("pkg:cargo/\(.name)@\(.version)" | IN($sbom[0].components[].purl)) | .manifest_path | rtrimstr("/Cargo.toml")' |
    while read -r crate; do
        printf '\n=== %s ===\n' "${crate##*/}"
        find "$crate" -maxdepth 3 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' -o -iname 'notice*' \) -exec cat {} +
    done | cat src/http/console/dist/licences.txt - >"$work/$name/THIRD-PARTY.txt"

tar --create --gzip --owner 0 --group 0 --sort name --directory "$work" --file "$out/$name.tar.gz" "$name"
(cd "$out" && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "$out/$name.tar.gz"
