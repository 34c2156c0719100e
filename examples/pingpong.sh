#!/bin/sh
# Stock ibv_rc_pingpong from node1 to node2, with its payloads checked. Run it as: fakeverbs run -- examples/pingpong.sh
set -eu

fakeverbs exec node2 -- ibv_rc_pingpong -g 0 -c >/dev/null &
server=$!

# The client gives up at once if the server is not listening yet.
tries=0
until output=$(ibv_rc_pingpong -g 0 -c node2 2>&1); do
    tries=$((tries + 1))
    case $output in
    *"Couldn't connect"*) [ $tries -lt 200 ] && sleep 0.1 && continue ;;
    esac
    echo "$output" >&2
    exit 1
done
echo "$output"
wait $server

echo
fakeverbs status
