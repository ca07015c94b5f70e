//! Whose samples may be taken, and by what.

use std::fs;

use super::check::{Finding, beyond_repair};
use super::machine::Machine;
use crate::attr::{flag, pmu};
use crate::{Attr, Error, ErrorKind, EventRequest, LiveSource, Source, Target};

/// Opens an event and closes it again, without ever enabling it.
pub(super) fn open(target: Target, request: EventRequest) -> Result<Attr, Error> {
    let source = LiveSource::builder(target).ring_pages(Some(1)).open(&[request])?;
    Ok(source.catalog().events.first().map(|event| event.attr).unwrap_or_default())
}

pub(super) fn this_thread() -> Target {
    Target { tids: vec![rustix::thread::gettid().as_raw_pid() as u32], ..Target::machine() }
}

pub(super) fn open_own() -> Result<Attr, Error> {
    open(this_thread(), EventRequest::cpu_time(99))
}

impl Machine {
    pub(super) fn own_programs(&self, own: &Result<Attr, Error>) -> Finding {
        own.as_ref().map(|_| "they can be sampled".into()).map_err(|error| self.refused(error, 2))
    }

    pub(super) fn kernel_samples(&self, own: &Result<Attr, Error>) -> Finding {
        match own {
            Ok(attr) if !attr.has(flag::EXCLUDE_KERNEL) => {
                Ok("samples reach into the kernel".into())
            }
            Ok(_) => {
                Err(self
                    .refused(&Error::new(ErrorKind::Permission, "a security module forbids it"), 1))
            }
            Err(error) => Err(self.refused(error, 1)),
        }
    }

    pub(super) fn all_tasks(&self) -> Finding {
        let opened = open(Target::machine(), EventRequest::cpu_time(99));
        opened.map(|_| "every CPU can be watched".into()).map_err(|error| self.refused(&error, 0))
    }
}

pub(super) fn hardware(own: &Result<Attr, Error>) -> Finding {
    let devices = fs::read_dir("/sys/bus/event_source/devices").into_iter().flatten().flatten();
    let mut cores =
        devices.filter(|device| device.file_name() == "cpu" || device.path().join("cpus").exists());
    match (own, cores.next()) {
        (Ok(attr), _) if attr.pmu == pmu::HARDWARE => Ok("cycles can be sampled".into()),
        (Ok(_), Some(_)) => beyond_repair("there is one, but it cannot sample cycles"),
        (Err(_), Some(_)) => beyond_repair("there is one; mend own-programs to use it"),
        (_, None) => beyond_repair("there is none; a hypervisor has to pass it through"),
    }
}
