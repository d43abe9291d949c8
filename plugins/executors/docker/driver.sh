# The init process of a workspace container: a POSIX shell that reads these definitions from stdin,
# followed by one function call per line.
#
# As PID 1, it ignores all signals sent from inside the container, and `kill -9 -1` kills every
# other process. It never waits for a job, so it detects EOF on stdin immediately and exits, which
# stops the container. It uses only shell built-ins. Names are prefixed so that they do not
# overwrite the image's variables.

# Jobs write to fds 3 and 4. The shell's own messages, such as "Killed", are discarded.
exec 3>&1 4>&2 >/dev/null 2>&1
_si2ca_shell=$(command -v bash) || _si2ca_shell=/bin/sh
_si2ca_cat=$(command -v cat)

# The client sets this to a number of threads before the first job that may keep background processes.
_si2ca_max_threads=
# The client sets this while the workspace exceeds its disk limit.
_si2ca_disk_full=

# Write the delimiter for job $1 with status $2 (plus 256 if the job left background processes). The
# secret is not exported, so a job cannot forge a delimiter.
_si2ca_write_delimiter() {
    printf '%s%08x%03x' "$_si2ca_secret" "$1" "$2" >&3
    printf '%s%08x%03x' "$_si2ca_secret" "$1" "$2" >&4
}

# Kill all other processes. `jobs` reaps zombies, which count against the process limit.
_si2ca_kill_all() {
    while kill -9 -1; do jobs; done
}

# Kill all other processes if the next job could not fork, which would terminate this shell.
_si2ca_enforce_process_limit() {
    jobs
    set -- /proc/[0-9]*/task/*
    [ $# -le "$_si2ca_max_threads" ] || _si2ca_kill_all
}

# Set _si2ca_state and _si2ca_parent from the process directory $1.
_si2ca_read_stat() {
    read -r _si2ca_stat <"$1/stat" || return
    _si2ca_stat=${_si2ca_stat##*) }
    _si2ca_state=${_si2ca_stat%% *} _si2ca_stat=${_si2ca_stat#* }
    _si2ca_parent=${_si2ca_stat%% *}
}

# Kill the processes that do not descend from one that predates the job. Fail if there are none.
_si2ca_kill_new_processes() {
    set --
    for _si2ca_process in /proc/[0-9]*; do
        _si2ca_parent=${_si2ca_process##*/}
        [ "$_si2ca_parent" != 1 ] || continue
        while [ "$_si2ca_parent" -gt 1 ]; do
            case " $_si2ca_earlier " in *" /proc/$_si2ca_parent "*) continue 2 ;; esac
            _si2ca_read_stat "/proc/$_si2ca_parent" || break
        done
        set -- "$@" "${_si2ca_process##*/}"
    done
    [ $# != 0 ] && { kill -9 "$@" || :; }
}

# Kill the processes of job $1.
_si2ca_stop() {
    if [ "$_si2ca_max_threads" ]; then
        while _si2ca_enforce_process_limit; _si2ca_kill_new_processes; do :; done
    else
        _si2ca_kill_all
    fi
    _si2ca_write_delimiter "$1" 137
}

# Kill the processes that relay the output of job $1, so that its later output is discarded.
_si2ca_detach() {
    for _si2ca_process in /proc/[0-9]*; do
        while [ "$_si2ca_process/fd/1" -ef /proc/1/fd/3 ] ||
            [ "$_si2ca_process/fd/1" -ef /proc/1/fd/4 ]; do
            kill -9 "${_si2ca_process##*/}" || break
        done
    done
    _si2ca_write_delimiter "$1" 137
}

# End the job if it killed the subshell that writes its delimiter.
_si2ca_poll() {
    _si2ca_read_stat "/proc/$_si2ca_pid" && [ "$_si2ca_state" != Z ] && return
    # The job may have just finished normally, so its background processes must survive.
    if [ "$_si2ca_max_threads" ]; then _si2ca_detach "$1"; else _si2ca_stop "$1"; fi
}

# Start a job: call $1, which is _si2ca_run_job or _si2ca_relay_job, with the other arguments. With
# `&`, dash and ash would make the job ignore SIGINT and SIGQUIT permanently, so the job's subshell
# detaches by killing its parent instead.
_si2ca_start() {
    [ -z "$_si2ca_max_threads" ] || _si2ca_list_processes
    _si2ca_pid=$(
        cd -P /proc/self && (
            kill -9 "${PWD##*/}"
            cd -P /proc/self
            echo "${PWD##*/}"
            exec </dev/null >/dev/null
            "$@"
        )
        :
    )
}

