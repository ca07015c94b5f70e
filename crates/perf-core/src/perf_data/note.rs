//! What perf's format has no place for.
//!
//! perf refuses a record type that it does not know, but never looks inside a `FINISHED_ROUND`. A note is
//! one of those with a body: [`MAGIC`], a 16-bit version and kind, a 32-bit length, and the content.
//! A reader steps over kinds that it does not know; the version changes only if that would be wrong.

use super::fields::{Fields, Put};
use super::user_kind;
use crate::{Error, Language, LanguageFrame, Loss, Notice, Result, UnderWay};

const MAGIC: &[u8; 8] = b"perfscop";
const VERSION: u16 = 1;
/// The most of a feature or a text that one note takes.
pub(super) const MAX_PIECE: usize = 60_000;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Note<'a> {
    /// The next piece of a feature section. They come first, so that a file that was cut still has them.
    Feature {
        id: u32,
        piece: &'a [u8],
    },
    /// The features are complete.
    Described,
    /// The source saw everything from this time on, if it knew.
    Start(Option<u64>),
    /// Everything before this time has been written.
    Until(u64),
    /// The recording is whole, and covers the time up to this.
    End(u64),
    Lost(Loss),
    Membership {
        time_ns: u64,
        tid: u32,
        member: bool,
    },
    Snapshot {
        index: u32,
        time_ns: u64,
        key: Vec<u64>,
        values: Vec<u64>,
    },
    Notice(Notice),
    UnderWay(u64, UnderWay<'a>),
    LanguageFrame(u64, LanguageFrame<'a>),
    /// That of the sample or the blocked thread that follows.
    MixedStack(Fields<'a>),
    /// That of the file of the next mapping.
    Digest(u64),
    Unknown,
}

impl<'a> Note<'a> {
    /// The note in the body of a `FINISHED_ROUND`, if there is one.
    pub(super) fn read(mut body: Fields<'a>) -> Result<Option<Self>> {
        if body.bytes(MAGIC.len()) != Some(MAGIC) {
            return Ok(None);
        }
        if let Some(version) = body.u16().filter(|&version| version > VERSION) {
            return Err(Error::input(format!(
                "it is of version {version} of perfscope's format, and this program reads up to {VERSION}; upgrade perfscope"
            )));
        }
        Self::read_content(body).map(Some).ok_or_else(|| Error::input("a note is too short"))
    }

    /// Appends the whole record. `None` if it is too large for one.
    pub(super) fn write(&self, out: &mut Vec<u8>) -> Option<()> {
        let mut content = Vec::new();
        let (kind, content) = match self {
            Self::Feature { id, piece } => (1, content.u32(*id).bytes(piece)),
            Self::Described => (2, &mut content),
            Self::Start(time_ns) => (3, content.words(*time_ns)),
            Self::Until(time_ns) => (4, content.u64(*time_ns)),
            Self::End(time_ns) => (5, content.u64(*time_ns)),
            Self::Lost(loss) => {
                content.words([loss.start_ns, loss.end_ns]).u32(loss.cpu).u64(loss.count);
                (6, content.u32(loss.side_band.into()))
            }
            Self::Membership { time_ns, tid, member } => {
                (7, content.u64(*time_ns).u32(*tid).u32((*member).into()))
            }
            Self::Snapshot { index, time_ns, key, values } => {
                content.u32(*index).u64(*time_ns).u32(key.len() as u32);
                (8, content.words(key.iter().chain(values).copied()))
            }
            Self::Notice(notice) => (10, content.bytes(&notice.to_bytes(MAX_PIECE))),
            Self::UnderWay(time_ns, thread) => {
                let (number, arguments) = thread.call.unwrap_or((-1, [0; 6]));
                content.u64(*time_ns).u32(thread.pid).u32(thread.tid);
                content.u32(u32::from(thread.state) | (thread.lock_owner.unwrap_or(0) << 8));
                content.u32(thread.cpu).u64(number as u64).words(arguments);
                content.words([thread.stack_pointer, thread.program_counter]);
                content.u32(thread.kernel_frames.len() as u32).bytes(thread.kernel_frames);
                (16, content.bytes(thread.user_stack))
            }
            Self::LanguageFrame(time_ns, LanguageFrame { number, language, name, file, line }) => {
                content.u64(*time_ns).u32(*number).u32(*language as u32).u32(*line);
                (20, content.u32(name.len() as u32).bytes(name).bytes(file))
            }
            Self::MixedStack(words) => (21, content.bytes(words.rest)),
            Self::Digest(digest) => (24, content.u64(*digest)),
            Self::Unknown => return Some(()),
        };
        out.record(user_kind::FINISHED_ROUND, 0, |out| {
            out.bytes(MAGIC).u16(VERSION).u16(kind).u32(content.len() as u32).bytes(content)
        })
    }

    fn read_content(mut body: Fields<'a>) -> Option<Self> {
        let (kind, len) = (body.u16()?, body.u32()?);
        let mut content = body.part(len)?;
        Some(match kind {
            1 => Self::Feature { id: content.u32()?, piece: content.rest },
            2 => Self::Described,
            3 => Self::Start(content.u64()),
            4 => Self::Until(content.u64()?),
            5 => Self::End(content.u64()?),
            6 => {
                let loss =
                    Loss::new(content.u64()?, content.u64()?, content.u32()?, content.u64()?);
                Self::Lost(Loss { side_band: content.u32()? != 0, ..loss })
            }
            7 => Self::Membership {
                time_ns: content.u64()?,
                tid: content.u32()?,
                member: content.u32()? != 0,
            },
            8 => {
                let (index, time_ns, key_len) = (content.u32()?, content.u64()?, content.u32()?);
                let key = content.part(8 * u64::from(key_len))?.words();
                Self::Snapshot { index, time_ns, key, values: content.words() }
            }
            9 => Self::Notice(Notice::new("other", String::from_utf8_lossy(content.rest))),
            10 => Self::Notice(Notice::from_bytes(content.rest)?),
            16 => Self::UnderWay(content.u64()?, read_under_way(content)?),
            20 => {
                let (time_ns, number) = (content.u64()?, content.u32()?);
                let (language, line) = (Language::from_number(content.u32()?), content.u32()?);
                let name = content.u32().and_then(|len| content.bytes(len))?;
                Self::LanguageFrame(
                    time_ns,
                    LanguageFrame::new(number, language, name, content.rest, line),
                )
            }
            21 => Self::MixedStack(content),
            24 => Self::Digest(content.u64()?),
            _ => Self::Unknown,
        })
    }
}

fn read_under_way(mut content: Fields<'_>) -> Option<UnderWay<'_>> {
    let (pid, tid, state, cpu) = (content.u32()?, content.u32()?, content.u32()?, content.u32()?);
    let words = content.part(9 * 8)?.words();
    let [number, arguments @ .., stack_pointer, program_counter]: [u64; 9] =
        words.try_into().ok()?;
    let call = (number as i64 >= 0).then_some((number as i64, arguments));
    let len = content.u32()?;
    let lock_owner = Some(state >> 8).filter(|&tid| tid != 0);
    let (state, kernel_frames, user_stack) = (state as u8, content.bytes(len)?, content.rest);
    Some(UnderWay {
        pid,
        tid,
        state,
        cpu,
        call,
        stack_pointer,
        program_counter,
        kernel_frames,
        user_stack,
        lock_owner,
        ..UnderWay::default()
    })
}
