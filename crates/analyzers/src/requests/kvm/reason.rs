//! Why a virtual CPU left its guest, on VMX, SVM and arm64.

use std::sync::Arc;

use perfscope_core::{Error, ErrorKind, Event, Result, Slot};
use perfscope_tracefs::{EventFormat, Expression, IntField};
use rustc_hash::FxHashMap;

use crate::Context;
use crate::engine::compile;

const VMX: i64 = 1;
/// The basic reason is the low half of VMX's word, and the top bit marks an entry that failed.
const VMX_BASIC: i64 = 0xffff;
const VMX_FAILED_ENTRY: i64 = 1 << 31;
/// arm64's kinds of exception. Only a trap has a class.
const ARM_EXCEPTIONS: [&str; 4] = ["IRQ", "SERROR", "TRAP", "IL"];
const ARM_TRAP: i64 = 2;
/// The exits in which a guest gives up its CPU, and that last for as long as it has nothing to do.
const IDLE: [&str; 4] = ["HLT", "hlt", "idle-halt", "WFx"];
/// Real processors have some 200 reasons; only a damaged recording has more.
const MAX_REASONS: usize = 1024;

#[derive(Clone, Copy, Debug)]
enum Fields {
    X86 { isa: IntField, reason: IntField },
    Arm { exception: IntField, class: IntField },
}

#[derive(Debug)]
pub(super) struct Reason {
    pub(super) name: String,
    pub(super) is_idle: bool,
}

/// Numbers the reasons as they are met.
#[derive(Debug)]
pub(super) struct Reasons {
    pub(super) format: Arc<EventFormat>,
    fields: Fields,
    /// Names the codes that the event's own `print fmt` does not.
    built_in: Expression,
    numbers: FxHashMap<(i64, i64), u16>,
    known: Vec<Reason>,
}

impl Reasons {
    pub(super) fn new(slot: &Slot) -> Result<Self> {
        let format = Arc::clone(slot.require_format()?);
        let both = |a, b| format.int_field(a).ok().zip(format.int_field(b).ok());
        let (fields, source) = if let Some((isa, reason)) = both("isa", "exit_reason") {
            (Fields::X86 { isa, reason }, "exit_reason_str(isa, exit_reason)")
        } else if let Some((exception, class)) = both("ret", "esr_ec") {
            (Fields::Arm { exception, class }, "exit_reason_str(3, esr_ec)")
        } else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "kvm:kvm_exit has neither x86's fields (isa, exit_reason) nor arm64's (ret, esr_ec); \
                 `perfscope multi-trace -e kvm:kvm_exit -e kvm:kvm_entry` times exits without their reasons",
            ));
        };
        let built_in = compile("the reason", source, slot)?;
        Ok(Self { format, fields, built_in, numbers: FxHashMap::default(), known: Vec::new() })
    }

    pub(super) fn get(&self, number: u16) -> &Reason {
        &self.known[usize::from(number)]
    }

    #[inline]
    pub(super) fn number(&mut self, event: &Event<'_>, cx: &mut Context<'_>) -> u16 {
        let code = match self.fields {
            Fields::X86 { isa, reason } => {
                let isa = isa.read(event.payload);
                let mask = if isa == VMX { VMX_BASIC | VMX_FAILED_ENTRY } else { -1 };
                (isa, reason.read(event.payload) & mask)
            }
            Fields::Arm { exception, class } => match exception.read(event.payload) {
                ARM_TRAP => (ARM_TRAP, class.read(event.payload)),
                other => (other, 0),
            },
        };
        self.numbers.get(&code).copied().unwrap_or_else(|| self.add(code, event, cx))
    }

    #[cold]
    fn add(&mut self, code: (i64, i64), event: &Event<'_>, cx: &mut Context<'_>) -> u16 {
        let has_room = self.numbers.len() < MAX_REASONS;
        let name = if has_room { self.name(code, event, cx) } else { "[other]".into() };
        let number = self.known.iter().position(|known| known.name == name).unwrap_or_else(|| {
            self.known.push(Reason { is_idle: IDLE.contains(&&*name), name });
            self.known.len() - 1
        }) as u16;
        self.numbers.extend(has_room.then_some((code, number)));
        number
    }

    fn name(&self, (kind, code): (i64, i64), event: &Event<'_>, cx: &mut Context<'_>) -> String {
        let listed = |field, given: &[(&str, i64)], code| {
            let mut table = self.format.symbolic_table_when(field, given).into_iter();
            table.find_map(|(value, name)| (value == code).then_some(name))
        };
        let built_in = || {
            let mut text = Vec::new();
            cx.eval_text(&self.built_in, event, &mut text);
            String::from_utf8_lossy(&text).into_owned()
        };
        match self.fields {
            Fields::X86 { .. } => {
                let basic = if kind == VMX { code & VMX_BASIC } else { code };
                let name = listed("exit_reason", &[("isa", kind)], basic).unwrap_or_else(built_in);
                if basic == code { name } else { name + " FAILED_VMENTRY" }
            }
            Fields::Arm { .. } if kind == ARM_TRAP => {
                listed("esr_ec", &[], code).unwrap_or_else(built_in)
            }
            Fields::Arm { .. } => listed("ret", &[], kind)
                .or_else(|| Some((*ARM_EXCEPTIONS.get(usize::try_from(kind).ok()?)?).to_owned()))
                .unwrap_or_else(|| format!("exception {kind:#x}")),
        }
    }
}
