#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process. If it ends early, the kernel panics and QEMU exits.
set -e
export PATH=/bin:/applets

/bin/busybox mkdir -p /applets /dev /proc /sys /tmp
/bin/busybox --install -s /applets
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs shm /dev/shm
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /modules/*; do
    insmod "$module"
done

# A client's socket must hold the echo of a whole burst.
echo 16777216 >/proc/sys/net/core/rmem_max
echo 16777216 >/proc/sys/net/core/rmem_default

sh /command || true
reboot -f
