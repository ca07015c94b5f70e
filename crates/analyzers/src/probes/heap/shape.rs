//! What the three numbers of the event `malloc:call` mean. Recordings hold these values.

/// `first` is the size.
pub(super) const SIZE: u64 = 0;
/// The size is `first * second`.
pub(super) const COUNT_AND_SIZE: u64 = 1;
/// `first` is the old block, and `second` the size.
pub(super) const RESIZE: u64 = 2;
/// `second` is the size.
pub(super) const ALIGNED: u64 = 3;
/// `first` is where the block's address will be stored, and `third` the size.
pub(super) const STORED: u64 = 4;
/// No call: `second` is about to be stored at `first`.
pub(super) const STORE: u64 = 5;
/// `first` is the old block, and the size is `second * third`.
pub(super) const RESIZE_ARRAY: u64 = 6;
/// The block `first` stays where it is. It has the size `second` if the result is no less.
pub(super) const IN_PLACE: u64 = 7;
/// The block holds the string `first`, or its first `second` bytes.
pub(super) const COPY: u64 = 8;
/// No call: the string that is being copied has the length `first`.
pub(super) const LENGTH: u64 = 9;
/// No call: that string ends at `first`, or if that is 0, past its limit.
pub(super) const END: u64 = 10;
/// No call: the one under way may be jumping to code whose returns are not probed.
pub(super) const LEAVE: u64 = 11;
/// Blocks are freed wholesale, and their addresses are not told.
pub(super) const DISCARD: u64 = 12;

/// The bits that hold one of the above. The rest are flags.
pub(super) const KIND: u64 = 0x1f;
/// The old block is freed even if there is no new one.
pub(super) const FREES_ON_FAILURE: u64 = 0x20;
/// Its return may not be seen.
pub(super) const HAS_LEFT: u64 = 0x40;
/// It may end in an exception.
pub(super) const THROWS: u64 = 0x80;
