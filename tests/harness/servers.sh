# shellcheck shell=bash
# Starts and stops servers. Each has a folder $state/ID with its pid, log, ports, url and data.

# Throwaway credentials of loopback servers. They are odd enough to search output for.
couch_user='admin'
couch_password=couch-pw-7f3a9c
s3_access_key=timebox-access
s3_secret_key=minio-secret-41d8be

# Prints the port called $2 of the server in folder $1, the same one after a restart. Ports lie
# below the kernel's ephemeral range, so that no outgoing connection takes a stopped server's.
port() {
  local file=$1/$2.port candidate
  until [[ -s $file ]]; do
    candidate=$((10000 + SRANDOM % 22000))
    if ! grep -qs ":$(printf %04X "$candidate") " /proc/net/tcp /proc/net/tcp6 &&
      ! grep -qsx "$candidate" "${state:?}"/../timebox-harness.*/*/*.port; then
      echo "$candidate" >"$file"
    fi
  done
  cat "$file"
}

# The start time tells a server from a later process with the same id. A zombie has none.
started_at() {
  local fields
  { read -ra fields <"/proc/$1/stat"; } 2>/dev/null && [[ ${fields[2]} != Z ]] && echo "${fields[21]}"
}

is_running() {
  local pid started
  [[ -s $1/pid ]] && read -r pid started <"$1/pid" && [[ $(started_at "$pid") == "$started" ]]
}

# Runs a command in a process group of its own, which outlives the caller and is stopped whole.
launch() {
  local dir=$1
  shift
  setsid "$@" </dev/null >>"$dir/log" 2>&1 8>&- 9>&- &
  echo "$! $(started_at $!)" >"$dir/pid"
}

await_http() {
  local dir=$1 deadline=$((SECONDS + 120))
  shift
  until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "$@"; do
    if ! is_running "$dir" || ((SECONDS > deadline)); then
      tail -n 30 "$dir/log" >&2
      die "${dir##*/} did not start"
    fi
    sleep 0.1
  done
}

# Arguments after the folder and the extra settings go to the Erlang VM.
launch_couchdb() {
  local dir=$1 settings=$2 port
  shift 2
  port=$(port "$dir" http)
  # CouchDB keeps its uuid and runtime settings in this file, so a restart must not rewrite it.
  [[ -f $dir/local.ini ]] || cat >"$dir/local.ini" <<INI
[couchdb]
database_dir = $dir/data
view_index_dir = $dir/data
; This build garbles repetitive documents under snappy, its default.
file_compression = none
[chttpd]
bind_address = 127.0.0.1
port = $port
[admins]
$couch_user = $couch_password
[log]
level = warning
$settings
INI
  # Idle schedulers spin by default, which starves everything else on a small machine.
  printf '%s\n' '+sbwt none' '+sbwtdcpu none' '+sbwtdio none' '+SDio 16' '+Bd -noinput' \
    '-kernel inet_dist_use_interface {127,0,0,1}' '-kernel error_logger silent' \
    '-kernel prevent_overlapping_partitions false' '-sasl sasl_error_logger false' \
    '-start_epmd false' "-setcookie ${state##*.}" "$@" >"$dir/vm.args"
  COUCHDB_ARGS_FILE=$dir/vm.args ERL_CRASH_DUMP=$dir/erl_crash.dump \
    COUCHDB_INI_FILES="${tools:?}/couchdb/lib/couchdb/etc/default.ini $dir/local.ini" \
    launch "$dir" "$tools/couchdb/bin/couchdb"
  echo "http://127.0.0.1:$port" >"$dir/url"
  await_http "$dir" "http://127.0.0.1:$port/_up"
}

start_couch() {
  install_group couchdb
  # Without a node name, a design document with a search index crashes the server.
  launch_couchdb "$1" $'[couchdb]\nsingle_node = true\n[cluster]\nn = 1' \
    '-name couchdb@127.0.0.1' '-dist_listen false'
  await_http "$1" --user "$couch_user:$couch_password" "$(<"$1/url")/{_users,_replicator}" --fail-early >/dev/null
}

start_epmd() {
  install_group couchdb
  launch "$1" "$tools"/couchdb/lib/couchdb/erts-*/bin/epmd -address 127.0.0.1 -port "$(port "$1" epmd)"
}

# One of the cluster's three nodes. It names all three as members, so a wiped one rejoins.
start_node() {
  local dir=$1 peer
  start epmd
  ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=$(port "$state/epmd" epmd) launch_couchdb "$dir" \
    $'[couchdb]\nuuid = 5f0c1d7e9b3a4c62a8d4e6f1b2c39a70\n[cluster]\nn = 3\nreconnect_interval_sec = 1\n[mem3]\nsync_delay = 500' \
    "-name ${dir##*/}@127.0.0.1"
  for peer in node-1 node-2 node-3; do
    curl --silent --noproxy '*' --output /dev/null --user "$couch_user:$couch_password" \
      --request PUT --data '{}' "$(<"$dir/url")/_node/_local/_nodes/$peer@127.0.0.1"
  done
}

