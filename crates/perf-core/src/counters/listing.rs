//! The events that can be named, but for tracepoints.

use super::generic::{self, HARDWARE, SOFTWARE};
use super::sysfs::Pmus;
use crate::EventKind;
use crate::attr::flag;
use crate::live::descriptor::{Descriptor, Place};
use crate::live::refusal::is_denial;

/// Who defines an event.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum EventClass {
    /// A CPU counter that has the same name on every CPU.
    Hardware,
    /// The kernel counts it.
    Software,
    /// A CPU counter for a cache or TLB that has the same name on every CPU.
    Cache,
    /// A PMU names it in sysfs.
    Pmu,
}

/// An event that [`Pmus::parse`] knows.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct ListedEvent {
    /// What to type.
    pub name: String,
    /// Other names for it.
    pub aliases: Vec<String>,
    /// Who defines it.
    pub class: EventClass,
    /// The terms that a PMU's event stands for.
    pub terms: String,
    /// The unit of a PMU's event.
    pub unit: String,
}

impl Pmus {
    /// Every named event, whether or not the CPU can count it.
    pub fn events(&self) -> Vec<ListedEvent> {
        let event = |class, names: &[&str]| ListedEvent {
            name: names[0].into(),
            aliases: names[1..].iter().map(|&alias| alias.into()).collect(),
            class,
            terms: String::new(),
            unit: String::new(),
        };
        let mut events = Vec::new();
        events.extend(HARDWARE.map(|names| event(EventClass::Hardware, names)));
        events.extend(SOFTWARE.map(|names| event(EventClass::Software, names)));
        events.extend(generic::cache_names().iter().map(|name| event(EventClass::Cache, &[name])));
        for pmu in &self.all {
            events.extend(pmu.alias_names().iter().filter_map(|name| {
                let alias = pmu.alias(name)?;
                let named = event(EventClass::Pmu, &[&format!("{}/{name}/", pmu.name)]);
                Some(ListedEvent { terms: alias.terms, unit: alias.unit, ..named })
            }));
        }
        events
    }

    /// Each PMU's terms, as (PMU, term, the bits that it sets).
    pub fn terms(&self) -> Vec<(String, String, String)> {
        let of_each = self.all.iter().flat_map(|pmu| {
            pmu.term_names().into_iter().filter_map(|term| {
                let layout = pmu.term_layout(&term)?;
                Some((pmu.name.clone(), term, layout))
            })
        });
        of_each.collect()
    }

    /// Whether the running kernel can count it. One that is refused for want of privilege may exist.
    pub fn is_supported(&self, event: &ListedEvent) -> bool {
        if event.class == EventClass::Pmu {
            return true;
        }
        self.parse(&event.name).into_iter().flatten().any(|counter| {
            let EventKind::Pmu(attr) = counter.request.kind else { return false };
            counter.parts.iter().map(|part| part.attr).chain([*attr]).any(|mut attr| {
                attr.flags |= flag::DISABLED | flag::EXCLUDE_KERNEL;
                Descriptor::open(&attr, Place::THIS_THREAD, None)
                    .err()
                    .is_none_or(|e| is_denial(&e))
            })
        })
    }
}
