//! An event from the command line, checked against the analyzer that it is given to.

use perfscope_core::forward::{Endpoint, Pull};
use perfscope_core::{Error, EventRequest, EventSpec, Result, Slot, SpecKind, StackRequest};
use perfscope_tracefs::{Expression, Scope};

use super::feeders;

/// The attributes that mean the same to every analyzer.
const EVERYWHERE: [&str; 5] = ["alias", "cpus", "exec", "max-stack", "stack"];
/// The attributes of forwarding, and the analyzers that can tell one host's events from another's.
const FORWARDING: [&str; 3] = ["pull", "push", "vm"];
const FORWARDERS: [&str; 3] = ["trace", "top", "multi-trace"];

/// An [`EventSpec`] with the request that it makes.
#[derive(Clone, Debug)]
pub struct TypedEvent {
    spec: EventSpec,
    request: EventRequest,
    pub(super) pull: Option<Pull>,
    pub(super) push: Option<Endpoint>,
}

impl TypedEvent {
    /// Reads a comma list, and checks that `analyzer` will not ignore an attribute: besides `alias`,
    /// `cpus`, `exec`, `max-stack` and `stack` it knows only its `own`.
    ///
    /// An analyzer in the list, such as `profile/-F 500/`, gives the events that it would watch.
    pub fn parse_list(text: &str, analyzer: &str, own: &[&str]) -> Result<Vec<Self>> {
        let mut events = Vec::new();
        for spec in EventSpec::parse_list(text)? {
            if spec.kind() == SpecKind::Analyzer {
                check_attributes(&spec, analyzer, own)?;
                let requests = feeders::requests(&spec)?;
                events.extend(requests.into_iter().map(|request| Self {
                    spec: spec.clone(),
                    request,
                    pull: None,
                    push: None,
                }));
            } else {
                events.push(Self::new(spec, analyzer, own)?);
            }
        }
        Ok(events)
    }

    /// Checks one tracepoint or probe, as `parse_list` does.
    pub fn new(spec: EventSpec, analyzer: &str, own: &[&str]) -> Result<Self> {
        check_attributes(&spec, analyzer, own)?;
        let (request, endpoint) = (EventRequest::from_spec(&spec)?, |name| {
            spec.value(name).map(str::parse::<Endpoint>).transpose()
        });
        let pull = endpoint("pull")?.map(|endpoint| Pull::new(endpoint).vm(spec.value("vm")));
        let push = endpoint("push")?;
        let refusal = match pull {
            None if spec.has("vm") => "vm= says where a pulled event comes from; add pull=",
            Some(_) if push.is_some() => "a pulled event cannot be pushed on",
            _ => return Ok(Self { request, spec, pull, push }),
        };
        Err(Error::usage(format!("in '{spec}': {refusal}")))
    }

    /// Whether it comes from an analyzer in the list.
    pub fn is_fed(&self) -> bool {
        self.spec.kind() == SpecKind::Analyzer
    }

    /// Takes a stack with the event if `wanted`, as `-g` does.
    #[must_use]
    pub fn with_stack(mut self, wanted: bool) -> Self {
        self.request.stack = self.request.stack.or(wanted.then(StackRequest::default));
        self
    }

    /// What was typed.
    pub fn spec(&self) -> &EventSpec {
        &self.spec
    }

    /// What it asks of the source.
    pub fn request(&self) -> &EventRequest {
        &self.request
    }

    /// The name to show for one of its slots: the alias, or else the event's own.
    pub fn label<'a>(&'a self, slot: &'a Slot) -> &'a str {
        self.spec.value("alias").unwrap_or(&slot.name)
    }

    /// Compiles an attribute's expression for one of its slots, if the attribute is given.
    pub fn expression(&self, attribute: &str, slot: &Slot) -> Result<Option<Expression>> {
        self.spec.value(attribute).map(|source| compile(attribute, source, slot)).transpose()
    }
}

fn check_attributes(spec: &EventSpec, analyzer: &str, own: &[&str]) -> Result<()> {
    let forwards = FORWARDERS.contains(&analyzer) && spec.kind() != SpecKind::Analyzer;
    let own = &[own, if forwards { &FORWARDING } else { &[] }].concat()[..];
    let Some((name, _)) =
        spec.attributes().find(|(name, _)| !EVERYWHERE.contains(name) && !own.contains(name))
    else {
        return Ok(());
    };
    let known = [own, &EVERYWHERE].concat().join(", ");
    Err(Error::usage(format!("in '{spec}': {analyzer} has no use for '{name}'; it takes {known}")))
}

/// Compiles an expression over a slot's fields. `what` names its role in an error.
pub(crate) fn compile(what: &str, source: &str, slot: &Slot) -> Result<Expression> {
    let scope = slot.format.as_deref().map_or_else(Scope::empty, Scope::of);
    Expression::compile(source, &scope)
        .map_err(|cause| Error::from(cause).about(format!("{what} of {}", slot.name)))
}
