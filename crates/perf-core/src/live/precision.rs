//! How precisely the CPU can sample its cycles. Without precision, a sample lands some instructions late.

use std::fs;

use super::descriptor::{Descriptor, Place, Subject};
use super::plan::for_cpu;
use crate::attr::{flag, sample};
use crate::counters::Pmus;
use crate::{Attr, EventRequest};

/// Raises `attr`, which the kernel accepts at `place`, to the highest precision that every kind of core has.
pub(super) fn raise(attr: &mut Attr, request: &EventRequest, place: Place) {
    // Precise samples are not taken in guests, and a BPF program cannot always read their stacks.
    let needs_guests = request.exclude.host || !request.exclude.guest && runs_guests();
    // A language's walker sees the registers of the interrupt, and a copy of the stack would go with earlier ones.
    let copies_stack = attr.samples(sample::STACK_USER);
    if needs_guests
        || request.program.as_ref().is_some_and(|it| it.junction.is_none() || copies_stack)
    {
        return;
    }
    let pmus = Pmus::this_machine();
    let cpus: Vec<_> = place.cpu.into_iter().chain(pmus.first_cpu_of_each_kind()).collect();
    // The target's thread may have exited, and our own tells as much.
    let subject = match place.subject {
        Subject::Thread(_) => Subject::ThisThread,
        other => other,
    };
    let opens = |attr: &Attr| {
        cpus.iter().all(|&cpu| {
            let place = Place { subject, cpu: Some(cpu) };
            Descriptor::open(&for_cpu(attr, place.cpu), place, None).is_ok()
        })
    };
    let at = |precision: u64| {
        let mut raised = *attr;
        raised.flags |= precision << flag::PRECISE_IP.trailing_zeros();
        raised
    };
    *attr = (1..=3).rev().map(at).find(opens).unwrap_or(*attr);
}

/// Each virtual machine holds a reference to KVM's module.
fn runs_guests() -> bool {
    ["kvm_intel", "kvm_amd"].iter().any(|module| {
        let references = fs::read_to_string(format!("/sys/module/{module}/refcnt"));
        references.is_ok_and(|count| count.trim() != "0")
    })
}
