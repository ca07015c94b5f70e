//! The places of the three heap events. Closing an event takes the kernel a long while, so they are few.

use std::path::Path;

use perfscope_core::{Error, ErrorKind, Result};
use perfscope_symbols::Function;
use perfscope_tracefs::{Probe, ProbeKind};

use super::{CALL, FREE, RETURN};
use crate::probes::ResolvedProbe;
use crate::probes::image::Image;

/// What a call's three numbers mean. Recordings hold these values.
pub(super) mod shape {
    /// `first` is the size.
    pub(in super::super) const SIZE: u64 = 0;
    /// The size is `first * second`.
    pub(in super::super) const COUNT_AND_SIZE: u64 = 1;
    /// `first` is the old block, and `second` the size.
    pub(in super::super) const RESIZE: u64 = 2;
    /// `second` is the size.
    pub(in super::super) const ALIGNED: u64 = 3;
    /// `first` is where the block's address will be stored, and `third` the size.
    pub(in super::super) const STORED: u64 = 4;
    /// No call: `second` is about to be stored at `first`.
    pub(in super::super) const STORE: u64 = 5;
}

const ALLOCATORS: [(&str, u64); 8] = [
    ("malloc", shape::SIZE),
    ("valloc", shape::SIZE),
    ("pvalloc", shape::SIZE),
    ("calloc", shape::COUNT_AND_SIZE),
    ("realloc", shape::RESIZE),
    ("memalign", shape::ALIGNED),
    ("aligned_alloc", shape::ALIGNED),
    ("posix_memalign", shape::STORED),
];
/// An allocator that brings its own C++ `delete` need not pass through `free`.
const RELEASERS: [&str; 7] =
    ["free", "free_sized", "free_aligned_sized", "_ZdlPv", "_ZdlPvm", "_ZdaPv", "_ZdaPvm"];

/// The probe for one of [`Heap::requests`](super::Heap::requests). `None` for any other.
pub(in crate::probes) fn resolve(text: &str) -> Option<Result<ResolvedProbe>> {
    let (event, files) = text.split_once('@').filter(|(e, _)| [CALL, RETURN, FREE].contains(e))?;
    let mut resolved = ResolvedProbe::named(event.replace(':', "_"));
    let added =
        files.split('\0').try_for_each(|file| add_file(&mut resolved, event, Path::new(file)));
    Some(added.map(|()| resolved).map_err(|error| error.about("--malloc")))
}

fn add_file(resolved: &mut ResolvedProbe, event: &str, path: &Path) -> Result<()> {
    let mut image = Image::of_file(Some(path), true)?;
    let machine = image.machine;
    let word = format!("x{}", machine.word_bytes() * 8);
    let (Some(first), Some(second), Some(third)) =
        (machine.argument(0), machine.argument(1), machine.argument(2))
    else {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "this architecture's calling convention is not known",
        ));
    };
    let call = |number: usize, shape: u64, [first, second, third]: [&str; 3]| {
        format!(
            "function=\\{number}:u16 shape=\\{shape}:u8 first={first}:{word} second={second}:{word} third={third}:{word} sp=$stack:{word}"
        )
    };
    let names: Vec<_> = match event {
        FREE => RELEASERS.map(|name| (name, shape::SIZE)).into(),
        _ => ALLOCATORS.into(),
    };
    let (mut places, mut starts) = (Vec::new(), Vec::new());
    for (name, shape) in names {
        for function in image.functions_named(name) {
            if function.is_indirect {
                let message = format!(
                    "{name} in {} is chosen at run time, and cannot be probed",
                    path.display()
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            if starts.contains(&function.address) {
                continue;
            }
            // The same number in the call and the return, and in no other file.
            let number = resolved.paths.len() * 64 + starts.len();
            starts.push(function.address);
            places.push((
                function.address,
                match event {
                    FREE => format!("address={first}:{word}"),
                    RETURN => format!("function=\\{number}:u16 retval=$retval:{word}"),
                    _ => call(number, shape, [&first, &second, &third]),
                },
            ));
            if event == CALL && shape == shape::STORED {
                for (address, to, value) in stores(&mut image, &function) {
                    places.push((address, call(number, shape::STORE, [&to, &value, "\\0"])));
                }
            }
        }
    }
    for (address, arguments) in places {
        let spot = image.spot(address, None);
        let probe =
            Probe::new(ProbeKind::User, "", image.location(&spot)?).on_return(event == RETURN);
        resolved.places.push(arguments.split(' ').fold(probe, Probe::argument));
    }
    resolved.paths.extend(image.user_path);
    Ok(())
}

/// The instructions that store one register where another points, with both registers.
///
/// `posix_memalign` returns its block through a pointer, which no register holds by the time it returns.
#[cfg(feature = "disassemble")]
fn stores(image: &mut Image, function: &Function) -> Vec<(u64, String, String)> {
    use crate::probes::usdt::Operand;
    let machine = image.machine;
    let store = |instruction: perfscope_symbols::Instruction| {
        let (operation, operands) = instruction.text.split_once(' ')?;
        let (value, to) = operands.trim().split_once(',')?;
        let is_whole = value.starts_with(['x', '%']) && !value.starts_with("%e");
        match (operation, Operand::parse(value, machine)?, Operand::parse(to, machine)?) {
            ("mov" | "str", Operand::Register(value), Operand::Memory(to, 0)) if is_whole => {
                Some((instruction.address, machine.register(to)?, machine.register(value)?))
            }
            _ => None,
        }
    };
    let code = image.binary.as_mut().and_then(|binary| binary.disassemble(function).ok());
    code.into_iter().flatten().filter_map(store).collect()
}

#[cfg(not(feature = "disassemble"))]
fn stores(_: &mut Image, _: &Function) -> Vec<(u64, String, String)> {
    Vec::new()
}
