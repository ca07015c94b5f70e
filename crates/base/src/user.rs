//! Which users need no watching.

use std::fs;

use rustix::process::geteuid;

/// Whether `uid`, as the kernel has reported it, is root or the user that we run as.
pub(crate) fn is_root_or_us(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw() && !stands_for_many(uid)
}

/// As [`is_root_or_us`], or the user who became root through `sudo`.
pub(crate) fn is_on_our_side(uid: u32) -> bool {
    let invoker = || std::env::var("SUDO_UID").ok()?.parse().ok();
    is_root_or_us(uid) || geteuid().is_root() && invoker() == Some(uid) && !stands_for_many(uid)
}

/// In a user namespace, the kernel reports every user that is not mapped there under one number.
fn stands_for_many(uid: u32) -> bool {
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    let maps_all = |map: String| map.split_whitespace().nth(2) == Some("4294967295");
    uid == overflow.and_then(|text| text.trim().parse().ok()).unwrap_or(65534)
        && !fs::read_to_string("/proc/self/uid_map").map_or(true, maps_all)
}
