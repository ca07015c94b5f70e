//! What a descriptor stood for at the moment of a call: a file's path, a socket's two ends, a pipe.
//!
//! eBPF asks the kernel's own tables each time (`descriptor.h`), so no history of `dup`, `fork`, `exec` or `close` is
//! kept, and none can be missed. A domain gets these from the calls of a `system_calls::CallReader`.

mod address;
mod socket;

use std::io::Write;

pub(crate) use self::address::Address;
pub(crate) use self::socket::Socket;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Descriptor<'a> {
    /// No such descriptor was open.
    Closed,
    /// `names` go from the file's own to the outermost, each with a NUL.
    File {
        names: &'a [u8],
        is_deleted: bool,
        lacks_root: bool,
    },
    Pipe(u64),
    Socket(Socket<'a>),
    /// An eventfd, an epoll instance or the like.
    Anonymous(&'a [u8]),
    Namespace(&'a [u8], u64),
}

impl<'a> Descriptor<'a> {
    /// Reads the piece that `Step::descriptor` has made.
    pub(crate) fn parse(piece: &'a [u8]) -> Option<Self> {
        if piece.is_empty() {
            return Some(Self::Closed);
        }
        let (&[kind, flags, _, _], rest) = piece.split_first_chunk()?;
        let (&inode, rest) = rest.split_first_chunk()?;
        let (inode, name) = (u64::from_le_bytes(inode), rest.strip_suffix(b"\0"));
        Some(match kind {
            1 => Self::File { names: rest, is_deleted: flags & 1 != 0, lacks_root: flags & 2 != 0 },
            2 => Self::Pipe(inode),
            3 => Self::Socket(Socket::parse(inode, rest)?),
            4 => Self::Anonymous(name?),
            5 => Self::Namespace(name?, inode),
            _ => return None,
        })
    }

    /// Appends what its link in `/proc/PID/fd` would read, but for a socket its ends. The text is hostile.
    pub(crate) fn write_name(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Closed => {}
            Self::File { names, is_deleted, lacks_root } => {
                out.extend_from_slice(if lacks_root { b"..." } else { b"" });
                for name in names.strip_suffix(b"\0").unwrap_or(names).rsplit(|&byte| byte == 0) {
                    out.push(b'/');
                    out.extend_from_slice(name);
                }
                out.extend_from_slice(if is_deleted { b" (deleted)" } else { b"" });
            }
            Self::Pipe(inode) => _ = write!(out, "pipe:[{inode}]"),
            Self::Socket(socket) => socket.write_name(out),
            Self::Anonymous(name) => {
                out.extend_from_slice(b"anon_inode:");
                out.extend_from_slice(name);
            }
            Self::Namespace(name, inode) => {
                out.extend_from_slice(name);
                let _ = write!(out, ":[{inode}]");
            }
        }
    }
}