start_minio() {
  local dir=$1 address
  install_group minio
  address=127.0.0.1:$(port "$dir" http)
  # The static key turns on server-side encryption.
  MINIO_ROOT_USER=$s3_access_key MINIO_ROOT_PASSWORD=$s3_secret_key MINIO_UPDATE=off MINIO_BROWSER=off \
    MINIO_KMS_SECRET_KEY="timebox-key:$(printf %032d 0 | base64)" \
    launch "$dir" minio server --quiet --address "$address" --certs-dir "$dir/certs" "$dir/data"
  echo "http://$address" >"$dir/url"
  await_http "$dir" "http://$address/minio/health/cluster"
}

start_etcd() {
  local dir=$1 url peer
  install_group kubernetes
  url=http://127.0.0.1:$(port "$dir" http)
  peer=http://127.0.0.1:$(port "$dir" peer)
  launch "$dir" etcd --data-dir "$dir/data" --listen-client-urls "$url" --advertise-client-urls "$url" \
    --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer"
  echo "$url" >"$dir/url"
  await_http "$dir" "$url/health"
}

# An API server alone: no controller or kubelet runs, so pods are stored but never started.
start_kube() {
  local dir=$1 etcd=etcd${1##*/kube} port token
  start "$etcd"
  port=$(port "$dir" https)
  if [[ ! -f $dir/token ]]; then
    openssl genrsa -out "$dir/service-account.key" 2048 2>/dev/null
    openssl rand -hex 16 >"$dir/token"
  fi
  token=$(<"$dir/token")
  echo "$token,admin,admin,system:masters" >"$dir/tokens.csv"
  launch "$dir" kube-apiserver --etcd-servers "$(<"$state/$etcd/url")" --cert-dir "$dir" \
    --bind-address 127.0.0.1 --secure-port "$port" --advertise-address 127.0.0.1 \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/16 \
    --authorization-mode RBAC --token-auth-file "$dir/tokens.csv" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file "$dir/service-account.key" \
    --service-account-signing-key-file "$dir/service-account.key"
  echo "https://127.0.0.1:$port" >"$dir/url"
  cat >"$dir/config" <<YAML
apiVersion: v1
kind: Config
current-context: harness
contexts: [{name: harness, context: {cluster: harness, user: admin, namespace: default}}]
clusters: [{name: harness, cluster: {server: "$(<"$dir/url")", certificate-authority: "$dir/apiserver.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
YAML
  await_http "$dir" --cacert "$dir/apiserver.crt" --header "Authorization: Bearer $token" "$(<"$dir/url")/readyz"
}

server_dir() {
  [[ $1 =~ ^(couch-[0-9]+|node-[123]|epmd|minio|(etcd|kube)(-[0-9]+)?)$ ]] ||
    die "unknown server '$1'; choose from couch-N, minio, kube, kube-N and node-1 to node-3"
  echo "$state/$1"
}

# Returns once the server answers. Harmless if it runs already.
start() (
  dir=$(server_dir "$1")
  mkdir -p "$dir"
  exec 8>"$dir/start.lock"
  flock 8
  is_running "$dir" || "start_${1%%-*}" "$dir"
)

start_all() {
  local id job jobs=()
  for id; do
    start "$id" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
}

# As abrupt as a power cut, which is quick and which every one of these servers must survive.
stop() {
  local dir pid
  dir=$(server_dir "$1")
  is_running "$dir" || return 0
  read -r pid _ <"$dir/pid"
  kill -KILL -- "-$pid" 2>/dev/null || kill -KILL "$pid" 2>/dev/null || true
  while is_running "$dir"; do sleep 0.02; done
}

wipe() {
  stop "$1"
  rm -rf "$state/$1/data"
  if [[ $1 == kube* ]]; then wipe "etcd${1#kube}"; fi
}

# Writes $state/env, which points the usual clients at whichever servers have started.
write_env() {
  {
    printf 'export %s=%q\n' TIMEBOX_HARNESS "$state" AWS_EC2_METADATA_DISABLED true \
      COUCH_USER "$couch_user" COUCH_PASSWORD "$couch_password" \
      AWS_ACCESS_KEY_ID "$s3_access_key" AWS_SECRET_ACCESS_KEY "$s3_secret_key" AWS_REGION us-east-1 \
      KUBECONFIG "$state/kube/config" KUBECACHEDIR "$state/kube/cache" \
      NO_PROXY "127.0.0.1,localhost,${NO_PROXY:-${no_proxy-}}"
    echo "export PATH=$(printf %q "$tools/bin"):\$PATH"
    echo 'unset AWS_SESSION_TOKEN AWS_PROFILE'
    if [[ -f $state/couch-1/url ]]; then
      echo "export COUCH_URL=http://$couch_user:$couch_password@127.0.0.1:$(port "$state/couch-1" http)"
    fi
    if [[ -f $state/minio/url ]]; then echo "export AWS_ENDPOINT_URL=$(<"$state/minio/url")"; fi
  } >"$state/env"
}

down() {
  local file
  for file in "$state"/*/pid; do
    if [[ -f $file ]]; then stop "$(basename "${file%/pid}")"; fi
  done
  rm -rf "$state"
}
