# shellcheck shell=bash
# Sourced after packages.sh: makes the conda-forge environments that are missing, and says so.

if [ "$(id -u)" = 0 ]; then
    environments=${FAKEVERBS_TEST_ENVS:-/opt/fakeverbs-envs}
else
    environments=${FAKEVERBS_TEST_ENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/fakeverbs/envs}
fi
conda=$(command -v micromamba mamba conda | head -n 1 || true)
# The environments that could not be made, for want of a conda client.
left_out=()

# ensure_environment NAME PACKAGE[=VERSION]...
ensure_environment() {
    local name=$1 package version complete=true
    shift
    for package in "$@"; do
        version='[0-9]'
        [[ $package != *=* ]] || version=${package#*=}
        compgen -G "$environments/$name/conda-meta/${package%%=*}-$version*.json" >/dev/null || complete=false
    done
    if $complete; then
        return
    elif [ -z "$conda" ]; then
        left_out+=("$name")
    else
        say "installing $* from conda-forge in $environments/$name"
        "$conda" create --quiet --yes --prefix "$environments/$name" --override-channels --channel conda-forge "$@"
    fi
}

# Fails if an environment was left out.
require_environments() {
    [ ${#left_out[@]} != 0 ] || return 0
    say "micromamba, mamba and conda are all missing, so these environments are left out: ${left_out[*]}"
    say "to get them, install micromamba (https://mamba.readthedocs.io) and run this again"
    return 1
}

# The linters and packaging tools, beside the oldest Python that the wheel takes.
ensure_tools() {
    ensure_environment tools python=3.9 pytest mypy ruff actionlint maturin
}
