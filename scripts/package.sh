# shellcheck shell=bash
# A .deb and a tarball for one server, with the files where its pg_config says.

build_packages() {
    local pg_config=$1 out=$2 major version name stage depends architecture
    apt_ensure dpkg-dev
    major=$(major_of "$pg_config")
    version=$(our_version)
    name=postgresql-$major-pg-winnow architecture=$(dpkg --print-architecture) stage=$(mktemp -d)
    say "Packaging pg_winnow $version for $("$pg_config" --version)"
    install_extension "$pg_config" "$stage"
    find "$stage" -name '*.so' -exec strip --strip-unneeded {} +
    install -D LICENSE "$stage/usr/share/doc/$name/copyright"
    cp -R README.md docs "$stage/usr/share/doc/$name"
    chmod -R u=rwX,go=rX "$stage"
    find "$stage" -type f -exec chmod 644 {} +
    mkdir -p "$out"
    # Only files, so that unpacking it at / changes no folder's owner or mode.
    (cd "$stage" && find . -type f -printf '%P\n' | sort | tar -cz --owner=0 --group=0 --files-from=-) \
        >"$out/pg_winnow-$version-pg$major-$architecture.tar.gz"

    depends="libc6 (>= $(getconf GNU_LIBC_VERSION | cut -d' ' -f2)), libgcc-s1"
    [[ $("$pg_config" --pkglibdir) != /usr/lib/postgresql/* ]] || depends+=", postgresql-$major"
    mkdir -m 755 "$stage/DEBIAN"
    cat >"$stage/DEBIAN/control" <<END
Package: $name
Version: $version-1
Architecture: $architecture
Maintainer: pg_winnow project
Installed-Size: $(du -sk "$stage" | cut -f1)
Depends: $depends
Section: database
Priority: optional
Description: fast NOT IN, EXISTS, INTERSECT, EXCEPT, joins and grouping for PostgreSQL $major
 pg_winnow runs these as parallel hash joins within work_mem, with no change to the SQL.
END
    dpkg-deb --root-owner-group --build "$stage" "$out/${name}_$version-1_$architecture.deb" >&2
    rm -rf "$stage"
    say "The packages are in $out"
}
