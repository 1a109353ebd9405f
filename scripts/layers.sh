#!/usr/bin/env bash
# Checks the layout of docs/architecture.md, in this checkout or in the folder that is given.
set -euo pipefail
cd "${1:-$(dirname "$0")/..}"

# From the top down. A folder may import only those after it. Folders that are joined by a comma may not import each other.
EXTENSION=(hooks ops 'build_probe,grouping,in_place' rewrite node scan runtime expr analysis pg)
ENGINE=('join,lookup,group' hash storage rows runtime)
# These serve every operator.
SHARED=(src/{node,scan,runtime} src/engine/src/{hash,storage,rows,runtime})

faults=0

# Prints each line of its input as a fault of this kind.
report() {
    local line
    while read -r line; do
        printf '%s: %s\n' "$1" "$line" >&2
        faults=1
    done
}

search() { grep -rnsHP --include='*.rs' "$@" || true; }

# Fails on any path in a folder that leads out of it, other than to one of the allowed modules.
check_unit() {
    local folder=$1 own=$2 allowed=$3 file inner
    report "import against the layers" < <(search "\bcrate::(?!($own${allowed:+|$allowed})\b)" "$folder")
    # A file that is n modules deep in the folder may say super:: only n times in a row.
    while read -r file; do
        inner=${file#"$folder"}
        inner=${inner%/mod.rs}
        inner=${inner//[^\/]/}
        report "import against the layers" < <(search "^(?!\s*//).*\b(super::){$((${#inner} + 1))}" "$file")
    done < <(find "$folder" -name '*.rs')
}

check_layers() {
    local root=$1 layers below folder name operator
    shift
    layers="$*"
    for folder in "$root"/*/; do
        name=$(basename "$folder")
        [[ $name != engine ]] || continue
        if [[ ! " $layers " =~ [\ ,]${name}[^\ ]*\ (.*) ]]; then
            report "folder in no layer" <<<"$folder"
            continue
        fi
        below=$(tr -s ' ,' '|' <<<"${BASH_REMATCH[1]% }")
        if [[ $name == ops ]]; then
            for operator in "$folder"*/; do check_unit "${operator%/}" "ops::$(basename "$operator")" "$below"; done
        else
            check_unit "${folder%/}" "$name" "$below"
        fi
    done
}

check_layers src "${EXTENSION[@]}"
check_layers src/engine/src "${ENGINE[@]}"
report "a shared part mentions a join" < <(search '(?<![a-z.])(join|semi|anti)(?![a-z]{2})|Join|Semi|Anti|JOIN' "${SHARED[@]}")
report "version difference outside compat" < <(search --exclude-dir=compat 'feature = "pg1' src)
exit $faults
