//! The events that can be named, but for tracepoints.

use super::generic::{self, HARDWARE, SOFTWARE};
use super::sysfs::Pmus;
use super::vendor::Identity;
use crate::EventKind;
use crate::attr::flag;
use crate::error::nearest;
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
    /// The processor's vendor names it.
    Vendor,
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
    /// For a vendor's event, the PMU that counts it: `cpu`, one kind of core, or a family of boxes.
    pub pmu: String,
    /// The terms that a PMU's or vendor's event stands for.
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
            pmu: String::new(),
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
        events.extend(self.vendor().events.iter().map(|listed| {
            let (alias, named) =
                (listed.alias(), event(EventClass::Vendor, &[listed.name.as_str()]));
            ListedEvent { pmu: listed.pmu.clone(), terms: alias.terms, unit: alias.unit, ..named }
        }));
        events
    }

    /// The event that `name` is most likely a typo of.
    pub fn nearest_event(&self, name: &str) -> Option<String> {
        let listed = self.events();
        let names = listed.iter().flat_map(|event| [&event.name].into_iter().chain(&event.aliases));
        let short = names.map(|name| name.split('/').nth(1).unwrap_or(name));
        let is_close = |known: &&str| known.len().abs_diff(name.len()) <= name.len() / 3 + 1;
        // Vendors print their names in capitals.
        let is_capitals = !name.contains(char::is_lowercase);
        let name = if is_capitals { name.to_ascii_lowercase() } else { name.into() };
        nearest(&name, short.filter(is_close)).map(Into::into)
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
    /// All the vendor's events of a processor that was named, and not found, count as supported.
    pub fn is_supported(&self, event: &ListedEvent) -> bool {
        if event.class == EventClass::Pmu {
            return true;
        } else if event.class == EventClass::Vendor {
            let is_named = matches!(self.identity, Identity::Given(_));
            return is_named || self.all.iter().any(|pmu| self.serves(pmu, &event.pmu));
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
