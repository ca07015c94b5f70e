//! The frames of the wire format, which docs/forwarding.md specifies. Numbers are little-endian.
//!
//! A virtio port has no connections: a reader may join in mid-frame, and a writer may die there. So a frame
//! begins with a mark and carries a checksum, and the reader steps over whatever is not a frame.

pub(super) const MARK: &[u8; 4] = b"\xf5PSE";
pub(super) const VERSION: u8 = 1;
const HEADER_SIZE: usize = 16;
/// The largest body that a pusher may send. The formats of every tracepoint take about 3 MiB.
pub(super) const MAX_FRAME: usize = 16 << 20;
/// The largest body that a puller may send.
pub(super) const MAX_REQUEST: usize = 4096;

/// The part of a body that is still to be read.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    pub(super) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    pub(super) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A length, then that many bytes.
    pub(super) fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()?;
        let (head, rest) = self.0.split_at_checked(len as usize)?;
        self.0 = rest;
        Some(head)
    }

    /// Text that will be shown in messages, and so must not steer a terminal.
    pub(super) fn text(&mut self) -> Option<String> {
        Some(String::from_utf8_lossy(self.bytes()?).replace(char::is_control, " "))
    }
}

/// Appends what [`Fields`] reads.
pub(super) struct Put<'a>(pub(super) &'a mut Vec<u8>);

impl Put<'_> {
    pub(super) fn raw(self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub(super) fn u32(self, value: u32) -> Self {
        self.raw(&value.to_le_bytes())
    }

    pub(super) fn u64(self, value: u64) -> Self {
        self.raw(&value.to_le_bytes())
    }

    pub(super) fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        self.u32(bytes.as_ref().len() as u32).raw(bytes.as_ref())
    }
}

/// Where a batch stands in its run. Times are on the pusher's clock.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct BatchHead {
    /// The events of all earlier batches, lost ones included. A puller that has seen fewer knows what it missed.
    pub(super) counted_before: u64,
    pub(super) since_ns: u64,
    pub(super) until_ns: u64,
    pub(super) is_last: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Message<'a> {
    /// The puller begins a session. The answer repeats the nonce, and so differs from one to an earlier puller.
    Hello {
        nonce: u64,
        token: &'a [u8],
    },
    Welcome {
        nonce: u64,
        description: &'a [u8],
    },
    Refused {
        nonce: u64,
        reason: &'a [u8],
    },
    Ping {
        sent_ns: u64,
    },
    Pong {
        sent_ns: u64,
        answered_ns: u64,
    },
    /// The puller knows the clock, and wants batches.
    Subscribe,
    /// The puller's own run has begun.
    Ready,
    Batch(BatchHead, &'a [u8]),
    /// The puller has the last batch.
    Bye,
    /// What the pusher's source has to say of its events, as [`Notice::to_bytes`](crate::Notice::to_bytes) gives it.
    Notice(&'a [u8]),
    /// A sender has a recording. It is answered as a `Hello` is.
    Offer {
        nonce: u64,
        token: &'a [u8],
    },
    /// The next bytes of a transfer, in either direction.
    Piece(&'a [u8]),
}

impl<'a> Message<'a> {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut frame = vec![0; HEADER_SIZE];
        let put = Put(&mut frame);
        let (kind, _) = match *self {
            Self::Hello { nonce, token } => (1, put.u64(nonce).bytes(token)),
            Self::Welcome { nonce, description } => (2, put.u64(nonce).bytes(description)),
            Self::Refused { nonce, reason } => (3, put.u64(nonce).bytes(reason)),
            Self::Ping { sent_ns } => (4, put.u64(sent_ns)),
            Self::Pong { sent_ns, answered_ns } => (5, put.u64(sent_ns).u64(answered_ns)),
            Self::Subscribe => (6, put),
            Self::Ready => (7, put),
            Self::Batch(head, items) => {
                let put = put.u64(head.counted_before).u64(head.since_ns).u64(head.until_ns);
                (8, put.u32(head.is_last.into()).bytes(items))
            }
            Self::Bye => (9, put),
            Self::Notice(notice) => (10, put.bytes(notice)),
            Self::Offer { nonce, token } => (11, put.u64(nonce).bytes(token)),
            Self::Piece(bytes) => (12, put.bytes(bytes)),
        };
        let (header, body) = frame.split_at_mut(HEADER_SIZE);
        header[..4].copy_from_slice(MARK);
        (header[4], header[5]) = (VERSION, kind);
        header[8..12].copy_from_slice(&(body.len() as u32).to_le_bytes());
        header[12..].copy_from_slice(&checksum(body).to_le_bytes());
        frame
    }

    /// `None` for a body that is too short, and for a kind that a later release may add.
    fn decode(kind: u8, mut body: Fields<'a>) -> Option<Self> {
        Some(match kind {
            1 => Self::Hello { nonce: body.u64()?, token: body.bytes()? },
            2 => Self::Welcome { nonce: body.u64()?, description: body.bytes()? },
            3 => Self::Refused { nonce: body.u64()?, reason: body.bytes()? },
            4 => Self::Ping { sent_ns: body.u64()? },
            5 => Self::Pong { sent_ns: body.u64()?, answered_ns: body.u64()? },
            6 => Self::Subscribe,
            7 => Self::Ready,
            8 => {
                let (counted_before, since_ns, until_ns) = (body.u64()?, body.u64()?, body.u64()?);
                let is_last = body.u32()? & 1 != 0;
                Self::Batch(
                    BatchHead { counted_before, since_ns, until_ns, is_last },
                    body.bytes()?,
                )
            }
            9 => Self::Bye,
            10 => Self::Notice(body.bytes()?),
            11 => Self::Offer { nonce: body.u64()?, token: body.bytes()? },
            12 => Self::Piece(body.bytes()?),
            _ => return None,
        })
    }
}

/// FNV-1a over 32-bit words, the last one padded with zeros.
fn checksum(body: &[u8]) -> u32 {
    let (words, rest) = body.as_chunks::<4>();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let step =
        |sum: u32, word: &[u8; 4]| (sum ^ u32::from_le_bytes(*word)).wrapping_mul(16_777_619);
    step(words.iter().fold(2_166_136_261, step), &last)
}

/// The peer's first bytes are a frame of this other version.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct OtherVersion(pub(super) u8);

/// The first whole message, if there is one, and how many bytes are done with.
pub(super) fn next(
    bytes: &[u8],
    max_body: usize,
) -> Result<(Option<Message<'_>>, usize), OtherVersion> {
    let mut from = 0;
    while let Some(found) = memchr::memmem::find(&bytes[from..], MARK) {
        let start = from + found;
        let mut frame = Fields(&bytes[start + MARK.len()..]);
        let (Some([version, kind, ..]), Some(len), Some(sum)) =
            (frame.array::<4>(), frame.u32(), frame.u32())
        else {
            return Ok((None, start));
        };
        from = start + MARK.len();
        if version != VERSION && start == 0 {
            return Err(OtherVersion(version));
        }
        if version != VERSION || len as usize > max_body {
            continue;
        }
        let Some(body) = frame.0.get(..len as usize) else { return Ok((None, start)) };
        if sum == 0 || sum == checksum(body) {
            from = start + HEADER_SIZE + body.len();
            if let Some(message) = Message::decode(kind, Fields(body)) {
                return Ok((Some(message), from));
            }
        }
    }
    Ok((None, from.max(bytes.len().saturating_sub(MARK.len() - 1))))
}
