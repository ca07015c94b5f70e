# shellcheck shell=bash
# Runs the job with its streams on virtio ports, reports its status, and ends the guest.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# There is no udev to name the ports. They are named one by one, after they appear.
name_ports() {
    local port name
    for port in /sys/class/virtio-ports/*; do
        read -r name 2>/dev/null <"$port/name" || return 1
        [[ -L /dev/virtio-ports/$name ]] || ln -s "/dev/${port##*/}" "/dev/virtio-ports/$name"
    done
}
until name_ports && [[ -e /dev/virtio-ports/status ]]; do sleep 0.1; done

# A port opens only once, so the job gets pipes, which /dev/stdout can open again.
copiers=()
for stream in stdout stderr; do
    mkfifo "/run/guest/$stream"
    cat "/run/guest/$stream" >"/dev/virtio-ports/$stream" &
    copiers+=($!)
done
bash /run/guest/job </dev/null >/run/guest/stdout 2>/run/guest/stderr
status=$?

# Something that the job left running may keep a pipe open.
for copier in "${copiers[@]}"; do
    for ((tries = 0; tries < 30; tries++)); do
        [[ -e /proc/$copier ]] || break
        sleep 0.1
    done
done
sync
echo "$status" >/dev/virtio-ports/status
exec /run/guest/busybox reboot -f
