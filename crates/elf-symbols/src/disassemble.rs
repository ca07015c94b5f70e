//! A function's instructions, with their source lines.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

use crate::{Arch, Binary, Error, Frames, Function};

/// One machine instruction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instruction {
    /// Its virtual address.
    pub address: u64,
    /// Its encoding.
    pub bytes: Vec<u8>,
    /// Its assembly, in AT&T syntax on x86-64. A target that has a name is followed by `<name+0x10>`.
    pub text: String,
    /// Where it jumps or calls to, if that is fixed.
    pub target: Option<u64>,
    /// Its source line, and the inlined calls that it is in.
    pub frames: Frames,
}

/// An instruction's length, text and target.
type Decoded = (usize, String, Option<u64>);

impl Binary {
    /// Disassembles a function, by the file's instruction set and not this machine's.
    /// It needs the `disassemble` feature.
    pub fn disassemble(&mut self, function: &Function) -> Result<Vec<Instruction>, Error> {
        let refuse = |reason: &str| Error::Disassembly {
            path: self.path().to_owned(),
            function: function.name.clone(),
            reason: reason.to_owned(),
        };
        let code = self
            .elf
            .bytes_from(function.address)
            .and_then(|code| code.slice(0, function.size))
            .filter(|_| self.elf.has_code());
        let code = code.ok_or_else(|| {
            refuse("the file does not hold its code; a debug file alone is not enough")
        })?;
        let decoded = match self.arch() {
            Arch::X86_64 => decode_x86(&code, function.address),
            Arch::Aarch64 => decode_aarch64(&code, function.address),
            Arch::Other => return Err(refuse("only x86-64 and aarch64 are supported")),
        };
        let mut offset = 0;
        let describe = |(size, mut text, target): Decoded| {
            if let Some((target, callee)) =
                target.and_then(|target| Some((target, self.function_at(target)?)))
            {
                text += &match target - callee.address {
                    0 => format!(" <{}>", callee.name),
                    inside => format!(" <{}+{inside:#x}>", callee.name),
                };
            }
            let (address, bytes) = (
                function.address.wrapping_add(offset as u64),
                code[offset..offset + size].to_vec(),
            );
            offset += size;
            Instruction { address, bytes, text, target, frames: self.resolve(address) }
        };
        Ok(decoded.into_iter().map(describe).collect())
    }
}

fn decode_x86(code: &[u8], address: u64) -> Vec<Decoded> {
    let mut formatter = GasFormatter::new();
    let options = formatter.options_mut();
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_rip_relative_addresses(true);
    options.set_first_operand_char_index(7);
    let describe = |instruction: iced_x86::Instruction| {
        let mut text = String::new();
        formatter.format(&instruction, &mut text);
        (
            instruction.len(),
            text,
            Some(instruction.near_branch_target()).filter(|&target| target != 0),
        )
    };
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter().map(describe).collect()
}

fn decode_aarch64(code: &[u8], start: u64) -> Vec<Decoded> {
    let describe = |(index, word): (usize, &[u8; 4])| {
        let address = start.wrapping_add(index as u64 * 4);
        let Ok(instruction) = InstDecoder::default().decode(&mut U8Reader::new(word)) else {
            return (4, format!(".inst {:#010x}", u32::from_le_bytes(*word)), None);
        };
        let text = instruction.to_string();
        let distance = instruction.operands.iter().find_map(|operand| {
            if let Operand::PCOffset(distance) = operand { Some(*distance) } else { None }
        });
        let (Some(distance), Some((before, _))) = (distance, text.split_once('$')) else {
            return (4, text, None);
        };
        let target = if instruction.opcode == Opcode::ADRP { address & !0xfff } else { address }
            .wrapping_add_signed(distance);
        let is_branch = matches!(
            instruction.opcode,
            Opcode::B
                | Opcode::BL
                | Opcode::Bcc(_)
                | Opcode::CBZ
                | Opcode::CBNZ
                | Opcode::TBZ
                | Opcode::TBNZ
        );
        (4, format!("{before}{target:#x}"), is_branch.then_some(target))
    };
    code.as_chunks().0.iter().enumerate().map(describe).collect()
}
