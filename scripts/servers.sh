# shellcheck shell=bash
# Private PostgreSQL installations for the demo, the tests and the benchmarks.
# They are copies, so a test build never replaces the library of a server in use.

apt_offers() {
    [[ $(apt-cache policy "postgresql-server-dev-$1" 2>/dev/null) == *Candidate:\ [0-9]* ]]
}

# The version to use when PG is not given: the newest that needs no new package source.
default_major() {
    local major
    if have micromamba; then
        echo 18
        return
    fi
    [[ -d $WINNOW_HOME/pgrx ]] || apt_refresh
    for major in 18 17 16 15; do
        if [[ -d $WINNOW_HOME/pg$major ]] || apt_offers "$major"; then
            echo "$major"
            return
        fi
    done
    echo 18
}

# PostgreSQL finds its files relative to its executable, so a copy with the same layout works.
copy_debian_server() {
    local major=$1 prefix=$2
    apt_ensure "postgresql-$major" "postgresql-server-dev-$major"
    mkdir -p "$prefix/lib/postgresql" "$prefix/share/postgresql"
    cp -RL "/usr/lib/postgresql/$major" "$prefix/lib/postgresql/"
    cp -R "/usr/share/postgresql/$major" "$prefix/share/postgresql/"
    ln -s /usr/include "$prefix/include"
    ln -s "lib/postgresql/$major/bin" "$prefix/bin"
}

create_server() {
    local major=$1 prefix=$2
    apt_offers "$major" || apt_refresh
    if apt_offers "$major"; then
        copy_debian_server "$major" "$prefix"
    elif have micromamba; then
        micromamba create -q -y -p "$prefix" -c conda-forge "postgresql=$major" >&2
    else
        say "Adding the PostgreSQL project's apt repository, which has PostgreSQL $major"
        apt_ensure postgresql-common ca-certificates gnupg
        as_root /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y >&2
        copy_debian_server "$major" "$prefix"
    fi
}

# Gives a private server pg_qualstats and pgaudit. It fails unless that is a copy of a Debian package, and apt has both for it.
ensure_monitors() {
    local major=$1 pg_config=$2 packages=("postgresql-$1-pg-qualstats" "postgresql-$1-pgaudit")
    [[ -d $WINNOW_HOME/pg$major/lib/postgresql/$major ]] || return
    [[ ! -e $("$pg_config" --pkglibdir)/pgaudit.so ]] || return 0
    apt_refresh
    apt-cache show "${packages[@]}" &>/dev/null || return
    apt_ensure "${packages[@]}"
    cp "/usr/share/postgresql/$major/extension/"{pg_qualstats,pgaudit}* "$("$pg_config" --sharedir)/extension"
    cp "/usr/lib/postgresql/$major/lib/"{pg_qualstats,pgaudit}.so "$("$pg_config" --pkglibdir)"
}

# Sets pg_config to that of a private PostgreSQL of this major version.
ensure_private_server() {
    local major=$1 prefix=$WINNOW_HOME/pg$1
    [[ $major =~ ^1[5-8]$ ]] || die "PG must be 15, 16, 17 or 18, not '$major'"
    if [[ ! -e $prefix/.complete ]]; then
        say "Setting up a private PostgreSQL $major in $prefix"
        mkdir -p "$WINNOW_HOME"
        rm -rf "$prefix"
        create_server "$major" "$prefix"
        touch "$prefix/.complete"
    fi
    if [[ $(id -u) == 0 ]] && ! id postgres &>/dev/null; then
        say "Adding the system user postgres: a server does not run as root"
        useradd --system --user-group postgres
    fi
    # shellcheck disable=SC2034 # read by the caller
    pg_config=$prefix/bin/pg_config
}
