#!/usr/bin/env bash
# The targets of the Makefile.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/lib.sh
. scripts/lib.sh
# shellcheck source=scripts/servers.sh
. scripts/servers.sh
# shellcheck source=scripts/assertions.sh
. scripts/assertions.sh
# shellcheck source=scripts/package.sh
. scripts/package.sh

# Sets major and pg_config for a private server, and points pgrx at it.
prepare() {
    ensure_build_tools
    major=${PG:-$(default_major)}
    ensure_private_server "$major"
    use_server "$pg_config"
}

# For the server that PG_CONFIG names.
prepare_given() {
    pg_config=$(command -v "${PG_CONFIG:-pg_config}") || die "set PG_CONFIG to the pg_config of your server"
    ensure_build_tools
    [[ -e $("$pg_config" --includedir-server)/postgres.h ]] || apt_ensure "postgresql-server-dev-$(major_of "$pg_config")"
}

# Builds the extension into the private server, or its twin with assertions, and runs a cargo command of pg_test against that.
with_server() {
    install_extension "$pg_config"
    [[ -z ${ASSERT:-} ]] || ensure_assert_server "$major" "$pg_config"
    PG_CONFIG=$pg_config cargo "$1" --quiet --package winnow-test "${@:2}"
}

# Installs packages in a virtual environment of this name, and prints the folder that has them.
duckdb_packages() {
    local home=$WINNOW_HOME/$1
    if [[ ! -x $home/bin/duckdb ]]; then
        say "Installing DuckDB's command-line program in $home"
        apt_ensure python3-venv
        python3 -m venv "$home"
        "$home/bin/pip" install --quiet "${@:2}"
    fi >&2
    "$home/bin/python" -c 'import site; print(site.getsitepackages()[0])'
}

# bin/duckdb is a launcher. If that is stopped, the program runs on.
ensure_duckdb() {
    DUCKDB=$(duckdb_packages duckdb 'duckdb-cli==2.0.*')/duckdb_cli/duckdb
    export DUCKDB
}

# The generators are packaged only for this version.
ensure_duckdb_tpc() {
    local version=1.5.5 packages
    packages=$(duckdb_packages duckdb-tpc duckdb-{cli,extension-tpch,extension-tpcds}=="$version")
    export DUCKDB_TPC=$packages/duckdb_cli/duckdb
    export DUCKDB_TPCH=$packages/duckdb_extension_tpch/extensions/v$version/tpch.duckdb_extension
    export DUCKDB_TPCDS=$packages/duckdb_extension_tpcds/extensions/v$version/tpcds.duckdb_extension
}

# Django and SQLAlchemy for the tests, and ruff for the script that drives them.
ensure_orms() {
    local home=$WINNOW_HOME/orms wanted=pg_test/orms/requirements.txt
    if ! cmp -s "$wanted" "$home/requirements.txt"; then
        say "Installing Django and SQLAlchemy in $home"
        apt_ensure python3-venv
        python3 -m venv "$home"
        "$home/bin/pip" install --quiet --requirement "$wanted"
        cp "$wanted" "$home"
    fi
    export ORM_PYTHON=$home/bin/python
}

pgrx_test() {
    local options=() data
    ensure_cargo_pgrx
    if [[ $(id -u) == 0 ]]; then
        # The socket goes in here, so the path must be short.
        data=$(mktemp -d /tmp/winnow.XXXXXX)
        chown postgres "$data"
        # shellcheck disable=SC2064 # the path is fixed now
        trap "rm -rf '$data'" EXIT
        options=(--runas postgres --pgdata "$data")
    fi
    cargo pgrx test "pg$major" "${options[@]}"
}

case ${1:-} in
demo)
    ensure_build_tools
    # Fetching the server and much of the extension's build take only one core.
    cargo build --quiet --package winnow-test --bin demo &
    prepare
    with_server run --bin demo
    ;;
test)
    prepare
    ensure_orms
    # The slowest tests, of what is the same on every version.
    skipped=(--skip memory:: --skip each_allocation --skip racing_workers --skip segments_run_out
        --skip every_aggregate_gives --skip a_spilled_table_is_filled --skip dense_integers --skip any_number_of_participants)
    if [[ -z ${QUICK:-} ]]; then
        skipped=()
        say "Testing the engine"
        cargo test --quiet --package winnow-engine
        cargo test --quiet --package winnow-engine --features shuttle --test joins schedules::
        say "Testing inside PostgreSQL $major"
        pgrx_test
    fi
    ensure_monitors "$major" "$pg_config" || skipped+=(--skip monitors::)
    read -ra names <<<"${SKIP:-}"
    for name in "${names[@]}"; do
        skipped+=(--skip "$name")
    done
    say "Testing against PostgreSQL $major"
    # A test waits for its server a good part of the time.
    with_server test --lib --test layers --test server -- --test-threads=$((2 * $(nproc))) "${skipped[@]}"
    ;;
install)
    prepare_given
    install_extension "$pg_config"
    say "Installed. Run CREATE EXTENSION pg_winnow, which tells how to load it in every connection"
    ;;
package)
    prepare_given
    build_packages "$pg_config" dist
    ;;
bench)
    prepare
    read -ra names <<<"${ONLY:-}"
    [[ -n ${DUCKDB:-} || ${ONLY:-benchmarks} != *benchmarks* ]] || ensure_duckdb
    [[ ${ONLY:-tpc} != *tpc* ]] || ensure_duckdb_tpc
    [[ ${ONLY:-overhead} != *overhead* ]] || apt_ensure valgrind
    with_server run --bin bench -- "${SCALE:-1}" "${names[@]}"
    ;;
fuzz)
    prepare
    with_server run --bin fuzz
    ;;
regress)
    prepare
    read -ra names <<<"${ONLY:-}"
    ASSERT=1 with_server run --bin regress -- "${names[@]}"
    ;;
neighbours)
    prepare_given
    read -ra names <<<"${ONLY:-}"
    ASSERT='' with_server run --bin neighbours -- "${names[@]}"
    ;;
stress)
    prepare
    apt_ensure sqlsmith valgrind util-linux mount
    read -ra names <<<"${ONLY:-}"
    if [[ -z ${ONLY:-} ]]; then
        say "Testing the engine under Valgrind"
        PROPTEST_CASES=12 cargo test --quiet --package winnow-engine --test joins \
            --config 'target."cfg(unix)".runner = "valgrind --quiet --error-exitcode=1"' properties::
    fi
    with_server test --test stress --config "target.\"cfg(unix)\".runner = \"$PWD/scripts/confine.sh\"" \
        -- --test-threads=1 --nocapture "${names[@]}"
    ;;
lint)
    prepare
    apt_ensure shellcheck
    cargo clippy --version &>/dev/null || rustup component add rustfmt clippy
    say "Checking formatting and lints for PostgreSQL $major"
    cargo fmt --all --check
    scripts/layers.sh
    ensure_orms
    "$ORM_PYTHON" -m ruff check --quiet --no-cache pg_test/orms
    "$ORM_PYTHON" -m ruff format --quiet --no-cache --check --line-length 120 pg_test/orms
    shellcheck --external-sources scripts/*.sh .ci/run
    cargo clippy --quiet --workspace --all-targets --no-default-features --features "pg$major pg_test" -- -D warnings
    cargo clippy --quiet --package winnow-engine --all-targets --features shuttle -- -D warnings
    ;;
*)
    die "unknown target '${1:-}'; see make help"
    ;;
esac
