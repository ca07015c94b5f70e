//! From the spots of a probe on user code to breakpoints that are safe, and that fire once for each call.

use perfscope_core::calls::{field, step};
use perfscope_core::{Error, ErrorKind, Notice, Result};

use super::image::Image;
use super::resolve::{MAX_PLACES, ResolvedProbe};
use super::returns::Returns;
use super::sites::{Site, Sites};
use super::spec::{Place, ProbeSpec};
use super::spots::Spot;

/// A function's returns and jumps are a few places, where its entry is one.
const MAX_RETURN_PLACES: usize = 4 * MAX_PLACES;
/// The most functions that a notice names.
const LISTED: usize = 5;

/// A location in the kernel's words, and its fields.
pub(super) type Placed = (String, Vec<String>);

/// The functions that a pattern matches and that cannot be probed. Any other probe fails for one.
struct LeftOut {
    is_pattern: bool,
    reasons: Vec<String>,
}

impl LeftOut {
    fn new(spec: &ProbeSpec, image: &mut Image) -> Self {
        let is_pattern =
            matches!(&spec.place, Place::Function { name, .. } if image.is_pattern(name));
        Self { is_pattern, reasons: Vec::new() }
    }

    /// Says whether the spot is kept.
    fn judge(&mut self, spot: &Spot, outcome: Result<()>) -> Result<bool> {
        match outcome {
            Err(why) if self.is_pattern => {
                self.reasons.push(format!("{} ({why})", perfscope_symbols::demangle(&spot.symbol)));
                Ok(false)
            }
            other => other.map(|()| true),
        }
    }

    fn notice(&self, kept: usize) -> Result<Option<Notice>> {
        let (count, list) = (self.reasons.len(), listing(&self.reasons));
        if kept == 0 {
            return Err(unsupported(format!("none of the functions can be probed: {list}")));
        }
        let text = format!("{count} functions cannot be probed, and are left out: {list}");
        Ok((count > 0).then(|| Notice::new("probe_functions_left_out", text)))
    }
}

fn listing(names: &[String]) -> String {
    let more = names.len().checked_sub(LISTED).filter(|&more| more > 0);
    names[..names.len().min(LISTED)].join(", ")
        + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
}

fn unsupported(why: impl ToString) -> Error {
    Error::new(ErrorKind::Unsupported, why.to_string())
}

impl ResolvedProbe {
    /// The places of a probe that is not on returns. `values` has the fields of each spot.
    pub(super) fn user_places(
        &mut self,
        spec: &ProbeSpec,
        image: &mut Image,
        spots: &[Spot],
        values: &[Vec<String>],
    ) -> Result<Vec<Placed>> {
        let (mut sites, mut left_out) = (Sites::default(), LeftOut::new(spec, image));
        let mut has_frames = spec.is_paired && image.machine.result().is_some();
        for (root, spot) in spots.iter().enumerate() {
            let added = add_site(&mut sites, spec, image, spot, root);
            left_out.judge(spot, added.map(|has_frame| has_frames &= has_frame))?;
        }
        self.notices.extend(left_out.notice(sites.0.len())?);
        has_frames |= sites.are_followed();
        let place = |((&(_, address), site), frame): ((&(usize, u64), &Site), Vec<String>)| {
            let frame = if has_frames { &frame[..] } else { &[] };
            Ok((image.user_location(address)?, [&values[site.root][..], frame].concat()))
        };
        sites.0.iter().zip(sites.arguments(image.machine, field::CALLER)).map(place).collect()
    }

