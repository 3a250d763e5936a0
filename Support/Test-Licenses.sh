#!/usr/bin/env bash
# Fails if anything in the mq binary can't be had under a permissive licence.
set -euo pipefail

allowed='["0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "ISC", "MIT", "MIT-0", "Unicode-3.0", "Unlicense", "Zlib"]'

bash "${BASH_SOURCE[0]%/*}/Get-Sbom.sh" | jq --raw-output --argjson allowed "$allowed" '
    def is_allowed: . != "" and (gsub("[()]"; "") | split(" AND ") | all(split(" OR ") | any(IN($allowed[]))));
    (.components | map(select(.licenses[0].expression | is_allowed | not))) as $refused
    | if $refused == [] then "\(.components | length) components, all under permissive licences"
      else $refused | map("\(.purl) is under \"\(.licenses[0].expression)\"\n") | add | halt_error end'
