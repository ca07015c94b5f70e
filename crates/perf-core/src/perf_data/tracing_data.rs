//! The tracepoint formats that a recording carries, laid out like the head of a trace.dat.

use perfscope_tracefs::{EventFormat, Layout};

use super::fields::Fields;

const MAGIC: &[u8] = b"\x17\x08\x44tracing";

#[derive(Debug, Default)]
pub(super) struct TracingData {
    pub(super) formats: Vec<EventFormat>,
    pub(super) kallsyms: Vec<u8>,
    pub(super) printk_formats: Vec<u8>,
    /// Why some formats are not among `formats`.
    pub(super) faults: Vec<String>,
}

impl TracingData {
    /// Keeps what comes before any damage.
    pub(super) fn read(&mut self, bytes: &[u8]) -> Option<()> {
        let mut fields = Fields::new(bytes.strip_prefix(MAGIC)?, false);
        let _version = fields.c_string();
        let &[big_endian, long_size] = fields.bytes(2)? else { return None };
        let layout = Layout::new(big_endian != 0, long_size.into());
        fields.foreign = layout.is_big_endian() != Layout::NATIVE.is_big_endian();
        let _page_size = fields.u32()?;
        for _page_then_event_header in 0..2 {
            let (_name, size) = (fields.c_string(), fields.u64()?);
            fields.bytes(size)?;
        }
        self.read_system("ftrace", layout, &mut fields)?;
        for _ in 0..fields.u32()? {
            let system = String::from_utf8_lossy(fields.c_string());
            self.read_system(&system, layout, &mut fields)?;
        }
        for text in [&mut self.kallsyms, &mut self.printk_formats] {
            let size = fields.u32()?;
            *text = fields.bytes(size)?.to_vec();
        }
        Some(())
    }

    fn read_system(&mut self, system: &str, layout: Layout, fields: &mut Fields<'_>) -> Option<()> {
        for _ in 0..fields.u32()? {
            let size = fields.u64()?;
            match EventFormat::parse(system, fields.bytes(size)?, layout) {
                Ok(format) => self.formats.push(format),
                Err(fault) if self.faults.len() < 10 => self.faults.push(fault.to_string()),
                Err(_) => {}
            }
        }
        Some(())
    }
}
