//! The stack frames whose function has jumped on, and whose return is still to come.

use rustc_hash::FxHashMap;

use super::{Call, step};

/// Past this many, the older half is given up. An exception leaves its frames behind.
const MAX_FRAMES: usize = 1 << 18;
/// A function's address in its file and in memory agree within a page.
const IN_PAGE: u64 = 0xfff;

/// The process, the goroutine and the place on the stack.
type Place = (u32, u64, i64);

/// A jump whose next step is yet to be seen.
#[derive(Clone, Copy, Debug)]
struct Flight {
    step: u16,
    from: u64,
    /// 0 if the probe could not read it.
    to: u64,
    /// Whether the function that jumped is owed a return.
    is_owed: bool,
}

impl Flight {
    fn has(&self, bit: u16) -> bool {
        self.step & bit != 0
    }

    /// Whether a step in `function` is where it landed, rather than a later call from the same place.
    fn lands_at(&self, step: u16, function: u64) -> bool {
        let is_there = match self.to {
            0 => function != self.from,
            to => to & IN_PAGE == function & IN_PAGE,
        };
        !self.has(step::UNCERTAIN) || step & (step::ARRIVE | step::UNANNOUNCED) != 0 && is_there
    }
}

#[derive(Clone, Debug, Default)]
struct Frame {
    caller: u64,
    time_ns: u64,
    /// The functions that jumped on, first to last, and how often each did.
    owed: Vec<(u64, u64)>,
    flight: Option<Flight>,
    is_midway: bool,
}

impl Frame {
    /// The calls that have returned unseen, or will, if the jump in flight led nowhere that is probed.
    fn unseen(&self) -> u64 {
        let flight = self.flight.filter(|flight| flight.has(step::UNCERTAIN));
        flight.map_or(0, |flight| self.owed_calls() + u64::from(flight.is_owed))
    }

    fn owed_calls(&self) -> u64 {
        self.owed.iter().map(|(_, count)| count).sum()
    }

    fn clear(&mut self) {
        self.owed.clear();
        (self.flight, self.is_midway) = (None, false);
    }

    fn land(&mut self, flight: Flight) {
        self.is_midway = flight.has(step::MIDWAY);
        if flight.is_owed {
            match self.owed.iter_mut().find(|(function, _)| *function == flight.from) {
                Some((_, count)) => *count += 1,
                None => self.owed.push((flight.from, 1)),
            }
        }
    }
}

/// The frames of one event.
#[derive(Debug, Default)]
pub(super) struct Frames {
    open: FxHashMap<Place, Frame>,
    /// Kept for their memory.
    spare: Vec<Frame>,
    /// The calls whose return could not be seen.
    pub(super) unseen: u64,
}

impl Frames {
    /// Takes one step, and gives `occurs` the function of each entry or return that it is, innermost first.
    pub(super) fn step(
        &mut self,
        call: Call,
        (step, to): (u16, u64),
        time_ns: u64,
        mut occurs: impl FnMut(u64),
    ) {
        let (place, has) = ((call.pid, call.goroutine, call.position), |bit| step & bit != 0);
        let mut frame = self.open.remove(&place).or_else(|| self.spare.pop()).unwrap_or_default();
        let stays = |flight: &Flight| {
            has(step::STAY) && flight.has(step::CONDITIONAL) && flight.from == call.function
        };
        frame.flight.take_if(|flight| stays(flight));
        // A frame that an exception or `longjmp` has left is found when its place is used again.
        let is_same_call = frame.caller == call.caller
            && has(step::TARGET)
            && frame
                .flight
                .map_or(!has(step::ARRIVE), |flight| flight.lands_at(step, call.function));
        if !is_same_call {
            self.unseen += frame.unseen();
            frame.clear();
        }
        let has_landed = frame.flight.take().map(|flight| frame.land(flight)).is_some();
        let is_own = has(step::OWN) && !frame.is_midway;
        if has(step::ENTER) && !has_landed || has(step::RETURN) && is_own {
            occurs(call.function);
        }
        if has(step::RETURN) {
            for &(function, count) in frame.owed.iter().rev() {
                (0..count).for_each(|_| occurs(function));
            }
            frame.clear();
        } else if has(step::JUMP) {
            frame.flight = Some(Flight { step, from: call.function, to, is_owed: is_own });
        }
        if frame.flight.is_none() && frame.owed.is_empty() && !frame.is_midway {
            return self.spare.push(frame);
        }
        (frame.caller, frame.time_ns) = (call.caller, time_ns);
        if self.open.len() >= MAX_FRAMES {
            self.give_up_older_half();
        }
        self.open.insert(place, frame);
    }

    #[cold]
    fn give_up_older_half(&mut self) {
        let mut times: Vec<_> = self.open.values().map(|frame| frame.time_ns).collect();
        let middle = *times.select_nth_unstable(MAX_FRAMES / 2).1;
        for (_, frame) in self.open.extract_if(|_, frame| frame.time_ns <= middle) {
            self.unseen += frame.owed_calls().max(frame.unseen());
        }
    }

