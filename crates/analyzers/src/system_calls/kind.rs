//! What an argument can be, and what has to be copied to show it.

use perfscope_core::system_calls::{CallPlan, Count, RESULT, Step};

use super::constants::Constants;

const LONGEST_ADDRESS: u16 = 128;
/// Entries of a `poll` that are shown.
const MAX_POLLED: u16 = 32;
/// The commands of `futex` that have a timeout.
pub(super) const TIMED_FUTEXES: [u32; 5] = [0, 6, 9, 11, 13];

/// Whether the call reads what a pointer points at, or fills it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Way {
    In,
    Out,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Int,
    Unsigned,
    Long,
    Size,
    Hex,
    Pointer,
    /// 64 bits, which take two registers in a 32-bit call.
    Offset,
    /// The same, but it has two registers in every call.
    Split,
    Mode,
    /// A mode that counts only where the flags before it create a file.
    Creation,
    Named(&'static Constants),
    Descriptor,
    /// A descriptor, or `AT_FDCWD`.
    Folder,
    /// The descriptor of `mmap`, which means nothing for anonymous memory.
    Mapped,
    /// The last argument of `mremap`, which counts only with `MREMAP_FIXED`.
    Remapped,
    Path,
    Text,
    Strings,
    /// Text whose length is the result.
    Link,
    /// What is read or written. Its count follows.
    Data(Way),
    /// A `sockaddr`. Its length, or a pointer to that, follows.
    Address(Way),
    /// A pointer to a length.
    Length,
    Message(Way),
    Messages(Way),
    Time(Way),
    Signals(Way),
    Limit(Way),
    /// The two descriptors of a pipe.
    Pair,
    Polls,
    Stat,
    Statx,
    /// What `wait4` tells.
    Status,
    OpenHow,
    CloneArguments,
    /// An `epoll_event`.
    Watch,
    /// These four depend on an argument before them.
    Protocol,
    SocketOption,
    OptionValue(Way),
    FcntlArgument,
    /// The last four arguments of `futex`, each of which only some commands have.
    FutexValue,
    FutexTimeout,
    FutexOther,
    FutexLast,
}

impl Kind {
    pub(super) fn parse(word: &str) -> Option<Self> {
        let (stem, way) =
            word.strip_suffix("_out").map_or((word, Way::In), |stem| (stem, Way::Out));
        Some(match stem {
            "int" => Self::Int,
            "uint" => Self::Unsigned,
            "long" => Self::Long,
            "size" => Self::Size,
            "hex" => Self::Hex,
            "offset" => Self::Offset,
            "split" => Self::Split,
            "mode" => Self::Mode,
            "creation" => Self::Creation,
            "fd" => Self::Descriptor,
            "dirfd" => Self::Folder,
            "mapped" => Self::Mapped,
            "remapped" => Self::Remapped,
            "path" => Self::Path,
            "text" => Self::Text,
            "argv" => Self::Strings,
            "link" => Self::Link,
            "sent" => Self::Data(Way::In),
            "received" => Self::Data(Way::Out),
            "address" => Self::Address(way),
            "length" => Self::Length,
            "message" => Self::Message(way),
            "messages" => Self::Messages(way),
            "time" => Self::Time(way),
            "signals" => Self::Signals(way),
            "limit" => Self::Limit(way),
            "pair" => Self::Pair,
            "polls" => Self::Polls,
            "stat" => Self::Stat,
            "statx" => Self::Statx,
            "status" => Self::Status,
            "how" => Self::OpenHow,
            "clone" => Self::CloneArguments,
            "watch" => Self::Watch,
            "protocol" => Self::Protocol,
            "option" if way == Way::In => Self::SocketOption,
            "option" | "option_value" => Self::OptionValue(way),
            "fcntl_argument" => Self::FcntlArgument,
            "futex_value" => Self::FutexValue,
            "futex_timeout" => Self::FutexTimeout,
            "futex_other" => Self::FutexOther,
            "futex_last" => Self::FutexLast,
            _ => Self::Named(Constants::find(word)?),
        })
    }

    /// Adds the steps for an argument at `place`. `time_bytes` is the size of a `timespec`, and `data_bytes` how much is
    /// wanted of what is read and written.
    pub(super) fn plan(self, place: u8, time_bytes: u16, data_bytes: u16, plan: &mut CallPlan) {
        let (next, result) = (Count::In(place + 1), Count::In(RESULT));
        let array = |count, max_bytes| Step::array(place, count, 1, max_bytes);
        let bytes = |length| Step::bytes(place, length);
        let (way, step) = match self {
            Self::Descriptor | Self::Folder | Self::Mapped => (Way::In, Step::descriptor(place)),
            Self::Path | Self::Text => (Way::In, Step::string(place)),
            Self::Strings => (Way::In, Step::strings(place)),
            Self::Link => (Way::Out, array(result, Step::MAX_BYTES)),
            Self::Data(Way::In) if data_bytes > 0 => (Way::In, array(next, data_bytes)),
            Self::Data(Way::Out) if data_bytes > 0 => (Way::Out, array(result, data_bytes)),
            Self::Address(Way::In) => (Way::In, array(next, LONGEST_ADDRESS)),
            Self::Address(Way::Out) => (Way::Out, array(Count::Behind(place + 1), LONGEST_ADDRESS)),
            Self::Length => {
                plan.at_entry(bytes(4));
                (Way::Out, bytes(4))
            }
            Self::Message(way) | Self::Messages(way) => {
                if way == Way::Out {
                    // The room that the caller has for the address.
                    plan.at_entry(bytes(12));
                }
                if matches!(self, Self::Messages(_)) {
                    plan.at_exit(Step::message_bytes(place));
                }
                (way, Step::message_address(place))
            }
            Self::Time(way) => (way, bytes(time_bytes)),
            Self::FutexTimeout => (Way::In, bytes(time_bytes).only_for(&TIMED_FUTEXES)),
            Self::Signals(way) => (way, bytes(8)),
            Self::Limit(way) => (way, bytes(16)),
            Self::OptionValue(Way::In) => (Way::In, array(next, 4)),
            Self::OptionValue(Way::Out) => (Way::Out, array(Count::Behind(place + 1), 4)),
            Self::Pair => (Way::Out, bytes(8)),
            Self::Polls => {
                let step = Step::array(place, next, 8, 8 * MAX_POLLED);
                plan.at_entry(step);
                (Way::Out, step)
            }
            Self::Stat => (Way::Out, bytes(56)),
            Self::Statx => (Way::Out, bytes(48)),
            Self::Status => (Way::Out, bytes(4)),
            Self::OpenHow => (Way::In, bytes(24)),
            Self::CloneArguments => (Way::In, bytes(8)),
            Self::Watch => (Way::In, bytes(4)),
            _ => return,
        };
        match way {
            Way::In => plan.at_entry(step),
            Way::Out => plan.at_exit(step),
        }
    }
}
