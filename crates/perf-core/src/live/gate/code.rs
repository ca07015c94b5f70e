//! The gate's programs, as eBPF instructions.
//!
//! They read no field of a kernel structure. So they need no type information, which older kernels lack and
//! which takes longer to read than a short run lasts.

use std::os::fd::RawFd;

/// The table's keys, beside the addresses of tasks: a tid as it is, a pid plus this, and one that stands for all.
pub(super) const PROCESS: i32 = 1 << 30;
pub(super) const EVERYONE: i32 = 1 << 29;

/// The result, the arguments of a call, the program's context, the current ids, and the frame pointer.
const R0: u8 = 0;
const R1: u8 = 1;
const R2: u8 = 2;
const R3: u8 = 3;
const R4: u8 = 4;
const R5: u8 = 5;
const CONTEXT: u8 = 6;
const IDS: u8 = 7;
const FRAME: u8 = 10;
/// Two words of the stack.
const KEY: i16 = -8;
const VALUE: i16 = -16;

#[derive(Clone, Copy)]
enum Op {
    Add = 0x07,
    SkipIfEqual = 0x15,
    LoadWide = 0x18,
    SkipUnlessEqual = 0x55,
    ShiftRight = 0x77,
    Load = 0x79,
    StoreNumber = 0x7a,
    Store = 0x7b,
    Call = 0x85,
    Exit = 0x95,
    SetHalf = 0xb4,
    Set = 0xb7,
    CopyHalf = 0xbc,
    Copy = 0xbf,
}

#[derive(Clone, Copy)]
enum Helper {
    Find = 1,
    Put = 2,
    Remove = 3,
    Jump = 12,
    CurrentIds = 14,
    WriteSample = 25,
    CurrentTask = 35,
    CurrentIdsInNamespace = 120,
}

/// What the programs are made for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting {
    pub(super) table: RawFd,
    /// The device and inode of our pid namespace, unless it is the first.
    pub(super) namespace: Option<(u64, u64)>,
}

#[derive(Default)]
struct Code(Vec<u64>);

impl Code {
    fn op(mut self, op: Op, to: u8, from: u8, offset: i16, number: i32) -> Self {
        let head = op as u64 | u64::from(to) << 8 | u64::from(from) << 12;
        self.0.push(head | u64::from(offset as u16) << 16 | u64::from(number as u32) << 32);
        self
    }

    fn then(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    fn set(self, to: u8, number: i32) -> Self {
        self.op(Op::Set, to, 0, 0, number)
    }

    fn copy(self, to: u8, from: u8) -> Self {
        self.op(Op::Copy, to, from, 0, 0)
    }

    fn wide(self, to: u8, kind: u8, number: u64) -> Self {
        self.op(Op::LoadWide, to, kind, 0, number as i32).then(Self(vec![number >> 32 << 32]))
    }

    fn map(self, to: u8, map: RawFd) -> Self {
        self.wide(to, 1, map as u64)
    }

    fn address(self, to: u8, slot: i16) -> Self {
        self.copy(to, FRAME).op(Op::Add, to, 0, 0, slot.into())
    }

    fn call(self, helper: Helper) -> Self {
        self.op(Op::Call, 0, 0, 0, helper as i32)
    }

    /// Calls a helper with the table, and with `R0` as the key.
    fn with_key(self, helper: Helper, table: RawFd) -> Self {
        self.op(Op::Store, FRAME, R0, KEY, 0).map(R1, table).address(R2, KEY).call(helper)
    }

    fn unless_zero(self, body: Self) -> Self {
        self.op(Op::SkipIfEqual, R0, 0, body.0.len() as i16, 0).then(body)
    }

    fn argument(self, position: i16) -> Self {
        self.op(Op::Load, R0, CONTEXT, 8 * position, 0)
    }

    fn exit(self, result: i32) -> Self {
        self.set(R0, result).op(Op::Exit, 0, 0, 0, 0)
    }
}

fn code() -> Code {
    Code::default()
}

/// For an event: jumps to the first program of the map `slot`, and keeps the sample if there is none.
pub(super) fn relay(slot: RawFd) -> Vec<u64> {
    code().map(R2, slot).set(R3, 0).call(Helper::Jump).exit(1).0
}

impl Setting {
    /// Runs `member` if the table has the current task by its address, its tid or its pid, and else `stranger`.
    fn branch(self, member: Code, stranger: Code) -> Vec<u64> {
        let ids = match self.namespace {
            None => code().call(Helper::CurrentIds).copy(IDS, R0),
            // A task of another namespace gets zeros.
            Some((device, inode)) => code()
                .wide(R1, 0, device)
                .wide(R2, 0, inode)
                .address(R3, KEY)
                .set(R4, 8)
                .call(Helper::CurrentIdsInNamespace)
                .op(Op::Load, IDS, FRAME, KEY, 0),
        };
        let pid = code().copy(R0, IDS).op(Op::ShiftRight, R0, 0, 0, 32);
        let keys = [
            code().call(Helper::CurrentTask),
            ids.op(Op::CopyHalf, R0, IDS, 0, 0),
            pid.op(Op::Add, R0, 0, 0, PROCESS),
            code().set(R0, EVERYONE),
        ];
        // It is built from the end, so that each test knows how far it has to skip.
        let tests = keys.into_iter().rev().fold(stranger, |rest, key| {
            let value = code().op(Op::Load, R0, R0, 0, 0);
            let skip = value.op(Op::SkipUnlessEqual, R0, 0, rest.0.len() as i16, 0);
            key.with_key(Helper::Find, self.table).unless_zero(skip).then(rest)
        });
        code().copy(CONTEXT, R1).then(tests).then(member).0
    }

    /// For an event: keeps the samples of members, or leaves them to the program in `slot` once there is one.
    pub(super) fn filter(self, slot: Option<RawFd>) -> Vec<u64> {
        let member = match slot {
            Some(slot) => code().copy(R1, CONTEXT).then(Code(relay(slot))),
            None => code().exit(1),
        };
        self.branch(member, code().exit(0))
    }

    /// For `sched_process_fork`: enters a member's child. If the table is full, everyone passes from then on.
    pub(super) fn on_fork(self) -> Vec<u64> {
        let open_to_all = code()
            .set(R0, EVERYONE)
            .with_key(Helper::Find, self.table)
            .unless_zero(code().op(Op::StoreNumber, R0, 0, 0, 1));
        let enter = code()
            .op(Op::StoreNumber, FRAME, 0, VALUE, 1)
            .address(R3, VALUE)
            .set(R4, 0)
            .argument(1)
            .with_key(Helper::Put, self.table);
        let forget = code().argument(1).with_key(Helper::Remove, self.table);
        self.branch(enter.unless_zero(open_to_all).exit(0), forget.exit(0))
    }

    /// For `sched_process_free`.
    pub(super) fn on_free(self) -> Vec<u64> {
        code().copy(CONTEXT, R1).argument(0).with_key(Helper::Remove, self.table).exit(0).0
    }

    /// For any tracepoint: if a member fires it, writes a sample with `word` through this CPU's entry of `alarms`.
    pub(super) fn alarm(self, alarms: RawFd, word: u8) -> Vec<u64> {
        const THIS_CPU: i32 = -1;
        let ring = code()
            .op(Op::StoreNumber, FRAME, 0, VALUE, word.into())
            .copy(R1, CONTEXT)
            .map(R2, alarms)
            .op(Op::SetHalf, R3, 0, 0, THIS_CPU)
            .address(R4, VALUE)
            .set(R5, 4)
            .call(Helper::WriteSample);
        self.branch(ring.exit(0), code().exit(0))
    }
}
