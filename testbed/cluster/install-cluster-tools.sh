#!/usr/bin/env bash
# Installs what the real cluster needs, unless it is there: Debian's packages, and into build/ Kubernetes $K8S,
# etcd and Helm. With RUNTIME=docker, it also unpacks Docker there.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin:/sbin
K8S=${K8S:-1.34}

install_debian_packages() {
    local missing=()
    for need in containerd:containerd runc:runc /usr/lib/cni/bridge:containernetworking-plugins ip:iproute2 \
        buildah:buildah promtool:prometheus; do
        command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
    done
    for package in busybox-static libdevmapper1.02.1; do # the second is for dockerd
        dpkg -s "$package" > /dev/null 2>&1 || missing+=("$package")
    done
    [ ${#missing[@]} != 0 ] || return 0
    [ "$(id -u)" = 0 ] || { echo "Installing ${missing[*]} needs root: run this with sudo." >&2; exit 1; }
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null
}

install_conda_packages() { # into this directory of build/
    local prefix=$PWD/build/$1 conda
    [ ! -e "$prefix/complete" ] || return 0
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "Kubernetes, etcd and Helm come from conda-forge: install micromamba, mamba or conda first." >&2; exit 1; }
    rm -rf "$prefix"
    "$conda" create -y -q -p "$prefix" --override-channels -c conda-forge "${@:2}" > /dev/null
    touch "$prefix/complete"
}

# Installed, the package would start a daemon on the host, change its firewall, and replace any other Docker.
unpack_docker() {
    local prefix=$PWD/build/docker
    [ ! -e "$prefix/complete" ] || return 0
    rm -rf "$prefix"
    mkdir -p "$prefix"
    apt-get update -qq
    (cd "$prefix" && apt-get download -qq -o APT::Sandbox::User=root docker.io)
    dpkg-deb --extract "$prefix"/docker.io_*.deb "$prefix"
    rm "$prefix"/docker.io_*.deb
    touch "$prefix/complete"
}

case $K8S in
    1.18) release=1.18.8 ;;
    1.20) release=1.20.3 ;;
    1.23) release=1.23.6 ;;
    1.29) release=1.29.4 ;;
    1.31) release=1.31.4 ;;
    1.34) release=1.34.3 ;;
    *) release=$K8S ;; # its newest patch release that conda-forge has
esac

install_debian_packages
install_conda_packages cluster-tools etcd=3.4.16 kubernetes-helm=3.19.0 actionlint
install_conda_packages "kubernetes-$K8S" kubernetes-{server,node,client}="$release"
[ "${RUNTIME:-}" != docker ] || unpack_docker
