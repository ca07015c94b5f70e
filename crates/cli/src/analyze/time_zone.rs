//! The local time zone, which only the C library knows.

#![allow(unsafe_code)]

pub(super) fn utc_offset_seconds() -> i32 {
    // SAFETY: `tm` is plain data, for which zeros are valid, and both pointers outlive the call.
    unsafe {
        let (now, mut local) = (libc::time(std::ptr::null_mut()), std::mem::zeroed::<libc::tm>());
        libc::localtime_r(&raw const now, &raw mut local);
        local.tm_gmtoff as i32
    }
}
