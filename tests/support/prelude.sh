# shellcheck shell=bash
# The functions that every test script has. The test's deadline bounds their waiting.

# wait_until COMMAND...
wait_until() {
    until "$@"; do sleep 0.02; done
}

# wait_for_server PID COMMAND...: as wait_until, but fails if the process ends first.
wait_for_server() {
    local server=$1
    shift
    until "$@"; do
        if ! kill -0 "$server" 2>/dev/null; then
            echo "the server ended before it was ready" >&2
            return 1
        fi
        sleep 0.02
    done
}

# listens_on_tcp NODE PORT
listens_on_tcp() {
    fakeverbs exec "$1" -- grep -qsE ":$(printf %04X "$2") 0+:0000 0A " /proc/net/tcp /proc/net/tcp6
}

# status_has TEXT: whether a line of `fakeverbs status` matches the extended regular expression.
status_has() {
    fakeverbs status | grep -E -- "$1" >/dev/null
}

# fails COMMAND...: `! COMMAND` would not end a script under `set -e`.
fails() {
    if "$@"; then
        echo "expected a failure: $*" >&2
        return 1
    fi
}
