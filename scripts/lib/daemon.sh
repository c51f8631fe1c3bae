# shellcheck shell=bash
# Background servers, each with its port, pid and log in $state/KIND.
: "${state:?}" "${scripts:?}"

# Prints when a live process started, which tells it from a later one with the same pid.
start_time() {
  local stat fields
  { stat=$(<"/proc/$1/stat"); } 2>/dev/null || return 1
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "${fields[19]}"
}

is_running() {
  local home=$state/$1
  [[ -e $home/started && $(start_time "$(<"$home/pid")") == "$(<"$home/started")" ]]
}

# Prints the server's port, choosing one the first time. The range lies between
# that of the tests' private servers and the kernel's ephemeral ports.
port_of() {
  local file=$state/$1/port port
  mkdir -p "$state/$1"
  until [[ -e $file ]]; do
    port=$((24000 + RANDOM % 8000))
    grep -qsx "$port" "$state"/*/port && continue
    grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || echo "$port" >"$file"
  done
  cat "$file"
}

# A server that inherited a caller's lock or pipe would hold it for as long as it runs.
close_inherited_files() {
  local path descriptor
  for path in /proc/"$BASHPID"/fd/*; do
    descriptor=${path##*/}
    ((descriptor <= 2)) || exec {descriptor}>&-
  done
}

# start KIND [OPTION...]
start() {
  local kind=$1 home=$state/$1 port
  is_running "$kind" && return
  port=$(port_of "$kind")
  (
    close_inherited_files
    exec setsid "$scripts/servers/$kind" "$home" "$port" "${@:2}"
  ) </dev/null >>"$home/log" 2>&1 &
  echo $! >"$home/pid"
  start_time $! >"$home/started" || give_up "$kind" exited
}

wait_until_ready() {
  local kind=$1 deadline=$((SECONDS + 180))
  until "$scripts/server-ready" "$kind" "$state/$kind" "$(port_of "$kind")"; do
    is_running "$kind" || give_up "$kind" exited
    ((SECONDS < deadline)) || give_up "$kind" "is not ready in time"
    sleep 0.2
  done
}

give_up() {
  tail -n 20 "$state/$1/log" >&2
  die "$1 $2; its log is $state/$1/log"
}

# Stops a server abruptly, since its data is about to be deleted.
stop() {
  local kind=$1 pid
  is_running "$kind" || return 0
  pid=$(<"$state/$kind/pid")
  if [[ $kind == postgres ]]; then
    # Only the postmaster can stop its children and free its shared memory.
    kill -QUIT "$pid"
    timeout 5 tail --pid="$pid" --sleep-interval=0.05 -f /dev/null || true
  fi
  while is_running "$kind"; do
    kill -KILL -- "-$pid" "$pid" 2>/dev/null || true
    sleep 0.05
  done
}
