//! Events that the kernel never sent, made up from what else is known of them.

use perfscope_tracefs::EventFormat;

/// The payload that an event would have had. An array takes several numbers, and other fields are zero.
pub(super) fn compose(format: &EventFormat, values: &[(&str, &[u64])]) -> Vec<u8> {
    let mut payload = vec![0; format.min_payload_size()];
    for &(name, numbers) in values {
        let Some(field) = format.find_field(name) else { continue };
        let place = payload.iter_mut().skip(field.offset()).take(field.size());
        let width = field.size() / numbers.len();
        let bytes = numbers.iter().flat_map(|number| number.to_le_bytes().into_iter().take(width));
        place.zip(bytes).for_each(|(place, byte)| *place = byte);
    }
    payload
}
