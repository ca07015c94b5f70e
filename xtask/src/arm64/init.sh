#!/busybox sh
# shellcheck shell=sh
# The arm64 guest's only process.
/busybox mkdir -p /bin /proc /sys /dev /tmp
/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev

step() {
    name=$1
    shift
    /perfscope "$@" 2>&1 | sed "s/^/$name: /"
}
echo
step stat stat -e instructions:u --format json -- /loop
step hwstat hwstat --exclude-kernel --format json -- /loop
step dwarf profile -g --exclude-kernel --format json -- /loop 5
step fp profile --call-graph fp --exclude-kernel --format json -- /loop-fp 5
poweroff -f
