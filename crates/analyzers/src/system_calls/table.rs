//! What each call number of a machine means.

use std::sync::LazyLock;

use perfscope_core::system_calls::{Abi, CallPlan, Capture, Conduct, RESULT, Step};
use rustc_hash::FxHashMap;

use super::CallList;
use super::constants::Constants;
use super::kind::Kind;
use crate::engine::syscall_name;

/// The commands of `fcntl` that give a descriptor.
pub(super) const DUPLICATES: [u32; 2] = [0, 1030];
const ABIS: [Abi; 3] = [Abi::Native, Abi::Narrow, Abi::Socketcall];
/// By the first argument of `socketcall`.
const SOCKETCALLS: &str = "socket bind connect listen accept getsockname getpeername socketpair send recv sendto recvfrom \
                           shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg";
const UNKNOWN: [&str; 6] = ["arg1:hex", "arg2:hex", "arg3:hex", "arg4:hex", "arg5:hex", "arg6:hex"];

/// The words after each name of a call or of a class.
pub(super) static SIGNATURES: LazyLock<FxHashMap<&str, Vec<&str>>> = LazyLock::new(|| {
    let mut signatures = FxHashMap::default();
    for words in super::entries(include_str!("signatures.txt")) {
        signatures.extend(words[0].split(',').map(|name| (name, words[1..].to_vec())));
    }
    signatures
});

/// What a call does with the data of its descriptor.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Flow {
    Reads,
    Writes,
    /// From `in_fd` to `out_fd`.
    Copies,
    /// It moves none, but waits for the disk or the peer.
    Waits,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Gives {
    Number,
    Hex,
    Mode,
    Descriptor,
    /// It depends on the command.
    Fcntl,
}

#[derive(Debug)]
pub(super) struct Argument {
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    /// Its register.
    pub(super) place: u8,
    /// The field that has a descriptor's name.
    pub(super) name_field: String,
}

#[derive(Debug)]
pub(super) struct Signature {
    pub(super) name: Option<&'static str>,
    /// The name without what marks a wider variant, so `stat` for `stat64`.
    pub(super) stem: &'static str,
    pub(super) arguments: Vec<Argument>,
    pub(super) gives: Gives,
    pub(super) conduct: Conduct,
    pub(super) flow: Option<Flow>,
    pub(super) is_narrow: bool,
    pub(super) is_wanted: bool,
}

/// What decoding depends on.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum Family {
    X86,
    Arm,
    /// One whose flags have the usual numbers.
    Generic,
    #[default]
    Other,
}

impl Family {
    fn of(arch: &str) -> Self {
        match arch {
            _ if arch.contains("86") => Self::X86,
            _ if arch == "aarch64" || arch.starts_with("arm") => Self::Arm,
            "riscv64" | "loongarch64" => Self::Generic,
            _ => Self::Other,
        }
    }

    pub(super) fn open_flags(self) -> &'static str {
        if self == Self::Arm { "open/arm" } else { "open" }
    }
}

impl Signature {
    fn new(name: Option<&'static str>, arch: &str, is_narrow: bool, list: &CallList) -> Self {
        let (whole, family) = (name.unwrap_or_default(), Family::of(arch));
        let stems = ["", "_time64", "64", "32"].map(|end| whole.strip_suffix(end));
        let stem = stems.into_iter().flatten().find(|stem| SIGNATURES.contains_key(stem));
        let stem = stem.unwrap_or(whole);
        let variant = format!("{stem}/{}", if is_narrow { "32" } else { arch });
        let words = SIGNATURES.get(variant.as_str()).or_else(|| SIGNATURES.get(stem));
        let (mut arguments, mut gives, mut place) = (Vec::new(), Gives::Number, 0u8);
        for &word in words.map_or(&UNKNOWN[..], Vec::as_slice) {
            if let Some(result) = word.strip_prefix('=') {
                gives = match result {
                    "fd" => Gives::Descriptor,
                    "mode" => Gives::Mode,
                    "fcntl" => Gives::Fcntl,
                    _ => Gives::Hex,
                };
                continue;
            }
            let (name, kind) = argument(word, family);
            let is_pair = matches!(kind, Kind::Offset) && is_narrow;
            // 32-bit Arm begins a pair at an even register.
            place += u8::from(is_pair && family == Family::Arm) & place;
            let has_name = matches!(kind, Kind::Descriptor | Kind::Folder | Kind::Mapped);
            let name_field = if has_name { format!("{name}_name") } else { String::new() };
            arguments.push(Argument { name, kind, place, name_field });
            place += 1 + u8::from(is_pair || matches!(kind, Kind::Split));
        }
        let conduct = match stem {
            "exit" | "exit_group" => Conduct::NeverReturns,
            "execve" | "execveat" => Conduct::Executes,
            "clone" | "clone3" | "fork" | "vfork" => Conduct::Clones,
            "restart_syscall" => Conduct::Resumes,
            "socketcall" => Conduct::Multiplexes,
            _ => Conduct::Plain,
        };
        let flow = match stem {
            _ if is_listed("%read", stem) => Some(Flow::Reads),
            _ if is_listed("%write", stem) => Some(Flow::Writes),
            _ if is_listed("%copy", stem) => Some(Flow::Copies),
            "sync" | "msync" => None,
            "connect" | "accept" | "accept4" => Some(Flow::Waits),
            _ => is_listed("%sync", stem).then_some(Flow::Waits),
        };
        let mut made =
            Self { name, stem, arguments, gives, conduct, flow, is_narrow, is_wanted: false };
        made.is_wanted = list.has(&made);
        made
    }

