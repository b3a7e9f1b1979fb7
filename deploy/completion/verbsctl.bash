# shellcheck shell=bash disable=SC2207

_verbsctl_devices() { "${COMP_WORDS[0]}" counters 2>/dev/null | grep -v '^ '; }

_verbsctl() {
    local word=$2 previous=$3 choices i
    choices=$("$1" "${COMP_WORDS[1]}" --help 2>/dev/null | grep -oE -- ' (-w|--[a-z-]+)')
    case ${COMP_WORDS[1]} in
    run) choices+=' --' ;;
    lab) choices+=' exec --' ;;
    fault) choices='add list clear --json' ;;
    res) choices+=' qp cq mr cm_id' ;;
    counters | capture) choices+=" $(_verbsctl_devices)" ;;
    esac
    ((COMP_CWORD > 1)) ||
        choices='run status res counters top capture debug doctor fault lab --version --help'

    for ((i = 2; i < COMP_CWORD; i++)); do
        [[ ${COMP_WORDS[i]} != -- ]] || { _command_offset $((i + 1)) && return; }
    done
    case $previous in
    --device) choices=$(_verbsctl_devices) ;;
    --ignore) choices='buffer receive unsignalled memlock cq events capacity key attributes note' ;;
    --log-level) choices='error warning info debug' ;;
    --fault | --hosts | --set | --peer | --port | --since) return ;;
    -w) compopt -o default && return ;;
    --name | --qp | --pid | --count | --duration | --interval | --snaplen) return ;;
    esac
    COMPREPLY=($(compgen -W "$choices" -- "$word"))
}

complete -F _verbsctl verbsctl
