//! pprof's `profile.proto`, gzipped. Comments name the fields behind the numbers.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};

use super::pictures::Pictures;
use super::protobuf::{Message, Numbering};
use crate::model::{FrameId, FrameKind, Profile, Unit};

pub(super) fn write(out: &mut impl Write, profile: &Profile, run: &Pictures) -> io::Result<()> {
    let comments: Vec<_> =
        run.notices.all().iter().map(|notice| format!("{notice} [{}]", notice.code())).collect();
    let mut message = Message::default();
    let mut strings = Numbering::<&[u8]>::default();
    strings.of(b"");
    let (kind, unit): (&[u8], &[u8]) = match profile.unit() {
        Unit::Samples => (b"samples", b"count"),
        Unit::Count => (b"events", b"count"),
        Unit::Nanoseconds => (b"time", b"nanoseconds"),
        Unit::Bytes => (b"space", b"bytes"),
    };
    let differential = profile.is_differential();
    for kind in differential.then_some(&b"before"[..]).into_iter().chain([kind]) {
        // sample_type: type, unit. pprof shows the last one by default.
        message.nested(1, |m| _ = m.number(1, strings.of(kind)).number(2, strings.of(unit)));
    }

    // A location is a real frame together with the functions inlined into it.
    let mut locations = Numbering::<&[FrameId]>::default();
    for stack in profile.stacks().iter().filter(|stack| stack.weight > 0 || stack.baseline > 0) {
        let (frames, task) = match stack.frames.split_last() {
            Some((&root, rest))
                if !rest.is_empty() && profile.resolve(root).kind == FrameKind::Task =>
            {
                (rest, Some(&profile.resolve(root).name))
            }
            _ => (&stack.frames[..], None),
        };
        let groups = frames.split_inclusive(|&id| profile.resolve(id).kind != FrameKind::Inlined);
        let values = differential.then_some(stack.baseline).into_iter().chain([stack.weight]);
        // sample: location_id, value, label (key, str)
        message.nested(2, |m| {
            m.packed(1, groups.map(|group| locations.of(group) + 1));
            m.packed(2, values.map(|value| value.min(i64::MAX as u64)));
            if let Some(task) = task {
                m.nested(3, |m| _ = m.number(1, strings.of(b"comm")).number(2, strings.of(task)));
            }
        });
    }

    let mut modules = Numbering::<&[u8]>::default();
    // The first mapping is to be the main program's.
    main_program(profile).into_iter().for_each(|module| _ = modules.of(module));
    let mut functions = Numbering::<(&[u8], &[u8])>::default();
    for (id, group) in (1u64..).zip(&locations.values) {
        let module = group.last().map_or(&[][..], |&real| &profile.resolve(real).module);
        // location: id, mapping_id, line (function_id, line)
        message.nested(4, |m| {
            m.number(1, id).number(2, modules.of(module) + 1);
            for frame in group.iter().map(|&frame| profile.resolve(frame)) {
                let function = functions.of((&frame.name, &frame.file)) + 1;
                m.nested(4, |m| _ = m.number(1, function).number(2, frame.line));
            }
        });
    }
    for (id, &module) in (1u64..).zip(&modules.values) {
        // mapping: id, filename, has_functions, which keeps pprof from looking for the binary
        message.nested(3, |m| _ = m.number(1, id).number(5, strings.of(module)).number(7, true));
    }
    for (id, &(name, file)) in (1u64..).zip(&functions.values) {
        // function: id, name, filename. With a system_name too, pprof would shorten the name.
        message.nested(5, |m| {
            _ = m.number(1, id).number(2, strings.of(name)).number(4, strings.of(file))
        });
    }
    for notice in &comments {
        // comment
        message.number(13, strings.of(notice.as_bytes()));
    }
    for string in &strings.values {
        message.text(6, string);
    }
    // time_nanos, duration_nanos
    message.number(9, run.start_unix_ns().unwrap_or(0)).number(10, run.duration_ns());

    let mut gzip = GzEncoder::new(out, Compression::fast());
    gzip.write_all(&message.0)?;
    gzip.finish().map(drop)
}

/// The outermost module of the heaviest stack that has one which is no library or kernel.
fn main_program(profile: &Profile) -> Option<&[u8]> {
    let is_program = |module: &&[u8]| {
        let name = module.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let is_library = name.ends_with(b".so") || memchr::memmem::find(name, b".so.").is_some();
        !(name.is_empty() || name.starts_with(b"[") || is_library)
    };
    let programs = profile.stacks().iter().filter_map(|stack| {
        let frames = stack.frames.iter().rev().map(|&frame| profile.resolve(frame));
        let own = frames.filter(|frame| matches!(frame.kind, FrameKind::User | FrameKind::Go));
        Some((stack.weight, own.map(|frame| &frame.module[..]).find(is_program)?))
    });
    programs.max().map(|(_, module)| module)
}
