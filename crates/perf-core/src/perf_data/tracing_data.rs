//! The tracepoint formats that a recording carries, laid out like the head of a trace.dat.

use std::collections::BTreeMap;

use perfscope_tracefs::{EventFormat, Layout};

use super::fields::{Fields, Put};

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

/// Empty if there are no formats. Its numbers are in the formats' byte order, which need not be ours.
pub(super) fn write<'a>(
    formats: impl Iterator<Item = &'a EventFormat>,
    kallsyms: &[u8],
    printk_formats: &[u8],
) -> Vec<u8> {
    let mut systems: BTreeMap<&str, BTreeMap<u32, &[u8]>> = BTreeMap::new();
    let mut layout = None;
    for format in formats {
        systems.entry(format.system()).or_default().insert(format.id(), format.text());
        layout = Some(format.layout());
    }
    let Some(layout) = layout else { return Vec::new() };
    let foreign = layout.is_big_endian() != Layout::NATIVE.is_big_endian();
    let short = |number: usize| if foreign { (number as u32).swap_bytes() } else { number as u32 };
    let long = |number: usize| if foreign { (number as u64).swap_bytes() } else { number as u64 };
    let put_system = |out: &mut Vec<u8>, texts: &BTreeMap<u32, &[u8]>| {
        out.u32(short(texts.len()));
        for text in texts.values() {
            out.u64(long(text.len())).bytes(text);
        }
    };
    // Samples come in no ftrace pages, but perf takes the size of a `long` from this.
    let size = layout.long_size();
    let page = format!(
        "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\
         \tfield: local_t commit;\toffset:8;\tsize:{size};\tsigned:1;\n\
         \tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\
         \tfield: char data;\toffset:{};\tsize:{};\tsigned:0;\n",
        8 + size,
        4088 - size
    );
    let mut out = MAGIC.to_vec();
    out.bytes(b"0.6\0").bytes(&[layout.is_big_endian().into(), size as u8]).u32(short(4096));
    out.bytes(b"header_page\0").u64(long(page.len())).bytes(page.as_bytes());
    out.bytes(b"header_event\0").u64(0);
    put_system(&mut out, &systems.remove("ftrace").unwrap_or_default());
    out.u32(short(systems.len()));
    for (system, texts) in &systems {
        put_system(out.bytes(system.as_bytes()).bytes(&[0]), texts);
    }
    for text in [kallsyms, printk_formats] {
        out.u32(short(text.len())).bytes(text);
    }
    let _no_saved_task_names = out.u64(0);
    out
}
