//! pprof's `profile.proto`, gzipped. Comments name the fields behind the numbers.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};

use super::pictures::Pictures;
use super::protobuf::{Message, Numbering};
use crate::model::{FrameId, FrameKind, Profile, Unit};

const CPU_TIME: (&[u8], &[u8]) = (b"cpu", b"nanoseconds");
/// A profile spans processes, which map a file at different addresses. So each file gets a range of this size.
/// The main program keeps its own addresses, as `go tool pprof -disasm` can translate none.
const MAPPING_SIZE: u64 = 1 << 40;

/// A binary's path and build id.
type Module<'a> = (&'a [u8], &'a str);

/// What is known of the code in a binary.
#[derive(Clone, Copy, Default)]
struct Mapping {
    /// The lowest and highest file offset that was seen.
    offsets: Option<(u64, u64)>,
    /// The address of the file's first byte.
    base: u64,
    has_lines: bool,
    has_inlines: bool,
}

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
    let (differential, period_ns) = (profile.is_differential(), profile.period_ns());
    let step_ns = period_ns.filter(|_| profile.unit() == Unit::Samples);
    let mut types = vec![(kind, unit)];
    types.splice(..0, differential.then_some((&b"before"[..], unit)));
    types.extend(step_ns.map(|_| CPU_TIME));
    // sample_type, of which pprof shows the last by default, and period_type: type, unit
    let types = types.into_iter().map(|names| (1, names));
    for (field, (kind, unit)) in types.chain(period_ns.map(|_| (11, CPU_TIME))) {
        message.nested(field, |m| _ = m.number(1, strings.of(kind)).number(2, strings.of(unit)));
    }
    // period
    message.number(12, period_ns.unwrap_or(0));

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
        let values = values.chain(step_ns.map(|step_ns| stack.weight.saturating_mul(step_ns)));
        // sample: location_id, value, label (key, str)
        message.nested(2, |m| {
            m.packed(1, groups.map(|group| locations.of(group) + 1));
            m.packed(2, values.map(|value| value.min(i64::MAX as u64)));
            if let Some(task) = task {
                m.nested(3, |m| _ = m.number(1, strings.of(b"comm")).number(2, strings.of(task)));
            }
        });
    }

    let mut modules = Numbering::<Module<'_>>::default();
    // The first mapping is to be the main program's.
    main_program(profile).into_iter().for_each(|module| _ = modules.of(module));
    let mut mappings = Vec::<Mapping>::new();
    let mut functions = Numbering::<(&[u8], &[u8])>::default();
    for (id, group) in (1u64..).zip(&locations.values) {
        let Some(real) = group.last().map(|&real| profile.resolve(real)) else { continue };
        let number = modules.of((&real.module, &real.build_id));
        mappings.resize(modules.values.len(), Mapping::default());
        let (mapping, offset) =
            (&mut mappings[number as usize], real.file_offset.filter(|&at| at < MAPPING_SIZE));
        if let Some(at) = offset {
            if mapping.offsets.is_none() {
                let own =
                    real.address.filter(|_| number == 0).map(|address| address.wrapping_sub(at));
                mapping.base = own.unwrap_or((number + 1).wrapping_mul(MAPPING_SIZE));
            }
            mapping.offsets =
                Some(mapping.offsets.map_or((at, at), |(low, high)| (low.min(at), high.max(at))));
        }
        mapping.has_lines |= real.line > 0;
        mapping.has_inlines |= group.len() > 1;
        // location: id, mapping_id, address, line (function_id, line)
        message.nested(4, |m| {
            m.number(1, id)
                .number(2, number + 1)
                .number(3, offset.map_or(0, |at| mapping.base.wrapping_add(at)));
            for frame in group.iter().map(|&frame| profile.resolve(frame)) {
                let function = functions.of((&frame.name, &frame.file)) + 1;
                m.nested(4, |m| _ = m.number(1, function).number(2, frame.line));
            }
        });
    }
    for (id, (&(path, build_id), mapping)) in (1u64..).zip(modules.values.iter().zip(mappings)) {
        message.nested(3, |m| {
            // mapping: id, filename, build_id
            m.number(1, id).number(5, strings.of(path)).number(6, strings.of(build_id.as_bytes()));
            if let Some((low, high)) = mapping.offsets {
                // memory_start, memory_limit, file_offset, in whole pages
                let (low, high) = (low & !0xfff, (high | 0xfff) + 1);
                m.number(2, mapping.base.wrapping_add(low))
                    .number(3, mapping.base.wrapping_add(high))
                    .number(4, low);
            }
            // has_functions, which keeps pprof from naming them anew; has_filenames, has_line_numbers, has_inline_frames
            m.number(7, true)
                .number(8, mapping.has_lines)
                .number(9, mapping.has_lines)
                .number(10, mapping.has_inlines);
        });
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
fn main_program(profile: &Profile) -> Option<Module<'_>> {
    let is_program = |(module, _): &Module<'_>| {
        let name = module.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let is_library = name.ends_with(b".so") || memchr::memmem::find(name, b".so.").is_some();
        !(name.is_empty() || name.starts_with(b"[") || is_library)
    };
    let programs = profile.stacks().iter().filter_map(|stack| {
        let frames = stack.frames.iter().rev().map(|&frame| profile.resolve(frame));
        let own = frames.filter(|frame| matches!(frame.kind, FrameKind::User | FrameKind::Go));
        Some((
            stack.weight,
            own.map(|frame| (&frame.module[..], &frame.build_id[..])).find(is_program)?,
        ))
    });
    programs.max().map(|(_, module)| module)
}
