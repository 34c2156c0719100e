# shellcheck shell=bash
# Sourced by the other scripts: installs the Debian packages that are missing, and says so.

say() {
    echo "${0##*/}: $*" >&2
}

# Is one of the packages in "A|B" installed?
is_installed() {
    local name
    for name in ${1//|/ }; do
        dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null | grep -qx installed && return
    done
    return 1
}

apt_install() {
    local sudo=()
    if [ "$(id -u)" != 0 ]; then
        if ! command -v sudo >/dev/null; then
            say "sudo is missing. Run this as root, then try again: apt-get update && apt-get install $*"
            return 1
        fi
        sudo=(sudo)
    fi
    say "running ${sudo[*]:+sudo }apt-get install $*"
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # One broken third-party source fails the update, and need not stop the installation.
    "${apt[@]}" update || true
    "${apt[@]}" install -y --no-install-recommends --no-remove "$@" >/dev/null
}

# Installs those of the packages that are missing. Of "A|B", either will do.
ensure_packages() {
    if ! command -v apt-get >/dev/null; then
        say "this is not Debian or Ubuntu, so going on as if your equivalents of these were installed: $*"
        return
    fi
    local package missing=()
    for package in "$@"; do
        is_installed "$package" || missing+=("${package%%|*}")
    done
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

# Installs what building fakeverbs needs, and the packages named.
ensure_build_packages() {
    if ! command -v cargo >/dev/null; then
        say "cargo is missing: install Rust from https://rustup.rs"
        return 1
    fi
    ensure_packages gcc libc6-dev libclang-dev libibverbs-dev "$@"
}

# Builds debug/fakeverbs in the target directory as the tests have it, which saves compiling it a second way.
build_command() {
    cargo test --locked --quiet --workspace --no-run --test portability
}
