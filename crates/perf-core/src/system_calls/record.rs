//! The payload that `call_pieces.h` writes. Recordings hold it, so its numbers stay.

const VERSION: u8 = 1;
const HEAD_BYTES: usize = 96;

/// The table that a call's number is from.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Abi {
    /// The machine's own.
    #[default]
    Native,
    /// That of its 32-bit programs.
    Narrow,
    /// The first argument of a 32-bit program's `socketcall`. The arguments are those that it pointed at.
    Socketcall,
}

/// How much of a call a record tells of.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Stage {
    /// Its entry alone.
    Entered = 1,
    /// The entry of an exec by a command that is yet to start. Only one that succeeds gets a second record.
    Tried,
    /// All of it.
    Returned,
    /// The exit of a call whose entry had its own record, with the same thread and start.
    ReturnedApart,
    /// The exit of a call that began before its thread was watched.
    BegunEarlier,
    /// A call that seccomp answered, which has no start.
    Refused,
    /// A call that ends its thread.
    NeverReturned,
    /// No call. It follows an [`UnderWay`](crate::UnderWay) whose call the records tell of anyway.
    MovedOn,
    /// No call. The thread takes the signal `number`. The arguments are its `si_code`, the sender's pid and uid or else the
    /// fault's address, a child's status, and the handler.
    Signalled,
    /// No call. The thread ends, as the signal `number` has killed its process.
    Killed,
}

/// One system call, or half of one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CallRecord<'a> {
    /// How much of the call it tells of.
    pub stage: Stage,
    /// Whose number `number` is.
    pub abi: Abi,
    /// The call.
    pub number: i32,
    /// For `restart_syscall`, the number of the call that it carries on, if that is known.
    pub resumed: Option<i32>,
    /// The thread's id at the entry, which an exec can change. Outside the reader's pid namespace its top bit is set.
    pub thread: u32,
    /// The thread's process.
    pub pid: u32,
    /// The CPU of the entry.
    pub cpu: u32,
    /// When the call began, if its stage has that.
    pub start_ns: u64,
    /// When it returned, if its stage has that.
    pub end_ns: u64,
    /// The six registers.
    pub arguments: [u64; 6],
    /// What it returned, if its stage has that.
    pub result: i64,
    /// Whether it was broken off because its thread was being killed.
    pub is_killed: bool,
    /// What was copied.
    pub pieces: Pieces<'a>,
}

impl<'a> CallRecord<'a> {
    /// `None` if the payload is damaged, or of a later release.
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        const ABIS: [Abi; 3] = [Abi::Native, Abi::Narrow, Abi::Socketcall];
        const STAGES: [Stage; 10] = [
            Stage::Entered,
            Stage::Tried,
            Stage::Returned,
            Stage::ReturnedApart,
            Stage::BegunEarlier,
            Stage::Refused,
            Stage::NeverReturned,
            Stage::MovedOn,
            Stage::Signalled,
            Stage::Killed,
        ];
        let (head, rest) = payload.split_first_chunk::<HEAD_BYTES>()?;
        let word = |index: usize| u64::from_le_bytes(head.as_chunks().0[index]);
        let (size, resumed) = ((word(0) >> 32) as u16, (word(0) >> 48) as u16);
        (head[0] == VERSION).then_some(())?;
        Some(Self {
            abi: *ABIS.get(usize::from(head[1]))?,
            stage: *STAGES.get(usize::from(head[2]).checked_sub(1)?)?,
            is_killed: head[3] != 0,
            resumed: resumed.checked_sub(1).map(i32::from),
            number: word(1) as i32,
            thread: (word(1) >> 32) as u32,
            cpu: word(2) as u32,
            pid: (word(2) >> 32) as u32,
            start_ns: word(3),
            end_ns: word(4),
            arguments: std::array::from_fn(|index| word(5 + index)),
            result: word(11) as i64,
            pieces: Pieces(rest.get(..size.into())?),
        })
    }

    /// The length of the payload that it came from, without padding.
    #[cfg(feature = "bpf")]
    pub(crate) fn size(&self) -> usize {
        HEAD_BYTES + self.pieces.0.len()
    }

    /// The payload of a [`Stage::MovedOn`].
    #[cfg(feature = "bpf")]
    pub(crate) fn moved_on(thread: u32) -> [u8; HEAD_BYTES] {
        let mut payload = [0; HEAD_BYTES];
        (payload[0], payload[2]) = (VERSION, Stage::MovedOn as u8);
        payload[12..16].copy_from_slice(&thread.to_le_bytes());
        payload
    }
}

/// What one [`Step`](super::Step) has copied. A step that could read nothing leaves no piece.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The argument that it belongs to, or [`RESULT`](super::RESULT).
    pub value: u8,
    /// Whether it is what the call left, and not what it was given.
    pub is_of_exit: bool,
    /// Whether there was more.
    pub is_cut: bool,
    /// The copy.
    pub bytes: &'a [u8],
}

/// A record's pieces. Of two for the same value and moment, the later is the better.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pieces<'a>(&'a [u8]);

impl<'a> Pieces<'a> {
    /// Those that [`as_bytes`](Self::as_bytes) gave.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// All of them, to be kept.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.0
    }

    /// Each in turn, up to any damage.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Piece<'a>> + use<'a> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let (&[value, flags, low, high], tail) = rest.split_first_chunk()?;
            let bytes;
            (bytes, rest) = tail.split_at_checked(u16::from_le_bytes([low, high]).into())?;
            Some(Piece { value, is_of_exit: flags & 1 != 0, is_cut: flags & 2 != 0, bytes })
        })
    }
}
