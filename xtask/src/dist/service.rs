//! The package on a whole Debian system, in a guest: `service.sh` installs it, and operates it as the manual says.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use xshell::{Shell, cmd};

use crate::vm::{self, debian, qemu};
use crate::{cache_dir, packages, root};

/// The guest's packages, besides Debian's essential ones. Net64's own dependencies are among them,
/// since the guest can fetch nothing.
const PACKAGES: &str =
    "--include=linux-image-cloud-amd64,initramfs-tools,systemd-sysv,dbus,udev,procps,iproute2,curl,jq,man-db";

/// The kernel's flags run the script, from a second disk that is an archive of it and the package. The guest
/// powers off when the script ends.
const KERNEL_FLAGS: &str = concat!(
    "root=/dev/vda rw net.ifnames=0 systemd.show_status=0 systemd.mask=serial-getty@ttyS0.service ",
    "systemd.run_success_action=poweroff systemd.run_failure_action=poweroff ",
    r#"systemd.run="/bin/sh -c 'cd /root && tar -xf /dev/vdb && ./service.sh >/dev/console 2>&1'""#
);

pub fn check(sh: &Shell, deb: &Path) -> Result<()> {
    if let Some(reason) = vm::unsuitable_host() {
        bail!(reason);
    }
    let tools = debian::unpacked(sh, &qemu::TOOLS)?;
    let system = system(sh)?;
    let work = sh.create_temp_dir()?;
    let _inside = sh.push_dir(work.path());
    sh.copy_file(deb, "net64.deb")?;
    sh.copy_file(root().join("xtask/src/dist/service.sh"), "service.sh")?;
    cmd!(sh, "tar -cf files.tar net64.deb service.sh").quiet().run()?;

    let disks = [system.join("disk"), work.path().join("files.tar")];
    let kernel = system.join("vmlinuz");
    let initramfs = system.join("initrd.img");
    let image = qemu::Image { kernel: &kernel, initramfs: &initramfs, flags: KERNEL_FLAGS, disks: &disks };
    qemu::boot(&tools, &image, &vm::VIRTIO).context("the services failed in the guest")?;
    Ok(())
}

/// Returns the cache's folder with a disk, a kernel and an initramfs. They are of the host's release, whose libraries
/// the package was built against.
fn system(sh: &Shell) -> Result<PathBuf> {
    let suite = debian::codename(sh)?;
    let mirror = debian::mirror(sh)?;
    let folder = cache_dir()?.join(format!("vm/system-{suite}"));
    if folder.exists() {
        return Ok(folder);
    }
    packages::ensure(sh, &[packages::SYSTEM])?;
    let work = tempfile::tempdir_in(cache_dir()?)?;
    let _inside = sh.push_dir(work.path());
    // The caller makes the files, so that root only fills them.
    for name in ["disk", "vmlinuz", "initrd.img"] {
        sh.write_file(Path::new("system").join(name), "")?;
    }

    let script = r#"trap 'rm -rf --one-file-system tree' EXIT
        mmdebstrap --variant=apt "$1" "$2" tree "$3"
        cat tree/vmlinuz >system/vmlinuz
        cat tree/initrd.img >system/initrd.img
        mke2fs -q -t ext4 -d tree system/disk 2G"#;

    let sudo = packages::sudo(sh)?;
    cmd!(sh, "env {sudo...} sh -ec {script} sh {PACKAGES} {suite} {mirror}").quiet().run()?;
    fs::rename(work.path().join("system"), &folder)?;
    Ok(folder)
}
