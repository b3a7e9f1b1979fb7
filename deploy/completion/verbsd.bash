# shellcheck shell=bash disable=SC2207

_verbsd() {
    local word=$2 previous=$3 choices
    case $previous in
    --config | --check-config) compopt -o default && return ;;
    --netdev) choices=$(ls /sys/class/net) ;;
    --socket-group) choices=$(compgen -g) ;;
    --*) choices=$("$1" --help | awk -v flag="$previous" '$1 == flag && $2 ~ /\|/ {print $2}') ;;
    esac
    [[ $choices ]] || choices=$("$1" --help | grep -oE -- '--[a-z][a-z-]+' | sort -u)
    COMPREPLY=($(compgen -W "${choices//|/ }" -- "$word"))
}

complete -F _verbsd verbsd
