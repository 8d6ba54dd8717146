# shellcheck shell=bash
# Installs pinned programs into .tools/ and links them into .tools/bin.

mkdir -p "${root:?}/.tools"
# Resolved, because conda writes the path into what it installs and .tools may be a link.
tools=$(cd "$root/.tools" && pwd -P)
export PATH="$tools/bin:$PATH"

# Each group is an environment of its own, so that a run installs only what it uses.
declare -A packages=(
  [couchdb]="couchdb=3.3.1"
  [minio]="minio-server=2025.01.20.14.49.07"
  [kubernetes]="etcd=3.4.16 kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 openssl=3"
  [couchbackup]="nodejs=22 zstd=1.5"
  [checks]="shellcheck=0.11.0 actionlint=1.7.12 cargo-deny=0.19.0 lua=5.4"
  [buildah]="buildah=1.43.0"
  [faketime]="libfaketime=0.9.8"
)
declare -A npm_packages=([couchbackup]="@cloudant/couchbackup@2.11.12")
declare -A programs=(
  [couchdb]="couchdb"
  [minio]="minio"
  [kubernetes]="etcd kube-apiserver kubectl helm openssl"
  [couchbackup]="node zstd couchbackup couchrestore"
  [checks]="shellcheck actionlint cargo-deny lua"
  [buildah]="buildah"
  [faketime]="faketime"
)

# conda-forge has neither. The first of these Debian packages that exists holds the program.
declare -A debian_packages=([promtool]="promtool prometheus" [netavark]="netavark")

find_conda() {
  command -v micromamba || command -v mamba || command -v conda ||
    die "the test servers come from conda-forge, but none of micromamba, mamba and conda is on PATH.
Install micromamba with:  \"\${SHELL}\" <(curl -L https://micro.mamba.pm/install.sh)"
}

# Unpacks one program from its Debian or Ubuntu package, which needs no root.
install_debian_program() (
  local program=$1 prefix=$tools/$1 package
  exec 9>"$tools/.$program.lock"
  flock 9
  command -v "$program" >/dev/null && return
  command -v apt-get >/dev/null || die "install $program with your package manager, and put it on PATH"

  say "installing $program"
  rm -rf "$prefix"
  mkdir -p "$prefix/lists/partial" "$tools/bin"
  cd "$prefix" || return
  local apt=(apt-get -qq -o "Dir::State::Lists=$prefix/lists" -o "Dir::Cache=$prefix" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update >&2
  for package in ${debian_packages[$program]}; do
    if "${apt[@]}" download "$package" 2>download.log; then break; fi
  done
  compgen -G '*.deb' >/dev/null || die "cannot download $program: $(<download.log)"
  dpkg-deb --extract ./*.deb .
  install "$(find usr -type f -name "$program" -perm -u+x)" "$tools/bin/$program"
  rm -rf "$prefix"
)

install_group() (
  local group=$1 prefix=$tools/$1 conda program specs
  [[ -v packages[$group] ]] || die "unknown tool group '$group'; see 'harness --help'"
  local wanted="${packages[$group]} ${npm_packages[$group]-} ${programs[$group]}"
  exec 9>"$tools/.$group.lock"
  flock 9
  [[ -f $prefix/.installed && $(<"$prefix/.installed") == "$wanted" ]] && return

  conda=$(find_conda)
  say "installing ${packages[$group]} ${npm_packages[$group]-}"
  read -ra specs <<<"${packages[$group]}"
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${specs[@]}" >&2
  if [[ -v npm_packages[$group] ]]; then
    PATH="$prefix/bin:$PATH" npm install --global --prefix "$prefix" --no-audit --no-fund \
      --loglevel error "${npm_packages[$group]}" >&2
  fi
  mkdir -p "$tools/bin"
  for program in ${programs[$group]}; do
    [[ -x $prefix/bin/$program ]] || die "${packages[$group]} did not provide $program"
    ln -sfn "$prefix/bin/$program" "$tools/bin/$program"
  done
  echo "$wanted" >"$prefix/.installed"
)
