# shellcheck shell=bash
# Finds or installs the build tools. Sourced by the other scripts.

PGRX_VERSION=0.18.1
RUST_MINOR=95

# Private servers and pgrx's state live here. Under root the servers run as
# the user "postgres", who cannot enter root's home.
if [[ $(id -u) == 0 ]]; then
    WINNOW_HOME=${WINNOW_HOME:-/opt/pg_winnow}
else
    WINNOW_HOME=${WINNOW_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/pg_winnow}
fi
export PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
export USER=${USER:-$(id -un)}

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

as_root() {
    if [[ $(id -u) == 0 ]]; then "$@"; else sudo "$@"; fi
}

apt_refresh() {
    [[ -n ${apt_is_fresh:-} ]] && return
    # One broken third-party source must not stop us.
    as_root apt-get update -qq >&2 || say "apt-get update reported errors; going on"
    apt_is_fresh=1
}

apt_ensure() {
    have apt-get || die "these scripts need Debian or Ubuntu; see docs/installation.md for other systems"
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    apt_refresh
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

rust_is_recent() {
    have cargo && (($(cargo --version | cut -d. -f2) >= RUST_MINOR))
}

ensure_rust() {
    rust_is_recent && return
    export PATH="${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
    say "Installing Rust 1.$RUST_MINOR"
    if have rustup; then
        rustup toolchain install "1.$RUST_MINOR" --profile default >&2
        export RUSTUP_TOOLCHAIN=1.$RUST_MINOR
    else
        apt_ensure curl ca-certificates
        curl --proto '=https' -sSf https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --default-toolchain "1.$RUST_MINOR" >&2
    fi
    rust_is_recent || die "pg_winnow needs Rust 1.$RUST_MINOR or later"
}

ensure_build_tools() {
    apt_ensure build-essential clang libclang-dev sudo
    ensure_rust
}

# Only the tests inside the server need it.
ensure_cargo_pgrx() {
    if [[ $(cargo pgrx --version 2>/dev/null) != "cargo-pgrx $PGRX_VERSION" ]]; then
        apt_ensure pkg-config libssl-dev
        say "Installing cargo-pgrx $PGRX_VERSION (about five minutes, once)"
        cargo install --locked cargo-pgrx --version "$PGRX_VERSION" >&2
    fi
}

major_of() {
    "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'
}

# Points pgrx at one server, in a home of our own, so that ~/.pgrx stays the user's.
use_server() {
    local pg_config=$1 major config
    major=$(major_of "$pg_config")
    ((major >= 15 && major <= 18)) || die "$pg_config is PostgreSQL $major; pg_winnow supports 15 to 18"
    export PGRX_HOME=$WINNOW_HOME/pgrx/$major
    mkdir -p "$PGRX_HOME"
    config=$(printf '[configs]\npg%s = "%s"' "$major" "$pg_config")
    # Rewriting the file would regenerate the bindings.
    [[ $(cat "$PGRX_HOME/config.toml" 2>/dev/null) == "$config" ]] || echo "$config" >"$PGRX_HOME/config.toml"
}

our_version() {
    cargo pkgid | sed 's/.*[#@]//'
}

# Builds the extension in release mode for one server, and puts its files where that says, below a root if one is given.
install_extension() {
    local pg_config=$1 root=${2:-} libraries scripts version target run=()
    use_server "$pg_config"
    say "Building pg_winnow for $("$pg_config" --version) (a few minutes the first time)"
    cargo build --release --lib --no-default-features --features "pg$(major_of "$pg_config")" >&2
    libraries=$root$("$pg_config" --pkglibdir) scripts=$root$("$pg_config" --sharedir)/extension version=$(our_version)
    target=$(cargo metadata --format-version 1 --no-deps | sed -E 's/.*"target_directory":"([^"]*)".*/\1/')
    sed "s/@CARGO_VERSION@/$version/" pg_winnow.control >"$target/release/pg_winnow.control"
    [[ -n $root || -w $libraries ]] || run=(sudo)
    # `install` makes a new file, so a backend that has loaded the old one keeps it.
    "${run[@]}" install -D "$target/release/libpg_winnow.so" "$libraries/pg_winnow.so"
    "${run[@]}" install -D -m 644 sql/pg_winnow.sql "$scripts/pg_winnow--$version.sql"
    "${run[@]}" install -m 644 "$target/release/pg_winnow.control" sql/pg_winnow--*--*.sql "$scripts"
}