_si2ca_list_processes() {
    _si2ca_enforce_process_limit
    set -- /proc/[0-9]*
    _si2ca_earlier=$*
}

# Run a job with pipes of its own, which its background processes may keep open.
_si2ca_relay_job() {
    trap : HUP INT QUIT TERM
    {
        {
            _si2ca_run_job "$@"
            echo >&3 # Flush a relay that reads lines.
            echo >&4
        } 3>&7 4>&1 7>&- >/dev/null | _si2ca_relay_output 4
    } 7>&1 | _si2ca_relay_output 3
}

# Copy stdin to the fd $1. After _si2ca_detach, drain it so that no writer gets SIGPIPE.
_si2ca_relay_output() {
    trap '' HUP INT QUIT TERM
    exec >/dev/null 7>&-
    (_si2ca_copy_input >&"$1") || _si2ca_copy_input
}

_si2ca_copy_input() {
    [ -z "$_si2ca_cat" ] || exec "$_si2ca_cat"
    while IFS= read -r _si2ca_line; do printf '%s\n' "$_si2ca_line"; done
}

# Run job $1: call the function $3 with the remaining arguments in the directory $2.
_si2ca_run_job() {
    # Survive `kill 0`, and make the OOM killer select the job before the driver.
    trap : HUP INT QUIT TERM
    echo 1000 >/proc/self/oom_score_adj
    _si2ca_job_id=$1 _si2ca_directory=$2
    shift 2
    [ -z "$_si2ca_disk_full" ] || { trap '' XFSZ && ulimit -f 0; }
    # Reopen the pipes, so that O_NONBLOCK set by this job does not affect later jobs.
    exec 5>&3 6>&4
    command exec 5>/proc/self/fd/3 6>/proc/self/fd/4
    cd -- "$_si2ca_directory" 2>&6 && unset OLDPWD && "$@" >&5 2>&6 3>&- 4>&- 5>&- 6>&-
    _si2ca_status=$?
    [ -z "$_si2ca_max_threads" ] && kill -9 -1 && _si2ca_status=$((_si2ca_status + 256))
    _si2ca_write_delimiter "$_si2ca_job_id" "$_si2ca_status"
}

_si2ca_run() {
    "$_si2ca_shell" -c -- "$@"
}

# Evaluate an internal si2ca script in a subshell, which avoids starting another shell.
_si2ca_run_internal() (
    eval "$1"
)

_si2ca_test() {
    test "$@"
}

_si2ca_has_background() {
    for _si2ca_process in $_si2ca_earlier; do
        [ "$_si2ca_process" != /proc/1 ] && _si2ca_read_stat "$_si2ca_process" &&
            [ "$_si2ca_state" != Z ] && return
    done
    return 1
}

# File jobs exit with an errno value, or with 127 if the image lacks a required program.
_si2ca_read() {
    [ -e "$1" ] || return 2
    [ -d "$1" ] && return 21
    [ -f "$1" ] || return 22
    [ -r "$1" ] || return 13
    head -c "$2" -- "$1" || return $(($? == 127 ? 127 : 5))
}

_si2ca_create() {
    [ -d "${1%/*}/" ] || mkdir -p -- "${1%/*}" || return $(($? == 127 ? 127 : 13))
    [ -d "$1" ] && return 21
    [ -e "$1" ] && [ ! -f "$1" ] && return 22
    true >"$1" || return 13
    _si2ca_append "$@"
}

_si2ca_append() {
    printf %b "$2" >>"$1" || return 5
}

# Print the user and group ids.
_si2ca_print_ids() {
    while read -r _si2ca_key _si2ca_id _si2ca_rest; do
        case $_si2ca_key in Uid: | Gid:) echo "$_si2ca_id" ;; esac
    done </proc/self/status
}

# Print the variables exported after ~/.bashrc, where images activate their conda environment.
_si2ca_print_environment() {
    [ "$_si2ca_shell" != /bin/sh ] && [ -s ~/.bashrc ] || return 0
    "$_si2ca_shell" -c '. ~/.bashrc >&2; unset SHLVL; exec /bin/sh -c "export -p"'
}

# Docker leaves this file empty when networking is disabled.
[ -s /etc/hosts ] || printf '127.0.0.1 localhost sandbox\n::1 localhost\n' >/etc/hosts
