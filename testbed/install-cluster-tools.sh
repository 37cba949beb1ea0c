#!/usr/bin/env bash
# Installs what the real cluster needs, unless it is there: Debian's packages, and Kubernetes into build/.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin

missing=()
for need in containerd:containerd runc:runc /usr/lib/cni/bridge:containernetworking-plugins ip:iproute2 \
    buildah:buildah promtool:prometheus; do
    command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
done
dpkg -s busybox-static > /dev/null 2>&1 || missing+=(busybox-static)
if [ ${#missing[@]} != 0 ]; then
    [ "$(id -u)" = 0 ] || { echo "Installing ${missing[*]} needs root: run this with sudo." >&2; exit 1; }
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" > /dev/null
fi

if [ ! -x build/kubernetes/bin/kubelet ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) ||
        { echo "Kubernetes and etcd come from conda-forge: install micromamba, mamba or conda first." >&2; exit 1; }
    "$conda" create -y -q -p "$PWD/build/kubernetes" --override-channels -c conda-forge \
        kubernetes-{server,node,client}=1.34.3 etcd=3.4.16 actionlint
fi
