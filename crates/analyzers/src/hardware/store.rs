//! What the x86-64 instruction before a breakpoint's trap wrote.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use perfscope_core::attr::sample;
use perfscope_core::{Event, Privilege, Slot, Words};
use perfscope_symbols::Location;
use rustc_hash::FxHashMap;

use super::breakpoint::{REGISTERS, Store};
use crate::Context;
use crate::machine::KernelMemory;

/// Decoding starts at the head of the function, and gives up on one that is longer than this.
const LONGEST_FUNCTION: u64 = 1 << 20;

/// The move before each place that has trapped.
#[derive(Debug, Default)]
pub(super) struct Stores(FxHashMap<(Location, u64), Option<Instruction>>);

impl Stores {
    /// The trap comes after the instruction, and a move has left its registers as they were.
    pub(super) fn find(
        &mut self,
        slot: &Slot,
        event: &Event<'_>,
        kernel: Option<&mut KernelMemory>,
        cx: &mut Context<'_>,
    ) -> Option<Store> {
        const MAX_REMEMBERED: usize = 1 << 16;
        let attr = &slot.attr;
        if !attr.samples(sample::REGS_INTR)
            || attr.sample_regs_intr != REGISTERS
            || cx.origin().arch != "x86_64"
        {
            return None;
        }
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        let location = match event.privilege {
            Privilege::Kernel => cx.symbolizer().locate_kernel(event.ip),
            _ => cx.symbolizer().locate(event.pid, event.ip),
        };
        let known = self.0.entry((location, event.ip));
        let instruction = (*known.or_insert_with(|| move_before(location, event.ip, kernel, cx)))?;
        let registers = event.details().interrupt_registers;
        let address =
            instruction.virtual_address(0, 0, |register, _, _| value(register, registers))?;
        let len = match instruction.op1_kind() {
            OpKind::Register => place(instruction.op1_register())?.1,
            OpKind::Immediate8 => 1,
            OpKind::Immediate16 => 2,
            OpKind::Immediate32 => 4,
            _ => 8,
        };
        let data = match instruction.op1_kind() {
            OpKind::Register => value(instruction.op1_register(), registers)?,
            _ => instruction.try_immediate(1).ok()? & u64::MAX >> (64 - 8 * len),
        };
        // After a call or a repeated move the trap is elsewhere, and what lies before it did not cause it.
        let is_watched = address.wrapping_sub(attr.config1) < attr.config2
            || attr.config1.wrapping_sub(address) < len;
        is_watched.then_some(Store { address, len, data })
    }
}

fn move_before(
    location: Location,
    ip: u64,
    kernel: Option<&mut KernelMemory>,
    cx: &mut Context<'_>,
) -> Option<Instruction> {
    let frames = cx.symbolizer().resolve(location.caller());
    frames.function().name()?;
    let len = frames.function().offset().checked_add(1).filter(|&len| len <= LONGEST_FUNCTION)?;
    let (start, mut code) = (ip.checked_sub(len)?, vec![0; len as usize]);
    if location.is_kernel() {
        kernel?.read(start, &mut code).ok()?;
    } else {
        let binary = cx.symbolizer().binary(location).filter(|binary| binary.is_64_bit())?;
        let end = usize::try_from(location.offset()).ok()?;
        let from = end.checked_sub(code.len())?;
        code.copy_from_slice(binary.bytes().get(from..end)?);
    }
    let last = Decoder::with_ip(64, &code, start, DecoderOptions::NONE).into_iter().last()?;
    let is_store = last.op0_kind() == OpKind::Memory
        && matches!(last.mnemonic(), Mnemonic::Mov | Mnemonic::Movnti);
    (is_store && last.next_ip() == ip).then_some(last)
}

/// A general register's number in the encoding, its bytes, and the bit that it starts at.
fn place(register: Register) -> Option<(usize, u64, u32)> {
    let from = |first: Register, count: usize| {
        (register as usize).checked_sub(first as usize).filter(|&number| number < count)
    };
    let byte = from(Register::AL, 4).map(|number| (number, 1, 0));
    byte.or(from(Register::AH, 4).map(|number| (number, 1, 8)))
        .or(from(Register::SPL, 12).map(|number| (number + 4, 1, 0)))
        .or(from(Register::AX, 16).map(|number| (number, 2, 0)))
        .or(from(Register::EAX, 16).map(|number| (number, 4, 0)))
        .or(from(Register::RAX, 16).map(|number| (number, 8, 0)))
}

fn value(register: Register, sampled: Words<'_>) -> Option<u64> {
    /// A sample orders the first eight ax, bx, cx, dx, si, di, bp, sp.
    const SAMPLED_AT: [usize; 8] = [0, 2, 3, 1, 7, 6, 4, 5];
    if matches!(register, Register::CS | Register::DS | Register::ES | Register::SS) {
        return Some(0);
    }
    let (number, len, shift) = place(register)?;
    let whole = sampled.get(SAMPLED_AT.get(number).copied().unwrap_or(number))?;
    Some(whole >> shift & u64::MAX >> (64 - 8 * len))
}
