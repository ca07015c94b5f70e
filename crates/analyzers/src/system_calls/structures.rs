//! The small structures that arguments point at, as text.

use std::io::Write;

use super::call::Call;
use super::constants::{Constants, write_named};
use super::decode::{write_hex, write_mode, write_number};
use super::kind::{Kind, Way};
use super::table::{Argument, Family};

/// `None` if it was not copied. Something may have been appended then.
pub(super) fn write_structure(
    call: &Call<'_>,
    argument: &Argument,
    out: &mut Vec<u8>,
) -> Option<()> {
    let place = argument.place;
    let int = |way, offset| call.number_at(place, way, offset);
    let long = |way, at| Some(u64::from(int(way, at)?) | u64::from(int(way, at + 4)?) << 32);
    match argument.kind {
        Kind::Address(_) => call.address_in(argument)?.write(out),
        Kind::Message(_) | Kind::Messages(_) => {
            let address = call.address_in(argument)?;
            let is_array = matches!(argument.kind, Kind::Messages(_));
            out.extend_from_slice(if is_array { b"[{msg_name=" } else { b"{msg_name=" });
            address.write(out);
            out.extend_from_slice(if is_array { b", ...}, ...]" } else { b", ...}" });
        }
        Kind::Length => match (int(Way::In, 0)?, int(Way::Out, 0)) {
            (before, Some(after)) if after != before => {
                write!(out, "[{before} => {after}]").ok()?
            }
            (before, _) => write!(out, "[{before}]").ok()?,
        },
        Kind::Time(_) | Kind::FutexTimeout => {
            let way = if let Kind::Time(way) = argument.kind { way } else { Way::In };
            let (seconds, nanoseconds) =
                match (call.signature.time_bytes(), call.signature.is_narrow) {
                    (8, _) => (i64::from(int(way, 0)? as i32), i64::from(int(way, 4)? as i32)),
                    (_, true) => (long(way, 0)? as i64, i64::from(int(way, 8)? as i32)),
                    _ => (long(way, 0)? as i64, long(way, 8)? as i64),
                };
            write!(out, "{{tv_sec={seconds}, tv_nsec={nanoseconds}}}").ok()?;
        }
        Kind::Signals(way) => write_signals(long(way, 0)?, out)?,
        Kind::Limit(way) => {
            for (name, offset) in [("{rlim_cur=", 0), (", rlim_max=", 8)] {
                out.extend_from_slice(name.as_bytes());
                match long(way, offset)? {
                    u64::MAX => out.extend_from_slice(b"RLIM64_INFINITY"),
                    limit => write_number(limit, out),
                }
            }
            out.push(b'}');
        }
        Kind::OptionValue(way) => {
            call.piece(place, way).filter(|piece| !piece.is_cut)?;
            write!(out, "[{}]", int(way, 0)? as i32).ok()?;
        }
        Kind::Pair => write!(out, "[{}, {}]", int(Way::Out, 0)?, int(Way::Out, 4)?).ok()?,
        Kind::Polls => write_polls(call, place, out)?,
        Kind::Stat if !call.signature.is_narrow => {
            let mode = int(Way::Out, if call.family == Family::X86 { 24 } else { 16 })?;
            write_status_of_file("st", mode, long(Way::Out, 48)?, out)?;
        }
        Kind::Statx => {
            /// `STATX_TYPE`, `STATX_MODE` and `STATX_SIZE`.
            const SHOWN: u32 = 0x203;
            int(Way::Out, 0).filter(|filled| filled & SHOWN == SHOWN)?;
            write_status_of_file("stx", int(Way::Out, 28)? & 0xffff, long(Way::Out, 40)?, out)?;
        }
        // With `WNOHANG`, a result of 0 leaves it untouched.
        Kind::Status if call.result()? > 0 => write_status_of_child(int(Way::Out, 0)?, out)?,
        Kind::OpenHow => {
            out.extend_from_slice(b"{flags=");
            write_named(call.family.open_flags(), long(Way::In, 0)?, out);
            if let mode @ 1.. = long(Way::In, 8)? {
                out.extend_from_slice(b", mode=");
                write_mode(mode, out);
            }
            out.extend_from_slice(b", resolve=");
            write_hex(long(Way::In, 16)?, out);
            out.push(b'}');
        }
        Kind::CloneArguments => {
            out.extend_from_slice(b"{flags=");
            write_named("clone_flags", long(Way::In, 0)?, out);
            out.extend_from_slice(b", ...}");
        }
        // `EPOLL_CTL_DEL` does not read it.
        Kind::Watch if call.register(1)? as u32 != 2 => {
            out.extend_from_slice(b"{events=");
            write_named("epoll_events", int(Way::In, 0)?.into(), out);
            out.extend_from_slice(b", ...}");
        }
        _ => return None,
    }
    Some(())
}

/// `[INT TERM]`, or for most signals `~[KILL STOP]`.
fn write_signals(set: u64, out: &mut Vec<u8>) -> Option<()> {
    let (names, is_most) = (Constants::find("signal")?, set.count_ones() > 42);
    out.extend_from_slice(if is_most { b"~[" } else { b"[" });
    for bit in (0..64u64).filter(|bit| (set >> bit & 1 == 0) == is_most) {
        out.extend_from_slice(names.name(bit + 1)?.strip_prefix("SIG")?.as_bytes());
        out.push(b' ');
    }
    out.pop_if(|last| *last == b' ');
    out.push(b']');
    Some(())
}

fn write_polls(call: &Call<'_>, place: u8, out: &mut Vec<u8>) -> Option<()> {
    let (given, left) = (call.piece(place, Way::In)?, call.piece(place, Way::Out));
    out.push(b'[');
    for (index, &[a, b, c, d, low, high, ..]) in given.bytes.as_chunks::<8>().0.iter().enumerate() {
        out.extend_from_slice(if index == 0 { b"{fd=" } else { b", {fd=" });
        write_number(i32::from_le_bytes([a, b, c, d]), out);
        out.extend_from_slice(b", events=");
        write_named("poll", u16::from_le_bytes([low, high]).into(), out);
        let found = left.and_then(|left| left.bytes.get(8 * index + 6..)?.first_chunk().copied());
        if let Some(found @ 1..) = found.map(u16::from_le_bytes) {
            out.extend_from_slice(b", revents=");
            write_named("poll", found.into(), out);
        }
        out.push(b'}');
    }
    out.extend_from_slice(if given.is_cut { b", ...]" } else { b"]" });
    Some(())
}

fn write_status_of_file(prefix: &str, mode: u32, size: u64, out: &mut Vec<u8>) -> Option<()> {
    write!(out, "{{{prefix}_mode=").ok()?;
    write_named("file_type", (mode & !0o777).into(), out);
    out.push(b'|');
    write_mode((mode & 0o777).into(), out);
    write!(out, ", {prefix}_size={size}, ...}}").ok()
}

fn write_status_of_child(status: u32, out: &mut Vec<u8>) -> Option<()> {
    let (words, signal) = match (status & 0x7f, status >> 8 & 0xff) {
        _ if status == 0xffff => return write!(out, "[continued]").ok(),
        (0, code) => return write!(out, "[exited with {code}]").ok(),
        (0x7f, signal) => ("[stopped by ", signal),
        (signal, _) => ("[killed by ", signal),
    };
    out.extend_from_slice(words.as_bytes());
    write_named("signal", signal.into(), out);
    out.push(b']');
    Some(())
}
