//! Linux perf events: specs, rings, decoding, merging and perf.data.