    /// Whether it is in a class, which is named with its `%`.
    pub(super) fn is_in(&self, class: &str) -> bool {
        let mut kinds = self.arguments.iter().map(|argument| argument.kind);
        let is_of_descriptors = |kind| {
            matches!(
                kind,
                Kind::Descriptor | Kind::Folder | Kind::Mapped | Kind::Pair | Kind::Polls
            )
        };
        is_listed(class, self.stem)
            || match class {
                "%file" => kinds.any(|kind| matches!(kind, Kind::Path)),
                "%desc" => self.gives == Gives::Descriptor || kinds.any(is_of_descriptors),
                "%io" => self.flow.is_some(),
                _ => false,
            }
    }

    /// The size of its `timespec`.
    pub(super) fn time_bytes(&self) -> u16 {
        let is_wide =
            self.name.is_some_and(|name| name.ends_with("time64") || name == "epoll_pwait2");
        if self.is_narrow && !is_wide { 8 } else { 16 }
    }

    fn plan(&self, data_bytes: u16) -> CallPlan {
        let mut plan = CallPlan::new(self.conduct);
        for argument in &self.arguments {
            argument.kind.plan(argument.place, self.time_bytes(), data_bytes, &mut plan);
        }
        match self.gives {
            Gives::Descriptor => plan.at_exit(Step::descriptor(RESULT)),
            Gives::Fcntl => plan.at_exit(Step::descriptor(RESULT).only_for(&DUPLICATES)),
            _ => {}
        }
        plan
    }
}

fn is_listed(class: &str, stem: &str) -> bool {
    SIGNATURES.get(class).is_some_and(|calls| calls.contains(&stem))
}

fn argument(word: &'static str, family: Family) -> (&'static str, Kind) {
    if let Some(name) = word.strip_prefix('*') {
        return (name, Kind::Pointer);
    }
    let (name, kind) = word.split_once(':').unwrap_or((word, word));
    let kind = match Kind::parse(kind).unwrap_or(Kind::Int) {
        Kind::Named(_) | Kind::Protocol | Kind::SocketOption | Kind::FcntlArgument
            if family == Family::Other =>
        {
            Kind::Hex
        }
        Kind::Named(_) if kind == "open" => {
            Constants::find(family.open_flags()).map_or(Kind::Hex, Kind::Named)
        }
        kind => kind,
    };
    (name, kind)
}

/// The signature of each number of each ABI, and last that of all other numbers.
#[derive(Debug)]
pub(super) struct CallTable {
    pub(super) family: Family,
    signatures: Vec<Signature>,
}

impl CallTable {
    /// `arch` is as `uname -m` names it, or empty for this machine.
    pub(super) fn new(arch: &str, list: &CallList) -> Self {
        let arch = if arch.is_empty() { std::env::consts::ARCH } else { arch };
        let signature = |(abi, number): (Abi, u32)| {
            let name = match abi {
                Abi::Socketcall => (number as usize)
                    .checked_sub(1)
                    .and_then(|index| SOCKETCALLS.split(' ').nth(index)),
                _ => syscall_name(arch, abi == Abi::Narrow, number.into()),
            };
            Signature::new(name, arch, abi != Abi::Native, list)
        };
        let mut signatures: Vec<_> = numbers().map(signature).collect();
        signatures.push(Signature::new(None, arch, false, list));
        Self { family: Family::of(arch), signatures }
    }

    #[inline]
    pub(super) fn get(&self, abi: Abi, number: i64) -> &Signature {
        let each = Capture::NUMBERS as usize;
        let number = usize::try_from(number).ok().filter(|&number| number < each);
        &self.signatures[number.map_or(ABIS.len() * each, |number| abi as usize * each + number)]
    }

    /// What eBPF is to copy for the wanted calls, and for those that may stand for one.
    pub(super) fn capture(&self, data_bytes: u16) -> Capture {
        let mut capture = Capture::default();
        for ((abi, number), signature) in numbers().zip(&self.signatures) {
            if signature.is_wanted
                || matches!(signature.conduct, Conduct::Resumes | Conduct::Multiplexes)
            {
                capture.plans.push((abi, number, signature.plan(data_bytes)));
            }
        }
        capture.other_numbers = self.get(Abi::Native, -1).is_wanted;
        capture
    }
}

fn numbers() -> impl Iterator<Item = (Abi, u32)> {
    ABIS.into_iter().flat_map(|abi| (0..Capture::NUMBERS).map(move |number| (abi, number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_signature_is_of_a_call_and_has_known_kinds_that_fit_six_registers() {
        for (&name, words) in SIGNATURES.iter() {
            let is_class = name.starts_with('%');
            let calls = if is_class { words.clone() } else { name.split('/').take(1).collect() };
            calls.iter().for_each(|call| assert!(call.parse::<CallList>().is_ok(), "{call}"));
            let mut kinds = words.iter().filter_map(|word| Some(word.split_once(':')?.1));
            assert!(kinds.all(|kind| Kind::parse(kind).is_some()), "{name}");
        }
        for arch in ["x86_64", "aarch64"] {
            for signature in CallTable::new(arch, &CallList::default()).signatures {
                assert!(signature.arguments.iter().all(|it| it.place < 6), "{signature:?}");
            }
        }
    }
}
