//! What killed runs have left in the kernel.

use perfscope_tracefs::Leftovers;

use super::check::{Check, Lack, Status};
use super::machine::Machine;

const NAME: &str = "leftovers";

fn describe(left: &Leftovers) -> Option<String> {
    let counts = [
        (left.instances, "ftrace instance"),
        (left.probes, "probe"),
        (left.settings, "changed setting"),
    ];
    let parts = counts.iter().filter(|part| part.0 > 0);
    let parts: Vec<_> = parts
        .map(|(count, noun)| format!("{count} {noun}{}", if *count == 1 { "" } else { "s" }))
        .collect();
    (!parts.is_empty()).then(|| format!("left behind by a killed run: {}", parts.join(", ")))
}

impl Machine {
    /// Tells what there is, and sweeps it if we may.
    pub(super) fn leftovers(&self) -> Check {
        let look = || self.tracefs.as_ref().ok().and_then(|it| Some((it, it.leftovers().ok()?)));
        let Some((tracefs, before)) = look() else {
            return Check::fact(NAME, "unknown, as tracefs cannot be read".into());
        };
        let found = describe(&before);
        if found.is_some() {
            // What it could not remove shows in the second look.
            let _ = tracefs.sweep();
        }
        let finding = match look().and_then(|(_, after)| describe(&after)) {
            Some(stays) => Err(Lack(stays, Some("sudo perfscope ftrace reset".into()))),
            None if before.unsaved_bytes > 0 => {
                let size = before.unsaved_bytes / 1024;
                let detail =
                    format!("{size} KiB of events were left behind by an unfinished extract");
                Err(Lack(detail, Some("sudo perfscope ftrace extract -a".into())))
            }
            None => {
                Ok(found.as_ref().map_or("none".into(), |found| format!("{found}; now removed")))
            }
        };
        let mut check = Check::limit(NAME, "a machine that is traced only when asked", finding);
        if found.is_some() && check.status == Status::Ok {
            check.status = Status::Info;
        }
        check
    }
}
