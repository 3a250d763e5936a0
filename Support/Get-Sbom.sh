#!/usr/bin/env bash
# Prints a CycloneDX bill of materials: the crates in the mq binary, and the packages in its console. It needs jq.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

install_debian jq:jq
cd "$root"
cargo tree --locked --package mq --edges normal --prefix none --format '{p}|{l}' |
    jq --raw-input --slurp --slurpfile lock src/http/console/package-lock.json '
    def component($kind): {
        type: "library", name, version, purl: "pkg:\($kind)/\(.name | sub("^@"; "%40"))@\(.version)",
        licenses: [{expression: ((.license // "") | gsub(" */ *"; " OR "))}]
    };
    [split("\n")[] | capture("^(?<name>\\S+) v(?<version>[^ |]+)(?<source>[^|]*)\\|(?<license>.*?)( \\(\\*\\))?$")] as $crates
    | [$lock[0].packages | to_entries[] | select(.key != "" and (.value.dev | not)) | .value + {name: (.key | sub(".*node_modules/"; ""))}] as $packages
    | {
        bomFormat: "CycloneDX", specVersion: "1.5", version: 1,
        metadata: {component: ($crates[0] | component("cargo") + {type: "application"})},
        components: ([($crates[] | select(.source | contains("/") | not) | component("cargo")), ($packages[] | component("npm"))] | unique_by(.purl))
    }'