    /// The places of a probe on the returns of `spots`.
    pub(super) fn return_places(
        &mut self,
        spec: &ProbeSpec,
        image: &mut Image,
        spots: &[Spot],
        values: &[Vec<String>],
    ) -> Result<Vec<Placed>> {
        let mut left_out = LeftOut::new(spec, image);
        let mut returns = Returns::among(spec.mapped.clone()).with_blind_jumps(left_out.is_pattern);
        let mut kept = Vec::new();
        for (spot, values) in spots.iter().zip(values) {
            let (Some(binary), Some(address)) = (&mut image.binary, spot.address) else { continue };
            let added = binary.check_instruction(address).map_err(unsupported).and_then(|()| {
                if !binary.is_function_start(address) {
                    return Err(Error::usage(
                        "that is not a function's start, so it has no return to probe",
                    ));
                }
                let about = |why: Error| match left_out.is_pattern {
                    true => why,
                    false => why.about("its returns cannot all be found"),
                };
                returns.add(binary.path(), address).map_err(about)
            });
            kept.extend(left_out.judge(spot, added)?.then_some(values));
        }
        self.notices.extend(left_out.notice(kept.len())?);
        if spec.is_lasting && returns.has_jumps() {
            return Err(unsupported(
                "it can end in a jump to another function, whose returns other tools would count for every caller; \
                 give a run the event uretprobe:FUNCTION@PATH, which follows the jump",
            ));
        }
        if returns.never_come() {
            let why = "it never returns";
            if spec.is_lasting {
                return Err(unsupported(why));
            }
            self.notices.push(Notice::new("probe_never_returns", why));
        }
        if let names @ [_, ..] = &returns.bystanders()[..] {
            let list = listing(names);
            let text = format!("a tail call leads to {list}, so every call there is slowed too");
            self.notices.push(Notice::new("probe_tail_calls", text));
        }
        let (places, paths) = returns.places()?;
        self.paths.extend(paths);
        if places.len() > MAX_RETURN_PLACES {
            return Err(Error::usage(format!(
                "those returns are in {} places, and a probe can have {MAX_RETURN_PLACES}; narrow it",
                places.len()
            )));
        }
        // A global is found by its distance from the breakpoint.
        let reads_global = |root: usize| kept[root].iter().any(|value| value.contains("@+"));
        if places.iter().any(|place| place.is_elsewhere && reads_global(place.root)) {
            return Err(unsupported(
                "it can return from another file, where this one's globals cannot be read",
            ));
        }
        let places = places.into_iter();
        Ok(places.map(|at| (at.location, [&kept[at.root][..], &at.arguments].concat())).collect())
    }
}

/// Adds the breakpoints of one spot, and says whether they can tell which call they are in.
fn add_site(
    sites: &mut Sites,
    spec: &ProbeSpec,
    image: &mut Image,
    spot: &Spot,
    root: usize,
) -> Result<bool> {
    let (Some(binary), Some(address)) = (&mut image.binary, spot.address) else { return Ok(false) };
    if spot.site.is_none() {
        binary.check_instruction(address).map_err(unsupported)?;
    }
    let is_call = spec.place.is_entry() && !spot.is_inlined();
    let mut like = Site { root, convention: spot.convention, ..Site::default() };
    if !is_call || spot.offset != 0 || !binary.is_function_start(address) {
        let breakpoint = binary.breakpoint_for(address).map_err(unsupported)?;
        // Its values needed it to move past the prologue.
        like.frame_address = is_call.then(|| binary.frame_address(breakpoint)).flatten();
        like.function = like.frame_address.map_or(0, |_| address - spot.offset);
        sites.add(0, breakpoint, &like, step::ENTER);
        return Ok(!is_call || like.frame_address.is_some());
    }
    let mut entry = binary.entry(address).map_err(unsupported)?;
    if matches!(spec.place, Place::Address(_)) && !spec.is_paired {
        entry.restarts.clear();
    }
    if spec.is_lasting && !entry.restarts.is_empty() {
        return Err(unsupported(format!(
            "a loop begins at its first instruction, so other tools would count each round as a call; \
             give a run the event uprobe:FUNCTION@PATH, or probe {address:#x} for the rounds"
        )));
    }
    like.function = address;
    like.step = if entry.restarts.is_empty() { 0 } else { step::TARGET };
    sites.add(0, entry.address, &like, step::ENTER);
    entry.restarts.iter().for_each(|jump| sites.add_jump(0, jump, &like, 0));
    Ok(true)
}
