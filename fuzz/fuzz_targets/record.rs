//! Five words of an attr, then one record.
#![no_main]

use perfscope_core::{Attr, Catalog, CatalogEvent, Decoder, Origin, Record, Words};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((head, record)) = data.split_at_checked(40) else { return };
    let word = |index| Words::new(head).get(index).unwrap_or(0);
    let mut attr = Attr::new(0, 0);
    (attr.sample_type, attr.read_format, attr.flags) = (word(0), word(1), word(2));
    (attr.branch_sample_type, attr.sample_regs_user, attr.sample_regs_intr) =
        (word(3), word(4), word(4));
    let event = |id| {
        let mut event = CatalogEvent::new("event", attr);
        event.ids = vec![id];
        event
    };
    for events in [vec![event(1)], vec![event(1), event(u64::MAX)]] {
        let Ok(decoder) = Decoder::new(&Catalog::new(events, Origin::default())) else { continue };
        let time_ns = decoder.time_ns(record);
        if let Ok(Record::Event(event)) = decoder.decode(record) {
            assert_eq!(time_ns.unwrap_or(0), event.time_ns, "the merger and the decoder agree");
            assert!(event.payload.len() + event.details().user_stack.len() <= record.len());
        }
    }
});
