# shellcheck shell=bash disable=SC2207

_verbsd() {
    local word=$2 previous=$3 choices
    case $previous in
    --config | --check-config) compopt -o default && return ;;
    --netdev) choices=$(ls /sys/class/net) ;;
    --link) choices='auto af_packet af_xdp socket dpdk none' ;;
    --poll) choices='adaptive interrupt busy' ;;
    --log-level) choices='error warning info debug' ;;
    --socket-group) choices=$(compgen -g) ;;
    --iwarp-crc | --iwarp-markers | --iwarp-peer-to-peer | --iwarp-extensions | --roce-ecn | \
        --roce-bulk-leg) choices='on off' ;;
    *) choices=$("$1" --help | grep -oE -- '--[a-z][a-z-]+' | sort -u) ;;
    esac
    COMPREPLY=($(compgen -W "$choices" -- "$word"))
}

complete -F _verbsd verbsd
