#!/busybox sh
# shellcheck shell=sh disable=SC1091,SC2154
# The guest's first process. It makes the host's files the root, under a layer of memory that takes all writes.
# /settings gives release, kernel_tree, and share_folders, which calls share.
set -eu
/busybox mkdir -p /bin /lower /memory /guest
/busybox --install -s /bin
export PATH=/bin
. /settings

for module in /*.ko; do insmod "$module"; done

plan9() { mount -t 9p -o "trans=virtio,version=9p2000.L,msize=524288,$3" "$1" "$2"; }
special() { mkdir -p "/guest$2" && mount -t "$1" "$1" "/guest$2"; }
share() { mkdir -p "/guest$2" && plan9 "$1" "/guest$2" "cache=$3"; }

plan9 root /lower ro,cache=loose
mount -t tmpfs -o size=75% memory /memory
mkdir /memory/changes /memory/scratch
mount -t overlay -o lowerdir=/lower,upperdir=/memory/changes,workdir=/memory/scratch overlay /guest

special proc /proc
special sysfs /sys
special tracefs /sys/kernel/tracing
special debugfs /sys/kernel/debug
special cgroup2 /sys/fs/cgroup
special bpf /sys/fs/bpf
special devtmpfs /dev
special devpts /dev/pts
special tmpfs /dev/shm
special tmpfs /run
share_folders

cd /guest
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mkdir -p run/guest/bin boot dev/virtio-ports
cp /busybox /session /job run/guest/
for applet in insmod lsmod modprobe rmmod; do ln -s ../busybox "run/guest/bin/$applet"; done
echo /run/guest/bin/modprobe >proc/sys/kernel/modprobe
ln -sf "$kernel_tree/boot/config-$release" boot/
ip link set lo up

# Only the indexes go in /lib/modules, pointing into the cache: perf walks that folder at each start,
# and thousands of files take minutes over 9p.
mkdir -p "lib/modules/$release"
ln -sf "$kernel_tree"/index/modules.alias "$kernel_tree"/index/modules.builtin \
    "$kernel_tree"/index/modules.dep "$kernel_tree"/index/modules.symbols "lib/modules/$release/"

exec switch_root /guest /bin/bash /run/guest/session
