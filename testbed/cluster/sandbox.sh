#!/usr/bin/env bash
# Runs a command as root in private namespaces and cgroups, where a kubelet cannot touch the host.
# Every process, mount and interface ends with it. Changes to /etc, /opt, /usr, /var, /run and /dev are dropped.
# Kubernetes $K8S, etcd and Helm are on its PATH, once install-cluster-tools.sh has run.
# With RUNTIME=docker, so is Docker.
set -euo pipefail

hierarchies() { awk '$3 ~ /^cgroup2?$/ && $2 ~ "^/sys/fs/cgroup" { print $2, $3, $4 }' /proc/self/mounts; }

own_cgroup() { # of the hierarchy with this type and these mount options
    awk -F: -v type="$1" -v options=",$2," '$2 == "" ? type == "cgroup2" : index(options, "," $2 ",") { print $3 }' \
        /proc/self/cgroup
}

outside() {
    [ "$(id -u)" = 0 ] || { echo "The real cluster needs root: run this with sudo." >&2; exit 1; }
    groups=()
    trap 'for group in "${groups[@]}"; do find "$group" -depth -type d -delete || true; done' EXIT
    while read -r directory type options; do
        parent=$directory$(own_cgroup "$type" "$options")
        # Under cgroup v2 alone, only the root may both hold processes and pass controllers on.
        [ "$directory" != /sys/fs/cgroup ] || parent=$directory
        mkdir "$parent/npu-sandbox-$$"
        groups+=("$parent/npu-sandbox-$$")
        for file in cpuset.cpus cpuset.mems; do
            if [ "$type" = cgroup ] && [ -f "$parent/$file" ]; then cat "$parent/$file" > "$parent/npu-sandbox-$$/$file"; fi
        done
    done < <(hierarchies)
    (
        for group in "${groups[@]}"; do echo "$BASHPID" > "$group/cgroup.procs"; done
        exec unshare --net --mount --pid --uts --ipc --cgroup --kill-child --mount-proc "$0" --inside "$@"
    )
}

private_cgroups() {
    local before
    before=$(hierarchies)
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r directory type options; do
        mkdir -p "$directory"
        # The options of cgroup2 are the host's to set.
        if [ "$type" = cgroup ]; then mount -t cgroup -o "$options" cgroup "$directory"; else mount -t cgroup2 cgroup2 "$directory"; fi
    done <<< "$before"
    if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
        mkdir /sys/fs/cgroup/init
        echo 1 > /sys/fs/cgroup/init/cgroup.procs
        sed 's/[^ ]\+/+&/g' /sys/fs/cgroup/cgroup.controllers > /sys/fs/cgroup/cgroup.subtree_control
    fi
}

private_files() {
    mount -t tmpfs tmpfs /run
    for directory in etc opt usr var; do
        mkdir -p /run/sandbox/$directory/{upper,work}
        mount -t overlay -o "lowerdir=/$directory,upperdir=/run/sandbox/$directory/upper,workdir=/run/sandbox/$directory/work" \
            overlay /$directory
    done
    mount -t tmpfs -o mode=755 tmpfs /dev
    for node in null:1:3 kmsg:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0; do
        IFS=: read -r name major minor <<< "$node"
        mknod -m 666 "/dev/$name" c "$major" "$minor"
    done
    mkdir /dev/pts /dev/shm
    mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
    ln -s pts/ptmx /dev/ptmx
    ln -s /proc/self/fd /dev/fd
    # The kubelet would set these for the whole host, unless it finds its values there.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        echo "${setting#*=}" > "/run/sandbox/${setting//\//.}"
        mount --bind "/run/sandbox/${setting//\//.}" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /
}

inside() {
    [ $$ = 1 ] || { echo "--inside is only for this script's own use." >&2; exit 1; }
    private_cgroups
    private_files
    echo npu-node-a > /proc/sys/kernel/hostname
    rm -f /etc/resolv.conf && touch /etc/resolv.conf
    ip link set lo up
    ip address add 10.250.0.1/32 dev lo # the node
    ip address add 10.96.0.1/32 dev lo  # the API server's service
    unset {http,https,all,no}_proxy {HTTP,HTTPS,ALL,NO}_PROXY KUBECONFIG KUBERNETES_SERVICE_HOST
    export AWS_EC2_METADATA_DISABLED=true # or an old kubelet looks for a cloud's credentials
    build=$(cd "$(dirname "$0")/../.." && pwd)/build
    [ "${RUNTIME:-}" != docker ] || PATH=$build/docker/usr/bin:$build/docker/usr/sbin:$PATH
    # No exec: this shell stays PID 1 and reaps orphans.
    NPU_SANDBOX=/run/sandbox PATH=$build/kubernetes-${K8S:-1.34}/bin:$build/cluster-tools/bin:$PATH "$@" || exit
}

PATH=$PATH:/usr/sbin:/sbin
if [ "${1:-}" = --inside ]; then inside "${@:2}"; else outside "$@"; fi