    /// A child returns from the calls that its parent was in.
    pub(super) fn fork(&mut self, parent_pid: u32, pid: u32) {
        self.forget(pid);
        let inherited =
            self.open.iter().filter(|(place, frame)| place.0 == parent_pid && frame.unseen() == 0);
        let copies = inherited.map(|(place, frame)| ((pid, place.1, place.2), frame.clone()));
        let copies: Vec<_> = copies.take(MAX_FRAMES.saturating_sub(self.open.len())).collect();
        self.open.extend(copies);
    }

    /// The process has no frames any more.
    pub(super) fn forget(&mut self, pid: u32) {
        let gone = self.open.extract_if(|place, _| place.0 == pid);
        self.unseen += gone.map(|(_, frame)| frame.unseen()).sum::<u64>();
    }

    /// No frame can be followed any further.
    pub(super) fn forget_all(&mut self) {
        self.unseen += self.open.drain().map(|(_, frame)| frame.unseen()).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use super::step::*;
    use super::*;

    const F: u64 = 0x1100;
    const G: u64 = 0x1200;

    /// Each step is a function, a position, its bits and where it jumps.
    fn follow(steps: &[(u64, i64, u16, u64)]) -> (Vec<u64>, u64) {
        let (mut frames, mut seen) = (Frames::default(), Vec::new());
        for &(function, position, step, to) in steps {
            let call = Call { pid: 1, position, caller: 0x77, function, ..Call::default() };
            frames.step(call, (step, to), 0, |function| seen.push(function));
        }
        frames.forget_all();
        (seen, frames.unseen)
    }

    const JUMPS: (u64, i64, u16, u64) = (F, 64, OWN | JUMP, 0);
    const ARRIVES: (u64, i64, u16, u64) = (G, 64, TARGET | ARRIVE, 0);
    const RETURNS: (u64, i64, u16, u64) = (G, 64, TARGET | RETURN, 0);

    #[test]
    fn a_target_returns_only_for_the_frame_that_jumped() {
        let inner = [(G, 32, TARGET | ARRIVE, 0), (G, 32, TARGET | RETURN, 0)];
        let steps =
            [ARRIVES, RETURNS, JUMPS, ARRIVES, inner[0], inner[1], RETURNS, ARRIVES, RETURNS];
        assert_eq!(follow(&steps), (vec![F], 0));
    }

    #[test]
    fn an_unwound_frame_is_not_taken_for_the_next_call_from_its_place() {
        assert_eq!(follow(&[JUMPS, ARRIVES, ARRIVES, RETURNS]), (vec![], 0));
        assert_eq!(follow(&[JUMPS, ARRIVES, JUMPS, ARRIVES, RETURNS]), (vec![F], 0));
    }

    #[test]
    fn a_jump_that_is_not_taken_owes_nothing() {
        let maybe = (F, 64, OWN | JUMP | CONDITIONAL, 0);
        assert_eq!(follow(&[maybe, (F, 64, OWN | STAY | RETURN, 0)]), (vec![F], 0));
        assert_eq!(follow(&[maybe, (F, 64, OWN | STAY, 0), ARRIVES, RETURNS]), (vec![], 0));
        assert_eq!(follow(&[maybe, ARRIVES, RETURNS]), (vec![F], 0));
    }

    #[test]
    fn a_jump_to_where_nothing_is_probed_is_counted_as_unseen() {
        let to = |address| (F, 64, OWN | JUMP | UNCERTAIN, address);
        assert_eq!(follow(&[to(0x5000 + G), ARRIVES, RETURNS]), (vec![F], 0));
        assert_eq!(follow(&[to(0x7777), ARRIVES, RETURNS, to(0x7777)]), (vec![], 2));
    }

    #[test]
    fn a_loop_through_the_entry_is_one_call() {
        let (enters, again) = ((F, 64, TARGET | ENTER, 0), (F, 64, TARGET | JUMP | CONDITIONAL, 0));
        let steps = [enters, again, enters, again, (F, 64, TARGET | STAY, 0), enters];
        assert_eq!(follow(&steps), (vec![F, F], 0));
    }

    #[test]
    fn frames_past_the_cap_are_counted() {
        let mut frames = Frames::default();
        for position in 0..=MAX_FRAMES as i64 {
            let call = |function| Call { position, function, ..Call::default() };
            frames.step(call(F), (OWN | JUMP, 0), position as u64, |_| ());
            frames.step(call(G), (TARGET | ARRIVE, 0), position as u64, |_| ());
        }
        assert!(frames.open.len() <= MAX_FRAMES / 2 + 1);
        assert_eq!(frames.unseen + frames.open.len() as u64, MAX_FRAMES as u64 + 1);
    }
}
