# shellcheck shell=bash
# The start of a guest's script, which runs in the folder of the journal. A call of `run` follows for each test.

# The heartbeat waits without forking, so that tests of the whole machine hardly see it.
(
    exec 9<> <(:)
    while :; do
        echo $SECONDS >alive
        read -rt 10 -u 9
    done
) >/dev/null 2>&1 &

# install_in_memory FROM TO: a program that is read as it runs comes from the host a page at a time, which takes longer.
install_in_memory() {
    dd if="$1" of="$2.new" iflag=direct bs=8M status=none && chmod 755 "$2.new" && mv "$2.new" "$2" || exit
}

# run NUMBER NAME FOLDER COMMAND...
run() {
    local number=$1 name=$2 folder=$3 start=${EPOCHREALTIME/./} status tenths outcome=ok what _ reason
    shift 3
    : >"$number.status"
    (
        export PERFSCOPE_TEST_LOG=$PWD/$number.log CARGO_MANIFEST_DIR=$folder
        cd "$folder" && exec "$@"
    ) >/run/test-output 2>&1
    status=$? tenths=$(((${EPOCHREALTIME/./} - start) / 100000))
    if ((status)); then
        outcome=FAILED
    elif [[ -e $number.log ]] && read -r what _ reason <"$number.log" && [[ $what != retried ]]; then
        outcome="$what: $reason"
    fi
    if ((status)) || [[ " $* " == *" --nocapture "* ]]; then cat /run/test-output; fi
    printf '%-5s %3d.%d s  %s ... %s\n' "$PERFSCOPE_GUEST" $((tenths / 10)) $((tenths % 10)) "$name" "$outcome"
    echo "$status" >"$number.status"
    # It may have left the kernel in a state that fails the next, which therefore gets a new boot.
    if ((status)); then exit 0; fi
}

