#!/usr/bin/env bash
# Runs schemathesis on the OpenAPI document: no 500, and no answer that the document does not describe.
#
# Usage: Support/Test-OpenApi.sh [SCHEMATHESIS_FLAG...]
#
# The requests name random hosts to replicate to, so all runs in a network namespace that has only loopback.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=Support/Common.sh
source "$root/Support/Common.sh"

tools=${CARGO_TARGET_DIR:-$root/target}/schemathesis
if [[ -z ${MQ_IS_ISOLATED:-} ]]; then
    install_debian ip:iproute2 unshare:util-linux curl:curl
    install_python "$tools" 'schemathesis>=4,<5' mypy
    "$tools/bin/mypy" --strict --cache-dir /dev/null "$root/Support/openapi_hooks.py"
    [[ -n ${MQ_BIN:-} ]] || build_release
    MQ_IS_ISOLATED=1 MQ_BIN=${MQ_BIN:-$mq} exec unshare --map-root-user --net bash "${BASH_SOURCE[0]}" "$@"
fi
ip link set lo up
prepare_measuring test-openapi
start_broker 9101 --metrics-exposure http
cd "$work"
# The API gives 503, 504 and 507 on purpose.
echo 'checks.not_a_server_error.expected-statuses = ["2xx", "4xx", 503, 504, 507]' >schemathesis.toml
# The two routes that are left out answer with events and never end.
NO_PROXY='*' PYTHONDONTWRITEBYTECODE=1 SCHEMATHESIS_HOOKS=$root/Support/openapi_hooks.py "$tools/bin/st" run http://127.0.0.1:9101/v1/openapi.json \
    --checks not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,response_schema_conformance \
    --exclude-operation-id tail --exclude-operation-id listen --exclude-operation-id-regex '_session$' \
    --phases coverage,fuzzing --max-examples 50 --seed 1 \
    --suppress-health-check all --continue-on-failure "$@"
! grep -A3 panicked "$work/log" || die "the broker panicked"
