# shellcheck shell=bash
# Sourced after packages.sh: unpacks the packages of any Debian release in the user's cache, and installs nothing.

debian_cache=${XDG_CACHE_HOME:-$HOME/.cache}/fakeverbs/debian
debian_keyring=/usr/share/keyrings/debian-archive-keyring.gpg

# Prints the mirrors to try: the one that is set, or else Debian's own, and its archive of ended releases.
debian_mirrors() {
    echo "${FAKEVERBS_DEBIAN_MIRROR:-http://deb.debian.org/debian http://archive.debian.org/debian}"
}

# debian_apt PROGRAM SUITE ARCH ARGUMENT...: runs apt-get or apt-cache as on an empty machine of that release.
debian_apt() {
    local state=$debian_cache/apt-$2-$3 mirror
    local options=(-qq -o "APT::Architecture=$3" -o "APT::Architectures=$3" -o "APT::Sandbox::User=$(id -un)"
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o "Acquire::Languages=none"
        -o "Dir::Etc::SourceList=$state/sources" -o "Dir::Etc::SourceParts=$state/none"
        -o "Dir::Etc::PreferencesParts=$state/none")
    # A mirror drops a package soon after it is replaced, so the index is kept for a day.
    if [ -z "$(find "$state/updated" -mtime 0 2>/dev/null)" ]; then
        [ -e $debian_keyring ] || ensure_packages debian-archive-keyring
        mkdir -p "$state"/{lists/partial,archives/partial,none}
        rm -f "$state/updated"
        : >"$state/status"
        for mirror in $(debian_mirrors); do
            echo "deb [signed-by=$debian_keyring] $mirror $2 main" >"$state/sources"
            apt-get "${options[@]}" --error-on=any update >&2 && touch "$state/updated" && break
        done
        [ -e "$state/updated" ] || { say "no mirror has Debian $2: set FAKEVERBS_DEBIAN_MIRROR" && return 1; }
    fi
    "$1" "${options[@]}" "${@:4}"
}

# debian_tree SUITE ARCH [--with-dependencies] PACKAGE...: prints a directory that holds the packages' files.
debian_tree() (
    set -e
    local suite=$1 arch=$2 fetch=(download) tree draft package
    shift 2
    if [ "$1" = --with-dependencies ]; then
        fetch=(install --yes --download-only --no-install-recommends)
        shift
    fi
    tree=$debian_cache/$suite-$arch$(printf '_%s' "$@")
    if [ ! -d "$tree" ]; then
        say "unpacking $* of Debian $suite in $debian_cache"
        mkdir -p "$debian_cache"
        draft=$(mktemp -d "$tree.XXXXXX")
        trap 'rm -rf "$draft"' EXIT
        cd "$draft"
        debian_apt apt-get "$suite" "$arch" -o "Dir::Cache::Archives=$draft" "${fetch[@]}" "$@" >&2
        for package in *.deb; do
            dpkg-deb --extract "$package" files
        done
        mv --no-target-directory files "$tree" || [ -d "$tree" ]
    fi
    echo "$tree"
)
